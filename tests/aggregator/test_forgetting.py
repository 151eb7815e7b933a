"""Guests that have ended leave nothing behind, and what they sent still counts once."""

import pytest


def names_kept(sim):
    keys = sim.keys.processes, sim.keys.beats, sim.keys.marks
    return [{name.decode() for name in sim.client.hkeys(key)} for key in keys]


def note_marks(sim, senders):
    """As each real append does."""
    sim.client.hset(sim.keys.marks, mapping={each.name: len(each.sent) for each in senders})


def test_a_thousand_killed_guests_leave_no_record_heartbeat_or_mark(simulate):
    sim = simulate(seal_after_s=100)
    worker, guests = sim.join(0, 1), [sim.guest() for _ in range(1000)]
    for guest in guests:
        guest.flush(0, n=1)
    worker.flush(0)
    sim.wait(1)
    note_marks(sim, sim.senders)
    assert list(map(len, names_kept(sim))) == [1001] * 3
    survivor = guests.pop()
    for guest in guests:
        guest.die()
    sim.wait(200)
    assert names_kept(sim) == [{worker.name, survivor.name}] * 3

    for data in (data for guest in guests for data in guest.sent):  # They were only paused.
        sim.append(data, late=1)
    sim.drain()
    assert (sim.column("n"), sim.state().refused) == ({0: 1000}, 999)


@pytest.mark.parametrize("takes_over", [False, True])
@pytest.mark.parametrize("iteration", [0, None])
def test_a_forgotten_guest_that_wakes_counts_only_for_what_is_new(simulate, iteration, takes_over):
    sim = simulate(seal_after_s=100)
    worker, guest = sim.join(0, 1), sim.guest()
    guest.flush(iteration, steps=1)
    worker.flush(0)
    for number in 1, 2:
        guest.die()
        sim.wait(1)
        sim.wait(200)
        assert guest.record() is None
        if takes_over:
            sim.take_over()
        for data in guest.sent:
            sim.append(data, late=1)
        guest.flush(None if iteration is None else number, steps=10**number)
        worker.flush(number)
    sim.drain()
    assert sim.column("steps") == {0: 1, 1: 11, 2: 111}
    assert {reason.partition(":")[0] for reason in sim.dead_letters()} == {"forgotten"}
