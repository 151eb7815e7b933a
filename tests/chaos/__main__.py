"""The fault harness: `python tests/chaos --faults 200 --seed 1`.

Each round starts servers and a job, and deals its faults in a seeded order. After every fault, all
results so far must come to equal the workers' ledgers, and at the end of a round with a history so
must what DuckDB finds there. The seed fixes the faults and the values; the timing is the machine's.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from chaos import faults, restarts, saves
from chaos.job import Job
from support.topologies import Cluster, Sentinel

ROUNDS = {
    faults.Single: [
        faults.kill_aggregator,
        faults.pause_aggregator,
        faults.pause_aggregator_before_a_read,
        faults.kill_worker,
        faults.swallow_replies,
        faults.add_an_entry_twice,
        faults.restart_redis,
        faults.restart_redis_empty,
        faults.fill_memory,
        restarts.terminate_worker,
        restarts.resume_after_sigterm,
        restarts.resume_from_an_old_checkpoint,
        restarts.resume_wrongly_and_then_rightly,
        restarts.resume_before_the_spools_are_synced,
        restarts.rerun,
    ],
    saves.Tiered: [
        saves.kill_aggregator_in_a_save,
        saves.pause_aggregator_in_a_save,
        saves.take_the_store_away,
        saves.wipe_redis,
        saves.restart_redis_empty,
        faults.kill_worker,
        faults.swallow_replies,
        faults.fill_memory,
        restarts.resume_from_an_old_checkpoint,
        restarts.resume_wrongly_and_then_rightly,
        restarts.resume_before_the_spools_are_synced,
        restarts.rerun,
    ],
    Sentinel: [faults.fail_over, faults.kill_aggregator, restarts.resume_from_an_old_checkpoint],
    Cluster: [faults.fail_over, faults.move_slot, faults.kill_worker, restarts.rerun],
}


def deal(count, draw, rounds):
    """Rounds, of which the first four hold every fault once and the later ones twice."""
    for number, (topology, kinds) in enumerate(itertools.cycle(rounds.items())):
        deck = kinds * (1 if number < len(rounds) else 2)
        yield topology, draw.sample(deck, len(deck))[:count]
        count -= len(deck)
        if count <= 0:
            return


def play(options, folder):
    dealt, snapshots, began = Counter(), Counter(), time.monotonic()
    rounds = {t: kinds for t, kinds in ROUNDS.items() if options.only in (None, t.__name__)}
    decks = deal(options.faults, random.Random(options.seed), rounds)
    for number, (topology, deck) in enumerate(decks):
        run, here = f"chaos-{options.seed}-{number}", folder / f"round-{number}"
        draw, has_history = random.Random(run), topology is not faults.Single
        with (
            topology(here / "servers", options.server) as servers,
            Job(servers.url, run, here, options.patience, draw, has_history) as job,
        ):
            job.restore()
            job.settle()
            for fault in deck:
                name = f"{topology.__name__}: {fault.__name__.replace('_', ' ')}"
                dealt[name] += 1
                print(f"{time.monotonic() - began:6.0f} s {dealt.total():4} {name}", flush=True)
                fault(job, servers, draw)
                job.restore()
                job.settle()
            snapshots.update(vars(job.finish()))
        shutil.rmtree(here)
    print(f"\nPassed {dealt.total()} faults in {time.monotonic() - began:.0f} s.")
    for name, count in sorted(dealt.items()):
        print(f"{count:6} {name}")
    print("Snapshots at the ends of the rounds:")
    print(f"{snapshots['exact']:6} in their result exactly once")
    print(f"{snapshots['refused']:6} too late for an iteration that was sealed early")
    print(f"{snapshots['lost']:6} of killed workers, not promised, and counted as lost")
    print(f"{snapshots['with_worker']:6} of killed workers, not promised, and shown by no gap")


def main():
    parser = argparse.ArgumentParser(prog="python tests/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=[each.__name__ for each in ROUNDS], help="these rounds")
    parser.add_argument("--server", help="a redis-server or valkey-server; default: from PATH")
    parser.add_argument("--patience", type=float, default=60, help="seconds allowed for recovery")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("RUNFOLD_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    folder = Path(tempfile.mkdtemp(prefix="runfold-chaos-"))
    try:
        play(options, folder)
    except Exception as error:
        error.add_note(f"The logs and ledgers are in {folder}")
        raise
    folder.rmdir()


if __name__ == "__main__":
    main()
