"""Workers, readers and aggregators are upgraded at different times, and read the same records."""

import msgpack

from runfold.core.stored.records import Attempt, Presence, RunState


def test_a_record_from_an_earlier_release_gets_the_defaults_of_later_fields():
    assert Presence.unpack(msgpack.packb([5.0])) == Presence(5.0, None)


def test_fields_that_a_later_release_adds_are_ignored():
    assert Presence.unpack(msgpack.packb([5.0, "run", "new"])) == Presence(5.0, "run")
    state = RunState([Attempt("job", 3)], head=7)
    [attempt], *rest = msgpack.unpackb(state.pack())
    assert RunState.unpack(msgpack.packb([[[*attempt, "new"]], *rest, "new"])) == state
