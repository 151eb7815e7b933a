"""Reading many stream entries by id, against a dict of what was added."""

import random

import pytest

from runfold.config.redis.client import Server
from support.long_history import command_counts


@pytest.mark.parametrize(("share", "deleted"), [(1, 0), (0.5, 0), (0.1, 0), (0.5, 0.2)])
def test_payloads_come_in_the_order_asked_for_however_they_lie(rig, share, deleted):
    chance, stream, pipe = random.Random(0), rig.keys.snapshots, rig.client.pipeline()
    added = {f"{95 + n // 30}-{n % 30}".encode(): chance.randbytes(5) for n in range(2_050)}
    for entry_id, data in added.items():
        pipe.xadd(stream, {"data": data}, entry_id)
    for entry_id in chance.sample(list(added), int(deleted * len(added))):
        pipe.xdel(stream, entry_id)
        added[entry_id] = None
    pipe.execute()
    ids = chance.sample(list(added), int(share * len(added)))
    with Server(rig.settings()) as server:
        before = command_counts(rig.client).get("xrange", 0)
        assert server.payloads(stream, ids) == [added[each] for each in ids]
    if share >= 0.5 and not deleted:
        assert 0 < command_counts(rig.client)["xrange"] - before < len(ids) / 10
