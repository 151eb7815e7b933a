"""Stacks as reports hold them, and what can be told from one.

A stack is a text with a line for each frame, outermost first, so equal stacks are equal texts. It
has files, lines and functions, and never a variable. A place is a stack in brief: the user's own
innermost frame, what that called, and the timer that was open.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

MAX_FRAMES = 32
MAX_TEXT_CHARS = 100  # Of a function's name, a path, a timer's key, a host or an exception's type.
MAX_MESSAGE_CHARS = 1_000

# Built-in methods that wait for a device or for other workers. They have no frame of their own, so
# a worker that is in one adds a frame with no file.
BLOCKING_CALLS = frozenset(
    {"item", "cpu", "cuda", "to", "tolist", "synchronize", "wait", "block_until_ready"}
    | {"barrier", "Barrier", "allreduce", "Allreduce", "allgather", "Allgather", "bcast", "Bcast"}
)
_WAITING_FILES = re.compile(
    r"torch/(distributed/(?!checkpoint|elastic)|autograd/|cuda/(__init__|streams)|nn/parallel/)"
    r"|deepspeed/comm/|horovod/|jax/experimental/multihost_utils"
)
# What one rank often does alone, for long, while the others wait.
_CHORE = re.compile(
    r"_*(run_|do_|maybe_|write_)?(eval|valid|val$|test$|save|checkpoint|ckpt|compile|download)",
    re.IGNORECASE,
)
_WAIT = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|barrier|broadcast|collective|nccl|gloo"
    r"|(?<![a-z])(sync|comms?|communication)(?![a-z])",
    re.IGNORECASE,
)
_MAYBE_WAIT = re.compile(r"backward|bwd|optim|update|grad|reduce|(?<!data.)wait", re.IGNORECASE)
_WRAPPERS = re.compile(r"wrap|_call_impl|decorate|inner$|__call__")


class Frame(NamedTuple):
    """One call on a stack."""

    function: str
    file: str
    line: int
    is_library: bool = False  # Python's own or an installed package's, and not the user's.

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})" if self.file else self.function

    def as_text(self) -> str:
        return f"{self.function}\t{self.file}\t{self.line}\t{self.is_library:d}"


class CodePlace(NamedTuple):
    """Where a worker is, in brief."""

    function: str
    file: str
    line: int
    waits_in: str = ""  # The call in which it waits for other workers or a device, if it does.
    chore: str = ""  # The evaluation, checkpoint or the like that it is part of.
    timer: str = ""

    def __str__(self) -> str:
        return f"{self.waits_in or self.function} ({self.spot})"

    @property
    def spot(self) -> str:
        return f"{self.file}:{self.line}"

    def as_text(self) -> str:
        return "\t".join(map(str, self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        function, file, line, *rest = text.split("\t")
        return cls(function, file, int(line), *rest[:3])


def cut(text: str, most: int = MAX_TEXT_CHARS) -> str:
    """Without its middle, if it is too long, and without what UTF-8 can't hold."""
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return text.encode(errors="replace").decode()


def one_field(text: str) -> str:
    """Fit to be part of a frame or a place."""
    return cut(text).replace("\t", " ").replace("\n", " ")


def stack_text(frames: Sequence[Frame]) -> str:
    """Of too deep a stack, the user's own frames are kept first, and the innermost few always."""
    if len(frames) > MAX_FRAMES:
        last = len(frames) - 1

        def worth(at: int) -> tuple[bool, bool, int]:
            return at > last - 8, not frames[at].is_library, at

        frames = [frames[at] for at in sorted(sorted(range(last + 1), key=worth)[-MAX_FRAMES:])]
    return "\n".join(frame.as_text() for frame in frames)


@lru_cache(1024)
def frames_of(stack: str) -> tuple[Frame, ...]:
    rows = (line.split("\t") for line in stack.split("\n") if line)
    return tuple(Frame(row[0], row[1], int(row[2]), row[3] == "1") for row in rows)


def place_of(frames: Sequence[Frame], timers: Sequence[str] = ()) -> CodePlace | None:
    """None for an empty stack. With no frame of the user's, the innermost stands in."""
    real = [at for at, frame in enumerate(frames) if frame.file]
    if not real:
        return None
    at = next((at for at in reversed(real) if not frames[at].is_library), real[-1])
    own, called = frames[at], frames[at + 1 :] or frames[at:]
    waits_in = ""
    if _is_waiting(frames[at:]):
        names = [frame.function.rpartition(".")[2] for frame in called]
        waits_in = next((name for name in names if not _WRAPPERS.search(name)), names[-1])
    chore = _chore([*(frame.function for frame in frames), *timers])
    return CodePlace(
        own.function, own.file, own.line, waits_in, chore, timers[-1] if timers else ""
    )


def _is_waiting(frames: Sequence[Frame]) -> bool:
    innermost = frames[-1]
    if not innermost.file or (innermost.is_library and _WAITING_FILES.search(innermost.file)):
        return True
    return any(frame.is_library and frame.function == "Barrier.wait" for frame in frames)


def _chore(names: Iterable[str]) -> str:
    return next(filter(names_a_chore, names), "")


@lru_cache(4096)
def names_a_chore(name: str) -> bool:
    """Of a function or a timer."""
    return bool(_CHORE.match(re.split(r"[./]", name)[-1]))


def names_a_wait(timer: str) -> bool:
    return bool(_WAIT.search(timer))


def may_name_a_wait(timer: str) -> bool:
    """Whether it is of something that may include a wait for other workers, or may not."""
    return bool(_MAYBE_WAIT.search(timer))
