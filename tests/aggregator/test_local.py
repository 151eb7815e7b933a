"""The local server, and `runfold.local()`."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis

import runfold
from runfold.aggregator.local import server as module
from runfold.aggregator.local.server import LocalServerError, has_local_server, local_server
from support.commands import python
from support.ports import free_port
from support.servers import poll


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def put_on_path(monkeypatch, folder, source):
    program = folder / "redis-server"
    program.write_text(f"#!/bin/sh\n{source}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_local_serves_live_results_and_drains_when_it_ends(redis_binary, tmp_path):
    with runfold.local(tmp_path / "a folder") as url:
        with runfold.Producer("whole", url=url, worker=0, world_size=1) as metrics:
            metrics.log_value("loss", 2)
        assert runfold.Reader("whole", url=url).wait(0, 30)["loss"] == 2
        with runfold.Producer("half", url=url, worker=0, world_size=2) as metrics:
            metrics.log_value("loss", 3)
    with local_server(tmp_path / "a folder") as again:
        assert runfold.Reader("half", url=again.url).get(0)["loss"] == 3


def test_local_leaves_nothing_behind_even_after_an_error(redis_binary, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ZeroDivisionError), runfold.local() as url:
        assert list(tmp_path.iterdir())
        raise ZeroDivisionError
    assert not is_listening(int(url.split(":")[2][:-2])) and not list(tmp_path.iterdir())


def test_the_server_is_on_loopback_with_aof_and_no_eviction(redis_binary, tmp_path):
    with local_server(tmp_path) as server, redis.Redis.from_url(server.url) as client:
        settings = client.config_get("bind", "appendonly", "maxmemory-policy")
    assert settings == {"bind": "127.0.0.1", "appendonly": "yes", "maxmemory-policy": "noeviction"}


def test_users_that_come_at_once_share_one_server_until_the_last_leaves(redis_binary, tmp_path):
    assert not has_local_server(tmp_path / "data")
    users = [ExitStack() for _ in range(6)]
    with ExitStack() as everyone, ThreadPoolExecutor(len(users)) as pool:
        for user in users:
            everyone.push(user)
        (server,) = set(pool.map(lambda u: u.enter_context(local_server(tmp_path / "data")), users))
        for user in users:
            assert is_listening(server.port)
            user.close()
        assert not is_listening(server.port)
    assert has_local_server(tmp_path / "data")


def test_a_server_whose_user_is_killed_stops_by_itself(redis_binary):
    user = python("""
        import pathlib, time
        from runfold.aggregator.local.server import local_server
        with local_server(pathlib.Path("data").absolute()) as server:
            print(server.port, flush=True)
            time.sleep(100)
    """)
    with subprocess.Popen(user, stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline())
            assert is_listening(port)
        finally:
            process.kill()
    poll(lambda: not is_listening(port))


def test_a_port_that_is_taken_gives_way_to_the_next_or_is_named(redis_binary, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken, free = other.getsockname()[1], free_port()
        with local_server(tmp_path, (taken, free)) as server:
            assert server.port == free
        with pytest.raises(LocalServerError, match=f"port {taken} is in use"):
            local_server(tmp_path, (taken,)).__enter__()


def test_a_server_that_will_not_start_is_quoted(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "echo v=7.0.0; echo '1:M # Bad file format'; exit 1")
    with pytest.raises(LocalServerError, match="did not start: Bad file format\nsee "):
        local_server(tmp_path / "data").__enter__()


def test_stored_runs_are_not_passed_off_as_empty_when_redis_is_too_old(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "echo Redis server v=6.0.16")
    with pytest.raises(LocalServerError, match="need redis-server \\(7 or later\\)"):
        local_server(tmp_path / "data", needs_data=True).__enter__()


def test_a_folder_that_another_machine_is_serving_is_left_alone(
    redis_binary, tmp_path, monkeypatch
):
    with local_server(tmp_path) as server:
        monkeypatch.setattr(module, "this_machine", lambda: "elsewhere")
        with pytest.raises(LocalServerError, match="RUNFOLD_DATA_DIR"):
            local_server(tmp_path).__enter__()
        assert is_listening(server.port)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LocalServerError, match="Not a directory"):
        local_server(tmp_path / "file" / "data").__enter__()


def test_the_server_in_memory_sends_a_large_reply_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with local_server(tmp_path) as server, redis.Redis.from_url(server.url) as client:
        assert server.in_memory and has_local_server(tmp_path)
        client.setrange("large", 2**25, "x")
        assert len(client.get("large")) == 2**25 + 1
    assert not is_listening(server.port) and not has_local_server(tmp_path)
