"""Workers, readers and aggregators are upgraded at different times, and read the same records."""

import msgpack

from runfold.core.stored.records import Presence
from runfold.core.stored.tree import Attempt, Start, Tree


def test_a_record_from_an_earlier_release_gets_the_defaults_of_later_fields():
    assert Presence.unpack(msgpack.packb([5.0])) == Presence(5.0, None)


def test_fields_that_a_later_release_adds_are_ignored():
    known = Presence(5.0, "run")
    assert Presence.unpack(msgpack.packb([*msgpack.unpackb(known.pack()), "new"])) == known
    tree = Tree([Attempt(kept=3)], [Start(0, 1.0)])
    [attempt], starts = msgpack.unpackb(tree.pack())
    assert Tree.unpack(msgpack.packb([[[*attempt, "new"]], starts, "new"])) == tree
