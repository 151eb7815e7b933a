"""Who a Producer is: from its arguments, else torch.distributed, else the launcher's variables."""

import hashlib
import itertools
import operator
import os
import re
import socket
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

from runfold.core.limits import MAX_NAME_CHARS, MAX_WHOLE, MAX_WORLD_SIZE
from runfold.core.names import GUEST_PREFIX, identifier
from runfold.core.numbers import as_int_if_whole

# Innermost launcher first: torchrun and mpirun both run under Slurm, and inherit its variables.
_RANK_VARIABLES = (
    ("RANK", ("WORLD_SIZE",)),
    ("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",)),
    ("PMI_RANK", ("PMI_SIZE",)),  # MPICH and Intel MPI, which start one Slurm task for each node.
    ("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_RESTART_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Identity:
    """The part of a snapshot's header that never changes."""

    worker: str
    process: str
    started: float
    world_size: int | None = None
    launch: str | None = None
    resume_from: int | None = None
    guest: bool = False
    lone: bool = False
    parent: str | None = None
    from_scratch: bool = False
    sparse: bool = False
    reruns: bool = False

    def header(self) -> dict[str, Any]:
        return {name: v for name, v in asdict(self).items() if v is not None and v is not False}

    def for_copy(self) -> "Identity":
        """That of a copy in another process: a guest, with an id of its own."""
        process, unique = _new_ids()
        worker = GUEST_PREFIX + unique
        parent = self.parent or self.process  # A copy's copy belongs to the same Producer.
        return Identity(worker, process, time.time(), launch=self.launch, guest=True, parent=parent)


def identify(
    *,
    worker: object,
    world_size: Any,
    guest: bool,
    resume_from: Any,
    launch: object,
    default_launch: str | None,
) -> Identity:
    process, unique = _new_ids()
    name = None if worker is None else identifier(worker, "worker")
    launch_id = launch_from(os.environ, default_launch) if launch is None else launch
    base = Identity(
        unique,
        process,
        time.time(),
        launch=None if launch_id is None else identifier(launch_id, "launch"),
    )
    if _in_dataloader_worker():  # Its siblings were given the same arguments.
        guest, name = True, unique if name is None else f"{name[:100]}-{unique}"
    if guest:
        name = GUEST_PREFIX + (name or unique).removeprefix(GUEST_PREFIX)
        return replace(base, worker=identifier(name, "worker"), guest=True)
    if name and name.startswith(GUEST_PREFIX):
        raise ValueError(f"worker {name!r} starts with {GUEST_PREFIX!r}; pass guest=True")
    if name is None or world_size is None:
        rank, size = _rank_in_torch() or rank_from(os.environ)
        name = name or (None if rank is None else str(rank))
        world_size = size if world_size is None else world_size
    if world_size is not None:
        world_size = whole_number(world_size, "world_size", 1, MAX_WORLD_SIZE)
    if resume_from is not None:
        resume_from = whole_number(resume_from, "resume_from", -1)
    lone = name is None and world_size is None
    return replace(
        base, worker=name or unique, world_size=world_size, resume_from=resume_from, lone=lone
    )


def whole_number(value: Any, what: str, lowest: int, highest: int = MAX_WHOLE) -> int:
    try:
        number = value if type(value) is int else operator.index(as_int_if_whole(value))
    except TypeError:
        raise TypeError(f"{what} must be an int, not {type(value).__name__}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{what} must be from {lowest} to {highest}, not {number}")
    return number


def rank_from(environ: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The rank and the world size that a launcher has set."""

    def number(name: str) -> int:
        try:
            return int(environ[name])
        except ValueError:
            raise ValueError(f"{name} is {environ[name]!r}, which is not an int") from None

    for rank_name, size_names in _RANK_VARIABLES:
        # Some scripts set RANK=-1 to say that they are not distributed.
        if environ.get(rank_name) and (rank := number(rank_name)) >= 0:
            return rank, next((number(name) for name in size_names if environ.get(name)), None)
    return None, None


def launch_from(environ: Mapping[str, str], default: str | None) -> str | None:
    """An id that all workers of one start of a job share, and that no other start has."""
    # torchrun's run id is unique only where torchrun chose it; otherwise it is "none" or a label.
    chosen = _UUID.fullmatch(environ.get("TORCHELASTIC_RUN_ID", ""))
    jobs = (default, chosen and chosen[0], *map(environ.get, _JOB_VARIABLES))
    job = next(filter(None, jobs), None)
    if job is None:
        return None
    restarts = "".join(f"/{environ.get(name) or 0}" for name in _RESTART_VARIABLES)
    return job[: MAX_NAME_CHARS - len(restarts)] + restarts


def has_died(process: str) -> bool:
    """Whether a process id is from this machine, and its operating-system process is gone."""
    return bool(dead_among([process]))


def dead_among(processes: Iterable[str]) -> list[str]:
    prefix = f"{_machine()}-"
    return [name for name in processes if name.startswith(prefix) and _is_gone(name.split("-")[1])]


def _is_gone(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def is_this_process(process: str) -> bool:
    """Whether a process id was made by this operating-system process."""
    return process.startswith(f"{_machine()}-{os.getpid()}-")


def _new_ids() -> tuple[str, str]:
    """A process id and a readable worker id. Neither depends on a seeded generator.

    Process ids from one interpreter differ only in their last six characters.
    """
    pid, host = os.getpid(), socket.gethostname().partition(".")[0][:40]
    token, count = _interpreter(pid)
    return f"{_machine()}-{pid}-{token}{next(count):06x}", f"{host}-{pid}-{os.urandom(3).hex()}"


@cache
def _interpreter(pid: int) -> tuple[str, "itertools.count[int]"]:
    """By pid, so that each fork has its own."""
    return os.urandom(6).hex(), itertools.count()


def _machine() -> str:
    """Equal for two processes only if they see the same pids. Containers may share a host name."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def _rank_in_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _in_dataloader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
