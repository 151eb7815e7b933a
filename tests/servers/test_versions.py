"""Redis 7.0, Redis 8 and Valkey 9."""

import numpy as np
import pytest
from redis.exceptions import OutOfMemoryError

from support.delivery import fill, flush_numbers, numbers
from support.jobs import check_whole_job
from support.servers import RedisServer, poll


@pytest.fixture
def server(binary, tmp_path):
    with RedisServer(tmp_path / "redis", binary=binary) as server:
        yield server


def test_a_whole_job(server):
    check_whole_job(server.url)


def test_an_aggregator_that_starts_on_a_full_server_drains_it(server, rig_at):
    rig = rig_at(server.url, server.client)
    producer = rig.producer(0, 1)
    flush_numbers(producer, range(3))
    assert producer.close(30) == (3, 0, 0)
    fill(server)
    rig.serve()
    rig.reader().wait(2, 60)
    assert numbers(rig.reader()) == [1, 2, 3]
    poll(lambda: server.client.xlen(rig.keys.snapshots) == 0)
    with pytest.raises(OutOfMemoryError):
        server.client.set("still", "full")


def test_a_job_four_times_the_size_of_the_server_gets_through_it(server, rig_at, caplog):
    server.client.config_set("maxmemory", 6 << 20)
    rig = rig_at(server.url, server.client)
    for rank, producer in enumerate(producers := rig.ranks(2)):
        for iteration in range(30):
            producer.log_values("x", np.arange(50_000.0) + rank + iteration, reduce="percentiles")
            producer.flush(iteration)
    poll(lambda: "is out of memory" in caplog.text)
    rig.serve(lease_s=1)
    assert [producer.close(90) for producer in producers] == [(30, 0, 0)] * 2
    rig.reader().wait(29, 60, complete=True)
    results = [(each["x:count"], each["x:p100"]) for each in rig.reader().history()]
    assert results == [(100_000, 50_000 + iteration) for iteration in range(30)]
    assert rig.dead_letters() == []
