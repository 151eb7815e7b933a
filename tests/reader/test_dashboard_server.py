"""The dashboard's routes, its guard and its command. Nothing here binds beyond loopback."""

import json
import logging
import math
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runfold import Producer
from runfold.cli.commands.dashboard import token_for
from runfold.cli.errors import CommandError
from runfold.config.extras import MissingExtraError
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.reader.dashboard import ListenError, serve
from runfold.reader.dashboard.access import check_access, names_loopback
from runfold.reader.dashboard.view import RunView
from support.long_history import store_results
from support.servers import poll

TOKEN = "a+token/in+base64=="
ROUTES = ["/", "/static/main.js", "/plotly.min.js", "/api/events", "/api/keys?run=run", "/metrics"]


@pytest.fixture
def start():
    """Starts a dashboard, and returns a client of it."""
    with ExitStack() as stack:

        def start(settings=None, **options):
            url = stack.enter_context(serve(settings or load_settings(), port=0, **options))
            base = url.partition("?")[0]
            client = httpx.Client(base_url=base, trust_env=False, verify=False, timeout=30)
            return stack.enter_context(client)

        yield start


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def events(response):
    return (strict(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def first_event(client, **params):
    with client.stream("GET", "/api/events", params=params) as response:
        return next(events(response))


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "127.0.0.1:8377", "[::1]:80"])
def test_loopback_names_pass(host):
    assert names_loopback(host)


@pytest.mark.parametrize(
    "host",
    [
        "",
        "example.test",
        "localhost.example.test",
        "127.0.0.1.example.test:1",
        "a@localhost",
        "::1",
    ],
)
def test_other_names_do_not(host):
    assert not names_loopback(host)


def test_no_route_answers_to_another_host_name(start):
    client = start()
    for route in ROUTES:
        assert client.get(route, headers={"Host": "example.test"}).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.test"])
def test_any_other_address_needs_a_token_and_the_command_makes_one(host):
    with pytest.raises(ValueError, match="needs a token"):
        check_access(host, None)
    check_access(host, token_for(host, None))
    assert token_for(host, None) != token_for(host, None)


def test_with_a_token_no_route_answers_without_it(start):
    client = start(token=TOKEN)
    for route in ROUTES:
        assert client.get(route).status_code == 401
    assert client.get("/", params={"token": "wröng"}).status_code == 401
    assert client.get("/", headers={"Authorization": f"Bearer {TOKEN[:-1]}"}).status_code == 401
    headers = {"Authorization": f"Bearer {TOKEN}", "Host": "example.test"}
    assert client.get("/", headers=headers).status_code == 200


def test_the_links_token_moves_into_a_cookie(start):
    client = start(token=TOKEN)
    response = client.get(f"/?run=a+b&token={TOKEN}", follow_redirects=True)
    assert response.status_code == 200 and dict(response.url.params) == {"run": "a b"}
    assert "httponly" in response.history[0].headers["set-cookie"].lower()
    assert client.get("/static/main.js").status_code == 200


def test_the_token_can_be_typed_into_the_page_that_asks_for_it(start):
    client = start(token=TOKEN)
    assert '<input id="token"' in client.get("/?run=a").text
    for body in (b"token=wrong", b"\xff", b"", b"token=" + b"x" * 10_000):
        assert client.post("/?run=a", content=body).status_code == 401
    assert client.post("/metrics", data={"token": TOKEN}).status_code == 401
    response = client.post("/?run=a", data={"token": f"{TOKEN}\n"}, follow_redirects=True)
    assert response.status_code == 200 and dict(response.url.params) == {"run": "a"}


def test_an_attempt_that_a_run_lacks_is_not_found(rig, start):
    store_results(rig.client, rig.keys, {0: {"loss": 1}})
    client = start()
    for route in ("/api/keys?run=run", "/api/charts?run=run&key=loss"):
        assert client.get(f"{route}&attempt=0").status_code == 200
        assert client.get(f"{route}&attempt=3").status_code == 404


def test_a_batch_has_each_runs_own_answer_and_one_fault_hides_no_other(rig, start):
    for run, loss in (("a", 1), ("later", 2), ("b", 3)):
        store_results(rig.client, RunKeys(rig.keys.prefix, run), {0: {"loss": loss}})
    rig.client.hset(RunKeys(rig.keys.prefix, "later").meta, "layout", 99)
    client = start()
    for route in ("keys", "charts"):
        a, later, b = client.get(f"/api/each/{route}?run=a&run=later&run=b&key=loss").json()
        assert [a, b] == [client.get(f"/api/{route}?run={run}&key=loss").json() for run in "ab"]
        assert a != b and "upgrade runfold" in later["fault"]


def test_stopping_in_the_middle_of_a_request_logs_no_error(rig, monkeypatch, caplog):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(RunView, "keys", lambda _: began.set() or may_end.wait(60))
    options = {"trust_env": False, "verify": False, "timeout": 60}
    with ThreadPoolExecutor() as pool:
        with serve(rig.settings(), port=0) as url:
            asked = pool.submit(httpx.get, f"{url}api/keys?run=run", **options)
            assert began.wait(60)
        asked.exception()  # It ends when the server gives the request up.
        may_end.set()
    poll(lambda: "runfold-dashboard" not in [each.name for each in threading.enumerate()], 60)
    assert [each for each in caplog.records if each.levelno >= logging.ERROR] == []


def test_charts_do_not_wait_for_a_runs_findings(rig, start, monkeypatch):
    store_results(rig.client, rig.keys, {0: {"loss": 1}})
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(RunView, "workers", lambda *_: has_begun.set() or may_end.wait(60))
    client = start()
    with ThreadPoolExecutor(1) as pool:
        try:
            slow = pool.submit(client.get, "/api/workers", params={"run": rig.run})
            assert has_begun.wait(30)
            charts = client.get("/api/charts", params={"run": rig.run, "key": "loss"})
            assert (charts.json()["progress"], slow.done()) == (1, False)
        finally:
            may_end.set()


def test_a_lone_script_has_one_chip_for_its_nans_without_its_made_up_name(rig, start):
    with Producer(rig.run) as producer:
        for iteration in range(20):
            producer.log_value("loss", math.nan if iteration > 5 else 1)
            producer.log_value("acc", math.nan if iteration > 12 else 1)
            producer.flush(iteration)
    rig.drain()
    assert first_event(start())["runs"][0]["findings"] == [{"kind": "nonfinite", "who": ""}]


def test_a_token_file_is_read_as_an_editor_saves_it(tmp_path):
    file = tmp_path / "token"
    file.write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    assert token_for("127.0.0.1", file) == TOKEN
    file.write_text("\n")
    with pytest.raises(CommandError, match="16 to 512"):
        token_for("127.0.0.1", file)
    with pytest.raises(CommandError, match="can't read"):
        token_for("127.0.0.1", tmp_path / "absent")


def test_the_page_runs_only_its_own_scripts_and_takes_no_writes(start):
    client = start()
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "script-src 'self';" in policy
    assert client.get("/static/..%2Fapp.py").status_code == 404
    assert {client.post(route).status_code for route in ROUTES} == {405}


def test_plotly_comes_from_the_wheel_and_only_once(start):
    client = start()
    first = client.get("/plotly.min.js")
    assert first.headers["content-type"].startswith("text/javascript")
    again = client.get("/plotly.min.js", headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304


def test_no_script_of_the_page_parses_text_as_html():
    static = files("runfold.reader.dashboard") / "static"
    scripts = [each.read_text("utf-8") for each in static.iterdir() if each.name.endswith(".js")]
    assert scripts and not re.search(
        r"innerHTML|outerHTML|AdjacentHTML|\.write\(", "".join(scripts)
    )


def test_odd_keys_and_infinite_items_arrive_as_typed_in_strict_json(rig, start):
    rig.run = "<i>a/b</i> & ?#%"
    producer = rig.producer(0, 1, config={"clip": math.inf})
    producer.log_dict({"<b>x</b>": 1, "=1+1": 2, "a&b=ü": 3})
    producer.log_value("best", math.inf, reduce="item")
    producer.log_value("note", "<script>", reduce="item")
    producer.flush(0)
    rig.drain()
    client = start()

    listing = strict(client.get("/api/keys", params={"run": rig.run}).text)
    assert dict(listing["keys"]) == {"<b>x</b>": 1, "=1+1": 2, "a&b=ü": 3, "best": "inf"}
    assert listing["items"] == [["note", "<script>"]]
    params = {"run": rig.run, "key": ["<b>x</b>", "=1+1", "a&b=ü", "best"]}
    curves = strict(client.get("/api/charts", params=params).text)["curves"]
    assert [each["y"] for each in curves] == [[1], [2], [3], []]
    assert curves[3]["nonfinite"]["iteration"] == [0]
    (summary,) = first_event(client, run=rig.run)["runs"]
    assert (summary["run"], summary["settings"]) == (rig.run, [["clip", "inf"]])
    assert (summary["iteration"], summary["workers"]) == (0, {"live": 1})


def test_a_bad_request_is_told_what_is_wrong(rig, start):
    client = start()
    for query, cause in [
        ("charts?key=a", "run: "),
        ("charts?run={a}&key=a", "brace"),
        ("charts?run=a&key=a&points=1", "points: "),
        ("charts?run=a" + "&key=a" * 65, "at most 64"),
        ("workers?run=a&until=x", "until: "),
    ]:
        response = client.get(f"/api/{query}")
        assert response.status_code == 400 and cause in response.text


def test_a_run_in_a_later_layout_does_not_hide_the_others(rig, start):
    store_results(rig.client, rig.keys, {0: {"a": 1}})
    rig.client.hset(rig.keys.meta, "layout", 99)
    assert "upgrade runfold" in first_event(start())["runs"][0]["error"]


def test_it_outlasts_an_outage_hides_the_password_and_needs_no_right_to_write(
    own_server, own_rig, start
):
    url = own_rig.url.replace("//", "//viewer:secret@")
    client = start(load_settings(url=url))
    response = client.get("/api/keys?run=run")
    assert response.status_code == 503 and "can't be reached" in response.text
    fault = first_event(client)["fault"]
    assert "can't be reached" in fault and "secret" not in fault + response.text

    own_server.start()
    rights = ["on", ">secret", "%R~*", "+@read", "-@keyspace", "-@dangerous", "+time"]
    own_server.client.execute_command("ACL", "SETUSER", "viewer", *rights)
    store_results(own_rig.client, own_rig.keys, {0: {"a": 1}})
    assert first_event(client)["names"] == ["run"]
    for route in ["api/keys", "api/charts", "api/workers", "api/system", "metrics"]:
        assert client.get(f"/{route}?run=run&key=a").status_code == 200


def test_prometheus_reads_the_latest_results(rig, start):
    producer = rig.producer(0, 1)
    for iteration in range(2):
        producer.log_values('a "b"\\c', [iteration, 10], percentiles=[90])
        producer.log_value("loss", math.nan)
        producer.log_value("note", "text", reduce="item")
        producer.flush(iteration)
    rig.drain()
    client = start(token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"

    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {each.name: each.samples for each in families}
    values = {(s.labels["key"], s.labels["field"]): s.value for s in samples["runfold_latest"]}
    assert values['a "b"\\c', ""] == 5.5 and values['a "b"\\c', "p90"] == pytest.approx(9.1)
    assert math.isnan(values["loss", ""]) and values["loss", "nan"] == 1
    assert ("note", "") not in values
    assert [s[1:3] for s in samples["runfold_latest_iteration"]] == [({"run": "run"}, 1)]
    assert first_event(client)["runs"][0]["nonfinite"] == ["loss"]
    assert 'run="run"' not in client.get("/metrics?run=other").text


def test_a_missing_extra_says_what_to_install(rig, start, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    response = start().get("/metrics")
    assert response.status_code == 501 and "runfold[prometheus]" in response.text
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(MissingExtraError, match=r"runfold\[dashboard\]"):
        start()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ListenError, match=f"port {port}: Address already in use$"):
            serve(load_settings(), port=port).__enter__()


def test_events_tell_of_new_results_and_end_when_the_server_stops(rig):
    store_results(rig.client, rig.keys, {0: {"a": 1}})
    with ExitStack() as outer:
        with serve(rig.settings(), port=0) as url:
            options = {"trust_env": False, "verify": False, "timeout": 30}
            response = httpx.stream("GET", f"{url}api/events?run=run", **options)
            stream = events(outer.enter_context(response))
            before = next(stream)["runs"][0]["version"]
            store_results(rig.client, rig.keys, {1: {"a": 2}})
            poll(lambda: next(stream)["runs"][0]["version"] != before)
        list(stream)  # A stream that was cut, not ended, would raise.
    poll(lambda: "runfold-dashboard" not in [each.name for each in threading.enumerate()])


def test_the_command_serves_until_it_is_stopped(rig):
    main = "from runfold.cli.main import main; main()"
    command = [sys.executable, "-c", main, "dashboard", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            assert "runfold" in httpx.get(url, trust_env=False, verify=False, timeout=30).text
            process.send_signal(signal.SIGTERM)
            assert (process.wait(30), process.stderr.read()) == (0, b"")
        finally:
            process.kill()


def test_a_runs_summary_follows_its_latest_result(rig, start):
    def summary():
        rig.drain()
        [run] = first_event(client)["runs"]
        return run["partial"], run["nonfinite"]

    client, (a, b) = start(), rig.ranks(2)
    a.flush(0)
    assert summary() == (True, [])
    b.log_value("loss", math.nan)
    b.flush(0)
    assert summary() == (False, ["loss"])


def test_runs_that_are_read_in_a_batch_have_the_summaries_that_they_have_alone(rig, start):
    names = [f"run{n}" for n in range(5)]
    for n, rig.run in enumerate(names):
        with rig.producer(0, 1, config={"seed": 2**63 + n}, tags=["a"]) as producer:
            producer.log_value("loss", n or math.nan)
            producer.flush(n)
    rig.drain()
    client = start()
    together = first_event(client, run=names)["runs"]
    alone = [first_event(client, run=name)["runs"][0] for name in names[:2]]
    assert [each | {"idle_s": 0} for each in together[:2]] == [e | {"idle_s": 0} for e in alone]
    assert (alone[0]["nonfinite"], alone[1]["settings"]) == (["loss"], [["seed", f"{2**63 + 1}"]])
