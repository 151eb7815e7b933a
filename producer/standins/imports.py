"""`stand_in()`: importing `wandb`, `torch.utils.tensorboard` or `tensorboardX` gives ours.

Every Python under `runfold run --stand-in` loads this as it starts, so it imports next to nothing.
"""

import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Of the releases whose calls the stand-ins take. Libraries check these before they import.
VERSIONS = {"wandb": "0.32.0", "tensorboardX": "2.6.5"}
# The variable in which `runfold run` says that the run's name is its own invention.
MADE_UP_RUN = "_RUNFOLD_MADE_UP_RUN"

_ROOTS = "wandb", "torch.utils.tensorboard", "tensorboardX"
_WANDB = "wandb", "runfold.wandb"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def stand_in() -> None:
    """Gives runfold's stand-ins to all that imports `wandb` or a `SummaryWriter` from now on.

    That includes the Python processes which this one starts. Call it before other imports.
    """
    reach_children(os.environ)
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    if early := _unload():
        import_module("runfold.producer.warner").log.warning(
            "runfold: what has imported %s already keeps the original; call stand_in() earlier",
            " or ".join(early),
        )
        for root in early:
            import_module(root)  # So that `torch.utils` has ours as its attribute.


def stand_down() -> None:
    """For the `runfold` command, whose exports need the originals."""
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
        _unload()


def reach_children(environment: MutableMapping[str, str]) -> None:
    """Has each Python that starts with this environment call `stand_in`."""
    paths = environment.get("PYTHONPATH", "")
    if _BOOT not in paths.split(os.pathsep):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_BOOT, paths)))


def module_of(name: str, names: Mapping[str, object]) -> ModuleType:
    """A package with just these names."""

    def lacking(attribute: str) -> Any:
        raise AttributeError(f"runfold's stand-in for {name} has no {attribute!r}")

    module = ModuleType(name)
    vars(module).update(names, __getattr__=lacking, __path__=[])
    module.__spec__ = ModuleSpec(name, None, is_package=True)
    return module


def spec_of(name: str) -> ModuleSpec:
    """Of a stand-in, or of a module within one."""
    if name not in (*_ROOTS, *_WANDB) and _ours(name) is None:
        raise ModuleNotFoundError(f"runfold's stand-in has no module {name!r}", name=name)
    return ModuleSpec(name, _Finder, is_package=True)  # type: ignore[arg-type]


def _root_of(name: str) -> str | None:
    return next((root for root in _ROOTS if f"{name}.".startswith(f"{root}.")), None)


def _unload() -> list[str]:
    loaded = [root for root in _ROOTS if sys.modules.get(root)]
    for name in filter(_root_of, list(sys.modules)):
        del sys.modules[name]
    return loaded


def _ours(name: str) -> ModuleType | None:
    if name in _WANDB:
        return import_module("runfold.producer.standins.wandb")
    if name in _ROOTS:
        writer = import_module("runfold.producer.standins.writer")
        names = {"SummaryWriter": writer.SummaryWriter, "__version__": VERSIONS["tensorboardX"]}
        names["writer"] = module_of(f"{name}.writer", names)
        names["summary"] = module_of(f"{name}.summary", {"hparams": writer.hparams})
        return module_of(name, names)
    parent, _, last = name.rpartition(".")
    found = vars(sys.modules[parent]).get(last)
    return found if isinstance(found, ModuleType) and _root_of(found.__name__) else None


class _Finder:
    """A finder and loader of modules, and of the metadata that makes a library look installed."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_of(name) if _root_of(name) else None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = _ours(module.__name__) or module

    @staticmethod
    def find_distributions(context: Any) -> Iterator[Any]:
        """Only when asked by name: a list of what is installed should stay true."""
        from importlib.metadata import Distribution

        class Pretended(Distribution):
            def read_text(self, filename: str) -> str | None:
                return (
                    f"Name: {name}\nVersion: {VERSIONS[name]}\n" * (filename == "METADATA") or None
                )

            def locate_file(self, path: Any) -> Any:
                return path

        for name in VERSIONS:
            if name.lower() == (context.name or "").lower():
                yield Pretended()
                return
