"""Logging from inside a function that `torch.compile` has taken over.

Left alone, the compiler traces our code too. It would compile the step again for each length of a
list, and write stale copies of our lists back. So it is shown a stand-in for each logging call,
which has the real call made once the graph has run, and it is kept out of all else.

torch's public ways would slow every call, split the graph, and need torch imported. So this uses
the private marks behind them, which are plain attributes of a function.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_UNANNOUNCED: list[CodeType] = []  # Ways into our code that the compiler has yet to be told of.


def never_traced(function: _Function) -> _Function:
    """A call from a compiled step splits its graph, and runs as plain Python."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    _UNANNOUNCED.append(function.__code__)
    return function


def made_after_graph(method: _Function) -> _Function:
    """For a method that returns nothing. A call from a compiled step leaves its graph whole."""
    method._torchdynamo_inline = _STAND_INS[method.__name__]  # type: ignore[attr-defined]
    _UNANNOUNCED.append(method.__code__)
    return method


def keep_compiler_out() -> None:
    """It also takes over whatever a step calls between its graphs, unless it is told not to."""
    if _UNANNOUNCED and (frames := sys.modules.get("torch._C._dynamo.eval_frame")):
        for code in _UNANNOUNCED.copy():
            if hasattr(frames, "set_code_exec_strategy"):
                skip = frames._FrameAction.SKIP  # Both the function and all that it calls.
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
            else:  # An older torch.
                frames.skip_code(code)
        _UNANNOUNCED.clear()


@never_traced
def _call(call: tuple[object, str, Any, Any]) -> None:
    owner, name, args, kwargs = call
    getattr(owner, name)(*args, **kwargs)


def _as_of_now(value: Any) -> Any:
    """The graph may change a tensor in place before it ends, and the step a list."""
    import torch

    if isinstance(value, dict):
        return {name: _as_of_now(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_as_of_now(each) for each in value])
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _defer(owner: object, name: str, args: Any, kwargs: Any) -> None:
    from torch._dynamo.comptime import comptime

    function, argument = _call, (owner, name, _as_of_now(args), _as_of_now(kwargs))  # noqa: F841
    comptime(_add_to_deferred_calls)  # It reads those two variables.


# Written out, because the compiler would look for a closure's variables in the real method.
_STAND_INS = {
    "log_value": lambda self, *args, **kwargs: _defer(self, "log_value", args, kwargs),
    "log_values": lambda self, *args, **kwargs: _defer(self, "log_values", args, kwargs),
    "log_dict": lambda self, *args, **kwargs: _defer(self, "log_dict", args, kwargs),
    "log_classification": lambda self, *args, **kwargs: _defer(
        self, "log_classification", args, kwargs
    ),
    "log_regression": lambda self, *args, **kwargs: _defer(self, "log_regression", args, kwargs),
    "log_array": lambda self, *args, **kwargs: _defer(self, "log_array", args, kwargs),
    "log": lambda self, *args, **kwargs: _defer(self, "log", args, kwargs),
}


def _add_to_deferred_calls(context: Any) -> None:
    """The compiler runs this as it traces `_defer`. It puts off `print` calls in the same list."""
    keep_compiler_out()
    with suppress(AttributeError):  # From a torch that does this another way.
        function, argument = (
            context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
            for name in ("function", "argument")
        )
        output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        # No tensor may leave a checkpointed block or the like. Nested breaks would lose the list.
        nests_breaks = getattr(sys.modules["torch._dynamo.config"], "nested_graph_breaks", False)
        if output.is_root_tracer() and not nests_breaks:
            output.root_tx.debug_locals.append((function, [argument]))
            return
    context.graph_break()  # The real call is then made in its place, between two graphs.
