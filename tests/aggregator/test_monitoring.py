"""The aggregator's metrics and health checks, as Prometheus and a probe see them."""

import socket
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runfold.aggregator.service.daemon import Aggregator
from runfold.aggregator.service.monitoring import serve_monitoring
from runfold.config.extras import MissingExtraError
from runfold.config.settings import load_settings
from support.servers import poll

HOST = "127.0.0.1"


def ask(port, path, method="GET", **headers):
    with closing(HTTPConnection(HOST, port, timeout=20)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    status, text = ask(port, "/metrics")
    assert status == 200
    return {
        ":".join([sample.name.removeprefix("runfold_aggregator_"), *sample.labels.values()]): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.fixture
def idle():
    """An aggregator that has not been started."""
    return Aggregator(load_settings())


def test_the_metrics_count_what_the_aggregator_did(rig):
    a, b = rig.ranks(2)
    for producer, iteration in ((a, 0), (b, 0), (a, 1)):
        producer.log_value("x", 1)
        producer.flush(iteration)
    rig.send()
    rig.client.xadd(rig.keys.snapshots, {"data": b"junk"})
    entries = [fields[b"data"] for _, fields in rig.client.xrange(rig.keys.snapshots)]
    with serve_monitoring(rig.serve(deadline_s=0.2), HOST, 0) as port:
        poll(lambda: scrape(port)["results_total:partial"])
        metrics = scrape(port)
        assert metrics["snapshots_total"] == len(entries)
        assert metrics["snapshot_bytes_total"] == sum(map(len, entries))
        assert metrics["results_total:complete"] == metrics["results_total:partial"] == 1
        assert metrics["refused_snapshots_total"] == 1
        assert metrics["runs"] == metrics["connected"] == 1
        assert metrics["revisions_total"] == metrics["lost_snapshots_total"] == 0
        b.log_value("x", 1)
        b.flush(1)
        assert poll(lambda: scrape(port)["revisions_total"]) == 1


def test_every_counter_is_there_from_the_start_so_that_its_first_rise_shows(idle):
    with serve_monitoring(idle, HOST, 0) as port:
        own = {name: n for name, n in scrape(port).items() if not name.startswith("process_")}
    assert {"results_total:partial", "refused_snapshots_total", "reloads_total"} <= own.keys()
    assert set(own.values()) == {0}


def test_an_outage_of_redis_fails_readiness_but_not_liveness(own_rig, own_server):
    with serve_monitoring(own_rig.serve(lease_s=0.5), HOST, 0) as port:
        assert ask(port, "/readyz") == (503, "not connected to Redis\n")
        assert ask(port, "/healthz") == (200, "ok\n")
        own_server.start()
        poll(lambda: ask(port, "/readyz") == (200, "ok\n"))
        own_server.kill()
        poll(lambda: ask(port, "/readyz")[0] == 503)
        assert ask(port, "/healthz") == (200, "ok\n")
        assert scrape(port)["connected"] == 0


def test_an_aggregator_that_has_stopped_fails_both_checks(rig):
    aggregator = rig.serve()
    with serve_monitoring(aggregator, HOST, 0) as port:
        poll(lambda: ask(port, "/readyz")[0] == 200)
        aggregator.stop()
        for path in ("/healthz", "/readyz"):
            assert ask(port, path) == (503, "the aggregator is not running\n")


def test_it_answers_head_queries_openmetrics_and_unknown_paths_and_logs_none(idle, capfd):
    with serve_monitoring(idle, HOST, 0) as port:
        assert ask(port, "/metrics", "HEAD") == (200, "")
        assert ask(port, "/healthz?verbose")[0] == 503
        accept = "application/openmetrics-text;version=1.0.0"
        assert ask(port, "/metrics", Accept=accept)[1].endswith("# EOF\n")
        assert ask(port, "/") == (404, "try /metrics, /healthz or /readyz\n")
    assert capfd.readouterr().err == ""


def test_a_silent_client_holds_up_neither_a_probe_nor_the_stop(idle):
    with socket.socket() as silent:
        with serve_monitoring(idle, HOST, 0) as port:
            silent.connect((HOST, port))
            assert ask(port, "/metrics")[0] == 200
        with serve_monitoring(idle, HOST, port):
            assert ask(port, "/metrics")[0] == 200


def test_a_port_that_is_taken_or_impossible_is_named(idle):
    with serve_monitoring(idle, HOST, 0) as taken:
        for port, why in ((taken, "already in use"), (70_000, "0-65535")):
            with pytest.raises(OSError, match=f"on {HOST} port {port}: .*{why}"):
                serve_monitoring(idle, HOST, port).__enter__()


def test_without_prometheus_client_it_says_what_to_install(idle, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(MissingExtraError, match=r"runfold\[prometheus\]"):
        serve_monitoring(idle, HOST, 0).__enter__()


def test_an_aggregator_is_running_by_the_time_that_it_first_logs(monkeypatch, caplog):
    aggregator, start, seen = Aggregator(load_settings()), threading.Thread.start, []

    def start_and_stall(thread):
        start(thread)
        if thread.name == "runfold-supervisor":
            poll(lambda: "trying again" in caplog.text)
            seen.append(aggregator.is_running())

    monkeypatch.setattr(threading.Thread, "start", start_and_stall)
    with aggregator:
        assert seen == [True]
