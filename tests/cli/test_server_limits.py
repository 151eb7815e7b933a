"""Servers that are full, guarded or set up for other programs, and what is said of them."""

import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from runfold import Producer
from runfold.config.redis.client import Server
from runfold.config.settings import load_settings
from support.commands import in_process
from support.servers import poll


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture
def server(own_server, own_rig):
    own_server.options = ["--appendonly", "yes", "--appendfsync", "no"]
    return own_server.start()


@pytest.mark.parametrize("url", ["redis://{}/0", "redis://{}/2", "redis+cluster://{}"])
def test_a_server_that_takes_no_more_clients_is_said_to_every_time(server, runfold, url):
    server.client.config_set("maxclients", 1)
    # It tries several times, in each of which the server's hanging up races with its first words.
    said = runfold("status", "--url", url.format(f"127.0.0.1:{server.port}")).error()
    assert "its maxclients allows" in said and "raise maxclients" in said


def clients(server):
    return server.client.info("clients")["connected_clients"]


def test_more_workers_than_maxclients_leave_room_for_the_aggregator_and_readers(
    server, own_rig, runfold
):
    server.client.config_set("maxclients", 30)
    workers = own_rig.ranks(40)
    for iteration in range(2):
        for rank, worker in enumerate(workers):
            worker.log_value("x", rank + iteration, reduce="sum")
            worker.flush(iteration)
    own_rig.send()
    poll(lambda: clients(server) <= 24)
    own_rig.serve()
    results = [own_rig.reader().wait(n, timeout=60, complete=True) for n in range(2)]
    assert [each["x"] for each in results] == [780, 820]
    assert len(runfold("status", "--json").json()["runs"][0]["workers"]) == 40


def test_workers_give_way_to_later_clients_and_settle_again_when_there_is_room(
    server, own_rig, monkeypatch
):
    def workers():
        return {each["id"] for each in server.client.client_list() if each["name"] == "worker"}

    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    server.client.config_set("maxclients", 10)
    with Producer("run", url=f"{server.url}?client_name=worker"), ExitStack() as others:
        first = poll(workers)
        for _ in range(8):
            others.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        poll(lambda: first.isdisjoint(workers()))
        others.close()
        poll(
            lambda: [
                e for e in server.client.client_list() if workers() == {e["id"]} and e["age"] != "0"
            ]
        )


def test_a_client_that_is_turned_away_gets_in_once_there_is_room(server):
    def make_room():
        poll(lambda: server.client.info("stats")["rejected_connections"])
        server.client.config_set("maxclients", 2)

    server.client.config_set("maxclients", 1)
    with ThreadPoolExecutor() as pool, Server(load_settings(url=server.url, timeout_s=100)) as late:
        pool.submit(make_room)
        assert late.client.ping()


def test_a_worker_that_is_turned_away_names_maxclients_and_sends_later(server, own_rig, caplog):
    server.client.config_set("maxclients", 1)
    producer = own_rig.producer(0, 1)
    producer.log_value("x", 7)
    producer.flush(0)
    poll(lambda: "maxclients" in caplog.text)
    assert "can't be reached" not in caplog.text
    server.client.config_set("maxclients", 100)
    assert own_rig.drain().get(0)["x"] == 7


def test_status_names_maxclients_near_the_limit_and_after_a_refusal(server, runfold):
    server.client.config_set("maxclients", 10)
    assert runfold("status").status == 0
    poll(lambda: clients(server) == 1)
    with ExitStack() as others:
        for _ in range(6):
            others.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        poll(lambda: clients(server) == 7)
        report = runfold("status", "--json").json()
        assert report["healthy"] and "Past 8, workers connect anew" in report["warnings"][0]
        poll(lambda: clients(server) == 7)
        others.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        poll(lambda: clients(server) == 8)
        [problem] = runfold("status", "--json").json()["problems"]
        assert "of 10 allowed; raise maxclients" in problem
        server.client.config_set("maxclients", 1)
        runfold("status").error()
    server.client.config_set("maxclients", 100)
    report = runfold("status", "--json").json()
    assert report["healthy"] and "and has refused" in report["warnings"][0]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("DENIED Redis is running in protected mode because... set an ACL", "give the server a"),
        ("LOADING Redis is loading the dataset in memory", "is still loading"),
    ],
)
def test_a_server_that_gives_its_reason_and_hangs_up_is_heard(runfold, reply, said):
    class Refusing(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(f"-{reply}\r\n".encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Refusing) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            ran = runfold("runs", "--url", f"redis://127.0.0.1:{listener.server_address[1]}")
        finally:
            listener.shutdown()
    assert said in ran.error()


def test_a_worker_names_the_replicas_that_the_server_waits_for(server, own_rig, caplog):
    server.client.config_set("min-replicas-to-write", 1)
    own_rig.producer(0, 1).flush(0)
    poll(lambda: "min-replicas-to-write" in caplog.text)


@pytest.mark.parametrize("kind", ["lru", "lfu", "random"])
def test_only_a_policy_that_can_evict_results_is_a_problem(server, runfold, kind):
    server.client.config_set("maxmemory-policy", f"volatile-{kind}")
    report = runfold("status", "--json").json()
    assert (report["problems"], report["warnings"]) == ([], [])
    server.client.config_set("maxmemory-policy", f"allkeys-{kind}")
    ran = runfold("status")
    assert ran.status == 1 and f"allkeys-{kind}" in ran.out


def test_no_key_of_a_run_expires_so_a_volatile_policy_evicts_none(server, own_rig):
    own_rig.serve()
    own_rig.producer(0, 2).flush(0)
    own_rig.producer(0, 1, resume_from=-1).flush(0)
    own_rig.drain()
    keyspace = server.client.info("keyspace")["db0"]
    assert keyspace["keys"] > 5 and keyspace["expires"] == 0


def test_a_full_server_is_no_problem_while_it_has_a_cache_to_evict(server, runfold):
    server.client.config_set("maxmemory-policy", "volatile-lru")
    server.client.setrange("another program's", 20_000_000, b"x")  # It leaves no large buffer.
    server.client.config_set("maxmemory", int(1.05 * server.client.info()["used_memory"]))
    assert "raise maxmemory" in runfold("status", "--json").json()["problems"][0]
    server.client.expire("another program's", 1_000)
    report = runfold("status", "--json").json()
    assert report["healthy"] and "raise maxmemory" in report["warnings"][0]


def test_a_client_name_is_shown_even_if_redis_would_refuse_its_spelling(server):
    with Server(load_settings(url=f"{server.url}?client_name=my%20job")) as named:
        assert named.client.client_getname() == "my_job"


def test_a_user_who_may_not_name_its_client_still_sends(server, own_rig):
    server.client.execute_command("ACL", "SETUSER", "w", "on", ">pw", "~*", "+@all", "-client")
    url = server.url.replace("//", "//w:pw@") + "?client_name=x"
    with Producer("run", url=url, worker=0, world_size=1) as producer:
        producer.log_value("x", 7)
        producer.flush(0)
    assert own_rig.drain().get(0)["x"] == 7
