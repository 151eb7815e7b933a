"""What a pickle of a Producer holds: names and values, so that it outlasts our classes."""

from dataclasses import asdict, fields
from typing import Any

from runfold.config.settings import Settings
from runfold.producer.plan import Plan
from runfold.producer.process.identity import Identity
from runfold.producer.worker import Worker


def dump(worker: Worker) -> dict[str, Any]:
    plan = worker.plan
    return {
        "settings": dict(plan.settings),
        "run": plan.run,
        "identity": asdict(plan.identity),
        "every_s": plan.every_s,
    }


def load(saved: Any) -> Plan:
    """The plan of a copy. A setting that the pickle lacks gets its default."""
    if not isinstance(saved, dict):  # The first release pickled objects, which load as bare ones.
        saved = vars(saved) | {"settings": vars(saved.settings), "identity": vars(saved.identity)}
    known = {each.name for each in fields(Identity)}
    identity = Identity(**{name: v for name, v in saved["identity"].items() if name in known})
    settings = Settings.model_construct(**saved["settings"])
    return Plan(settings, saved["run"], identity, None, saved["every_s"]).for_copy()
