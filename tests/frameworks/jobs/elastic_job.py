"""One rank of an elastic job. It stops at iterations at which the test has a change in store."""

import json
import os
import threading
from pathlib import Path

import torch.distributed as dist

from runfold import Producer

CHECKPOINT = Path("checkpoint.json")
SAVES_AFTER, CRASHES_AFTER, SHRINKS_AFTER, LAST = (4, 11), 6, 13, 15

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
kept = json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() else -1
with open("starts.jsonl", "a") as starts:
    print(json.dumps([kept, size, os.environ["TORCHELASTIC_RESTART_COUNT"]]), file=starts)

with Producer(resume_from=kept) as metrics:
    for iteration in range(kept + 1, LAST + 1):
        metrics.log_value("samples", 100, reduce="lifetime_sum")
        metrics.log_value("resumed from", kept)
        metrics.flush(iteration)
        metrics.drain(30)
        dist.barrier()
        if iteration in SAVES_AFTER and rank == 0:
            CHECKPOINT.write_text(json.dumps(iteration))
        if iteration == CRASHES_AFTER and kept < 0:
            if rank == 1:
                os._exit(1)
            threading.Event().wait()  # As NCCL does, until its agent stops it.
        if iteration == SHRINKS_AFTER and size == 2:
            Path(f"ready-{rank}").touch()
            while not Path("node lost").exists():
                threading.Event().wait(0.1)
            os._exit(1)  # As its next collective would make it.
dist.destroy_process_group()
