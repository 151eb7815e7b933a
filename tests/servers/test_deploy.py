"""docker-compose.yml and deploy/, as far as they can be run with no container engine or cluster.

Their commands are run as they stand, but for the addresses: free ports on loopback.
"""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

from runfold import Producer, Reader
from runfold.config.redis.address import Address
from support.examples import ROOT, started
from support.needs import need
from support.ports import free_port
from support.servers import RedisServer, poll

DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "runfold-aggregator.service"
BIN = Path(sys.executable).parent
PASSWORD = "5f0c2e7d9b"


def program(folder, name):
    return need(shutil.which(name, path=ROOT / ".servers" / folder / "bin"), f".servers/{folder}")


@pytest.fixture
def compose():
    command = [program("compose", "docker-compose"), "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, env={}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.fixture
def image():
    """The instructions of the Dockerfile's last stage."""
    stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    return dict(re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE))


@pytest.fixture
def manifests():
    folder = DEPLOY / "kubernetes"
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    texts = [(folder / name).read_text() for name in names]
    return {each["kind"]: each for text in texts for each in yaml.safe_load_all(text)}


def container_of(workload):
    """Its one container and that one's variables, with $(NAME) expanded as Kubernetes does."""
    [container] = workload["spec"]["template"]["spec"]["containers"]
    variables = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)

    for each in container["env"]:
        if "valueFrom" in each:
            assert each["valueFrom"] == {"secretKeyRef": {"name": "redis", "key": "password"}}
        variables[each["name"]] = expand(each.get("value", PASSWORD))
    command = [expand(word) for word in container.get("command", ())]
    return {**container, "command": command}, variables


def redis_from(command, folder):
    return RedisServer(folder, *command[1:], binary=program("redis8", command[0]))


def redis_is_healthy(check, server, **variables):
    command = [program("redis8", check[0]), "-p", str(server.port), *check[1:]]
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


def on_loopback(command, port):
    name, *words = command
    words = [word.replace("0.0.0.0", "127.0.0.1").replace("9464", str(port)) for word in words]
    return [BIN / Path(name).name, *words]


@contextmanager
def aggregator(command, url, port):
    """It must stop cleanly on SIGTERM, having written nothing but its history."""
    home, history = Path(f"home-{port}").absolute(), Path("history").absolute()
    home.mkdir()
    variables = {"RUNFOLD_URL": url, "RUNFOLD_PREFIX": os.environ["RUNFOLD_PREFIX"], "HOME": home}
    variables["RUNFOLD_HISTORY"] = history
    with started(on_loopback(command, port), env=variables, cwd=home) as process:
        yield
    assert process.returncode == 0
    assert list(home.iterdir()) == []


def status_of(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        try:
            connection.request("GET", path)
        except ConnectionRefusedError:
            return None
        return connection.getresponse().status


def assert_merges(url):
    for rank in (0, 1):
        with Producer("run", url=url, worker=rank, world_size=2) as producer:
            producer.log_value("x", rank + 1, reduce="sum")
            producer.flush(0)
    for place in (url, Path("history").absolute().as_uri()):
        with Reader("run", url=place) as reader:
            assert reader.wait(0, timeout=60, complete=True) == {"x": 3}


def test_compose_publishes_only_redis_on_loopback_and_keeps_its_data(compose):
    redis, served = compose["redis"], compose["aggregator"]
    assert [(p["host_ip"], p["target"]) for p in redis["ports"]] == [("127.0.0.1", 6379)]
    assert [(v["type"], v["target"]) for v in redis["volumes"]] == [("volume", "/data")]
    assert "ports" not in served
    assert Address.parse(served["environment"]["RUNFOLD_URL"]).hosts == (("redis", 6379),)
    assert Path(served["build"]["context"], served["build"]["dockerfile"]).is_file()


def test_the_compose_services_merge_a_run_and_their_checks_follow_redis(compose, image, tmp_path):
    port, server = free_port(), redis_from(compose["redis"]["command"], tmp_path / "data")
    _, *redis_check = compose["redis"]["healthcheck"]["test"]
    check = on_loopback(json.loads(image["HEALTHCHECK"].partition(" CMD ")[2]), port)
    with aggregator(json.loads(image["ENTRYPOINT"]) + json.loads(image["CMD"]), server.url, port):
        poll(lambda: status_of(port, "/healthz") == 200, 60)
        assert not redis_is_healthy(redis_check, server)
        assert subprocess.run(check).returncode == 1
        with server:
            assert redis_is_healthy(redis_check, server)
            poll(lambda: subprocess.run(check).returncode == 0)
            assert_merges(server.url)
            info = server.client.info()
            assert (info["aof_enabled"], info["maxmemory_policy"]) == (1, "noeviction")


def test_each_deployment_has_a_lasting_folder_for_history_that_its_user_may_write(
    compose, image, manifests
):
    served, folder = compose["aggregator"], compose["aggregator"]["environment"]["RUNFOLD_HISTORY"]
    assert [(v["type"], v["target"]) for v in served["volumes"]] == [("volume", folder)]
    assert image["RUN"] == f"install --directory --owner runfold {folder}"

    container, variables = container_of(manifests["Deployment"])
    pod, claim = (
        manifests["Deployment"]["spec"]["template"]["spec"],
        manifests["PersistentVolumeClaim"],
    )
    [mount], [volume] = container["volumeMounts"], pod["volumes"]
    assert (mount["mountPath"], mount["name"]) == (variables["RUNFOLD_HISTORY"], volume["name"])
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]

    unit = configparser.ConfigParser()
    unit.read(UNIT)
    folder = f"/var/lib/{unit['Service']['StateDirectory']}"
    assert f"RUNFOLD_HISTORY={folder}" in unit["Service"]["Environment"].split()


def test_the_build_context_holds_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {name.split(".")[1] for name in project["tool"]["setuptools"]["packages"][1:]}
    needed |= {"__init__.py", "py.typed", "pyproject.toml", project["project"]["readme"]}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == needed


def test_the_kubernetes_workloads_merge_a_run_and_pass_their_probes(manifests, image, tmp_path):
    redis, redis_variables = container_of(manifests["StatefulSet"])
    served, variables = container_of(manifests["Deployment"])
    service = manifests["Service"]
    address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert f"@{address}/" in variables["RUNFOLD_URL"]
    command = json.loads(image["ENTRYPOINT"]) + served["args"]
    port = free_port()
    with redis_from(redis["command"], tmp_path / "data") as server:
        check = redis["readinessProbe"]["exec"]["command"]
        assert redis_is_healthy(check, server, **redis_variables)
        assert not redis_is_healthy(check, server)
        url = variables["RUNFOLD_URL"].replace(address, f"127.0.0.1:{server.port}")
        with aggregator(command, url, port):
            poll(lambda: status_of(port, served["readinessProbe"]["httpGet"]["path"]) == 200, 60)
            assert_merges(url)
            server.kill()
            poll(lambda: status_of(port, served["readinessProbe"]["httpGet"]["path"]) == 503)
            assert status_of(port, served["livenessProbe"]["httpGet"]["path"]) == 200


def test_the_manifests_agree_with_each_other_and_with_the_image(manifests, image):
    deployment, redis = manifests["Deployment"]["spec"], manifests["StatefulSet"]["spec"]
    for workload in (deployment, redis):
        assert workload["selector"]["matchLabels"] == workload["template"]["metadata"]["labels"]
        assert workload["template"]["spec"]["securityContext"]["runAsNonRoot"]
    assert manifests["Service"]["spec"]["selector"] == redis["selector"]["matchLabels"]
    assert manifests["PodDisruptionBudget"]["spec"]["selector"] == deployment["selector"]
    pod = deployment["template"]
    [container] = pod["spec"]["containers"]
    assert container["args"] == json.loads(image["CMD"])
    assert pod["spec"]["securityContext"]["runAsUser"] == int(image["USER"]) != 0
    port = container["args"][container["args"].index("--metrics-port") + 1]
    assert port == image["EXPOSE"] == pod["metadata"]["annotations"]["prometheus.io/port"]
    ports = {each["name"]: str(each["containerPort"]) for each in container["ports"]}
    for probe in ("readinessProbe", "livenessProbe"):
        assert ports[container[probe]["httpGet"]["port"]] == port


def test_the_systemd_units_command_merges_a_run(shared_server):
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    with aggregator(shlex.split(unit["Service"]["ExecStart"]), shared_server.url, free_port()):
        assert_merges(shared_server.url)


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    analyze = need(shutil.which("systemd-analyze"), "systemd")
    copy = tmp_path / UNIT.name
    copy.write_text(UNIT.read_text().replace("=/opt/runfold/bin/", f"={BIN}/"))
    done = subprocess.run([analyze, "verify", copy], capture_output=True, text=True)
    # An unknown option is only a warning.
    assert (done.returncode, UNIT.name in done.stderr) == (0, False), done.stderr
