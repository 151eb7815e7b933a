"""TLS, passwords, and the ACL users that docs/servers.md lists."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import redis
from starlette.testclient import TestClient

from runfold import Producer, Reader
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.reader.dashboard.app import Dashboard
from support.delivery import close_at_once, complaints, fill, flush_numbers, numbers
from support.jobs import check_whole_job
from support.needs import need
from support.ports import free_port
from support.servers import RedisServer, poll
from support.topologies import Cluster, SentinelServer, eventually

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "servers.md").read_text()
ACL_LINES = re.search(r"```acl\n(.*?)\n```", PAGE, re.DOTALL)[1].splitlines()
KEYS = RunKeys("runfold", "run")


def as_user(url, user):
    return url.replace("//", f"//{user}:{user.upper()}_PASSWORD@")


def runfold(*arguments, url):
    command = sys.executable, "-m", "runfold.cli", *arguments, "--url", url
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def guarded(binary, tmp_path, monkeypatch):
    """A server that has loaded the page's lines as its ACL file."""
    monkeypatch.delenv("RUNFOLD_PREFIX")
    (tmp_path / "users.acl").write_text("\n".join([*ACL_LINES, ""]))
    options = "--aclfile", tmp_path / "users.acl", "--appendonly", "yes"
    with RedisServer(tmp_path / "redis", *options, binary=binary) as server:
        yield server


def denials(node):
    """Even those that runfold puts up with. redis-py's CLIENT greetings are optional."""
    entries = node.client.acl_log(100)
    return [(e["username"], e["object"]) for e in entries if not e["object"].startswith("client|")]


def test_the_three_users_can_do_a_whole_job(guarded):
    url = guarded.url.replace("/0", "/3?client_name=x")
    check_whole_job(*(as_user(url, user) for user in ("worker", "aggregator", "reader")))
    assert denials(guarded) == []


def test_the_aggregators_rights_are_enough_for_a_history(guarded, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HISTORY", str(tmp_path / "history"))
    monkeypatch.setenv("RUNFOLD_REDIS_ITERATIONS", "1")
    aggregator = Aggregator(load_settings(url=as_user(guarded.url, "aggregator")))
    for resume_from in (None, 1):
        guarded.client.flushall()
        with Producer("run", url=as_user(guarded.url, "worker"), resume_from=resume_from) as worker:
            flush_numbers(worker, range(2 if resume_from else 0, 4))
        aggregator.drain()
    assert numbers(Reader("run", url=as_user(guarded.url, "reader"))) == [1, 2, 3, 4]
    assert denials(guarded) == []


def test_the_three_users_can_do_a_whole_job_on_a_cluster(redis_binary, tmp_path, monkeypatch):
    monkeypatch.delenv("RUNFOLD_PREFIX")
    with Cluster(tmp_path) as cluster:
        for node in cluster.nodes:
            for line in ACL_LINES:
                node.client.execute_command("ACL", "SETUSER", *line.split()[1:])
        url = f"{cluster.url}?client_name=x"
        check_whole_job(*(as_user(url, u) for u in ("worker", "aggregator", "reader")))
        assert [denied for node in cluster.nodes for denied in denials(node)] == []


@pytest.mark.parametrize("binary", ["system"], indirect=True)
def test_each_command_works_with_the_rights_that_the_page_gives_it(guarded):
    worker, aggregator, reader = (
        as_user(guarded.url, user) for user in ("worker", "aggregator", "reader")
    )
    producer = Producer("run", url=f"redis://127.0.0.1:{free_port()}", worker=0, world_size=1)
    flush_numbers(producer, range(3))
    close_at_once(producer)
    with Aggregator(load_settings(url=aggregator)) as daemon:
        poll(daemon.is_connected)
        assert json.loads(runfold("sync", "--json", url=worker))[0]["sent"] == 3
        Reader("run", url=reader).wait(2, 60)
        for command in ("status", "runs", "show run", "export run --to jsonl --out run.jsonl"):
            runfold(*command.split(), url=reader)
        runfold("edit", "run", "--tag", "a", url=aggregator)
        runfold("compare", "*", "--tag", "a", "--key", "x", "--max", "--best", url=reader)
        dashboard = Dashboard(load_settings(url=reader))
        browser = TestClient(dashboard.app, base_url="http://127.0.0.1")
        for route in ("api/keys", "api/charts", "api/workers", "api/system", "metrics"):
            assert browser.get(f"/{route}?run=run&key=x").status_code == 200
        assert dashboard._runs.overview(["run"])
        dashboard.close()
        fill(guarded)
        poll(lambda: guarded.client.xlen(KEYS.snapshots) == 0)
    guarded.client.delete("ballast")
    assert denials(guarded) == []
    guarded.client.execute_command("ACL", "SETUSER", "aggregator", "+scan", "+unlink")
    runfold("rm", "run", "--yes", "--force", url=aggregator)
    assert not guarded.client.exists(KEYS.current.latest)


FOR_NOBODY = [
    ("GET", "other"),
    ("HSET", "other", "field", 1),
    ("KEYS", "*"),
    ("SCAN", 0),
    ("FLUSHALL",),
    ("CONFIG", "GET", "dir"),
    ("ACL", "LIST"),
    ("PUBLISH", "other", "text"),
    ("EVAL", "return redis.call('GET', 'other')", 0),
]
FORBIDDEN = {
    "aggregator": [],
    "worker": [
        ("HGETALL", KEYS.current.latest),
        ("HSET", KEYS.current.latest, "x", 0),
        ("EVAL", "return redis.call('HSET', KEYS[1], 'x', 0)", 1, KEYS.current.latest),
        ("HSET", KEYS.lease, "token", 0),
        ("XRANGE", KEYS.snapshots, "-", "+"),
        ("XDEL", KEYS.snapshots, "1-1"),
        ("DEL", KEYS.snapshots),
        ("PUBLISH", KEYS.notices, "text"),
    ],
    "reader": [
        ("HSET", KEYS.current.latest, "x", 0),
        ("XADD", KEYS.snapshots, "*", "data", ""),
        ("XREADGROUP", "GROUP", "aggregators", "owner", "STREAMS", KEYS.snapshots, ">"),
        ("DEL", KEYS.current.latest),
        ("PUBLISH", KEYS.notices, "text"),
    ],
}


def test_each_user_is_denied_the_rest(guarded):
    for user, commands in FORBIDDEN.items():
        with redis.Redis.from_url(as_user(guarded.url, user), protocol=2) as client:
            for command in (*FOR_NOBODY, *commands):
                with pytest.raises(redis.ResponseError, match=r"(?i)permission|can't (run|access)"):
                    client.execute_command(*command)


def test_a_password_with_awkward_characters(redis_binary, tmp_path):
    with RedisServer(tmp_path, "--requirepass", "p@ss/w:rd#%") as server:
        check_whole_job(server.url.replace("//", "//:p@ss%2Fw:rd%23%25@"))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """An authority of the test's own, and one certificate from it for 127.0.0.1."""
    openssl, folder = need(shutil.which("openssl"), "openssl"), tmp_path_factory.mktemp("tls")
    request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        "-subj /CN=node -keyout node.key -out node.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        command = openssl, *request.split(), *arguments.split()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "ca.crt", folder / "node.crt", folder / "node.key"


def tls_options(certificates, port):
    ca, cert, key = certificates
    files = "--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key
    return "--tls-port", port, *files


def tls_query(certificates):
    return "ssl_ca_certs={}&ssl_certfile={}&ssl_keyfile={}".format(*certificates)


def test_tls_with_client_certificates(redis_binary, certificates, tmp_path):
    with RedisServer(tmp_path, *tls_options(certificates, port := free_port())):
        check_whole_job(f"rediss://127.0.0.1:{port}?{tls_query(certificates)}")


@pytest.mark.parametrize("flaw", ["unknown authority", "another host name"])
def test_a_certificate_that_cannot_be_trusted_is_refused(
    redis_binary, certificates, tmp_path, caplog, flaw
):
    port = free_port()
    url = {
        "unknown authority": f"rediss://127.0.0.1:{port}",
        "another host name": f"rediss://localhost:{port}?{tls_query(certificates)}",
    }[flaw]
    with RedisServer(tmp_path, *tls_options(certificates, port)) as server:
        producer = Producer("run", url=url)
        [warning] = poll(lambda: complaints(caplog))
        producer.close(0)
        assert "fails the TLS handshake" in warning and "certificate verify failed" in warning
        assert server.client.dbsize() == 0


def test_tls_and_separate_passwords_under_sentinel(redis_binary, certificates, tmp_path):
    port, sentinel_port = free_port(), free_port()
    lines = [
        f"sentinel monitor metrics 127.0.0.1 {port} 1",
        "sentinel auth-pass metrics for-data",
        "requirepass for-sentinels",
    ]
    options = *tls_options(certificates, sentinel_port), "--tls-replication", "yes"
    with (
        RedisServer(tmp_path / "a", *tls_options(certificates, port), "--requirepass", "for-data"),
        SentinelServer(tmp_path / "b", lines, *options),
    ):
        query = f"{tls_query(certificates)}&sentinel_password=for-sentinels"
        check_whole_job(f"rediss+sentinel://:for-data@127.0.0.1:{sentinel_port}/metrics?{query}")


def test_tls_on_a_cluster(redis_binary, certificates, tmp_path):
    port = free_port()
    options = "--cluster-enabled", "yes", "--cluster-port", free_port(), "--tls-cluster", "yes"
    with RedisServer(tmp_path, *tls_options(certificates, port), *options) as node:
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: node.client.set("up", 1))
        check_whole_job(f"rediss+cluster://127.0.0.1:{port}?{tls_query(certificates)}")
