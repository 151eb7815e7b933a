"""Many workers on one run, from the load generator."""

import time

from support.crowd import Crowd, generate


def test_a_crowd_past_maxclients_with_a_laggard_gets_what_its_ledger_says(own_server, own_rig):
    own_server.start().client.config_set("maxclients", 100)
    own_rig.serve()
    crowd = Crowd(own_rig.url, own_rig.run, 150, iterations=4, keys=10, tick_s=0, lag=2, at_once=5)
    ledger = generate(crowd, range(crowd.workers), time.time())
    results = [own_rig.reader().wait(n, 60, complete=True) for n in range(crowd.iterations)]
    assert ledger.mistakes(results) == []
    assert own_server.client.info("stats")["rejected_connections"] == 0
    assert own_server.client.hlen(own_rig.keys.reports) == crowd.workers
    ledger.sums[3, 9] += 2**-10
    assert [mistake[:2] for mistake in ledger.mistakes(results)] == [(3, "train/sum_1")]
