"""A run's history as DuckDB alone sees it."""

from chaos.audit import ranks_in
from support.histories import queried


class Queried(dict):
    """One iteration's fields, with as much of a Result as the audit asks for."""

    iteration = property(lambda self: int(self[":iteration"]))
    attempt = property(lambda self: self[":attempt"])
    status = property(lambda self: self[":status"])
    missing = property(lambda self: self[":missing"])


def queried_attempts(settings, run, starts):
    """Each attempt's results: what it has of its own, on top of what it inherits."""
    own = _by_start(settings, run, starts, "results")
    return [
        {n: Queried(row) for by in starts for n, row in own[by].items() if start.author(n) is by}
        for start in starts
    ]


def check_own_values(settings, run, starts, attempts):
    own = _by_start(settings, run, starts, "workers")
    for start, results in zip(starts, attempts, strict=True):
        found = {(n, int(w)): v for n, row in own[start].items() for w, v in row["sum"].items()}
        assert found == {
            (n, ledger.rank): sum(values)
            for ledger in start.ledgers
            for n, values in ledger.flushes.items()
            if n in results and ledger.rank in ranks_in(results[n])
        }, "the workers' own values in the files are not those of their ledgers"


def _by_start(settings, run, starts, table):
    own = {s: queried(settings, run, f"attempts/{n}/{table}") for n, s in enumerate(starts)}
    for start, rows in own.items():
        assert all(starts[-1].author(n) is not start for n in rows), "these are not replaced"
    for iteration, row in queried(settings, run, table).items():
        own[starts[-1].author(iteration)][iteration] = row
    return own
