"""Situations for the verdicts: recorded from real jobs, or written for any number of workers."""

import json
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from runfold.core.stacks import CodePlace, Frame, stack_text
from runfold.core.stored.reports import Profile, WorkerReport, pack_profiles
from runfold.reader.findings.situation import Situation

RECORDED = Path(__file__).parent.parent / "fixtures" / "situations"

_ADAPTER = TypeAdapter(
    list[Situation], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)


def dumped(situation):
    return json.loads(_ADAPTER.dump_json([situation]))[0]


def loaded(plain):
    return _ADAPTER.validate_json(json.dumps([plain]))[0]


def stack(*frames, depth=0):
    """The user's `frames`, below `depth` of a framework's."""
    outer = [Frame(f"Loop.run_{n}", f"framework/loops/loop_{n}.py", n, True) for n in range(depth)]
    return stack_text([*outer, Frame("main", "train.py", 120), *frames])


BACKWARD = (
    Frame("step", "train.py", 88),
    Frame("Tensor.backward", "torch/_tensor.py", 630, True),
    Frame("_engine_run_backward", "torch/autograd/graph.py", 865, True),
)
LOADER = (Frame("step", "train.py", 84), Frame("read_shard", "data.py", 41))


def profile(waiting, last=13, steps=200, samples=200, step_s=0.1, busy_in="decode", chore=""):
    places = {
        CodePlace("step", "train.py", 88, "backward").as_text(): waiting,
        CodePlace(busy_in, "data.py", 12, chore=chore).as_text(): 1 - waiting,
    }
    return Profile(max(0, last - steps), last, steps, samples, step_s, waiting, places)


def full_report(process, host, frames, **fields):
    """As large as a real one gets in a framework, after a long run."""
    recent = profile(0.3)
    recent.places |= {
        CodePlace(f"layer_{n}", "model/layers.py", n).as_text(): 0.0 for n in range(6)
    }
    return WorkerReport(
        process,
        host,
        memory_bytes=2**33,
        rhythm_s=0.1,
        pauses={f"train.py:{line}": 2.0 for line in range(200, 212)},
        stack=stack(*frames, depth=28),
        profile=recent,
        past=pack_profiles(profile(0.2 + n / 97, last=n) for n in range(12)),
        **fields,
    )
