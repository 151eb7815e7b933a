"""`runfold alert`, against a real Redis and a webhook server of the test's own."""

import json
import math
import signal
from pathlib import Path

import pytest

from runfold.cli.main import execute
from runfold.config.secret import Secret
from runfold.reader.alerts.monitor import Monitor
from runfold.reader.alerts.webhook import Webhook, post
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from support.ports import free_port
from support.servers import poll
from support.watchers import SECRET, Running, WebhookServer


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


class Watching:
    """A monitor whose clock the test sets."""

    def __init__(self, rig, *rules, runs=()):
        self.now = 0.0
        settings = rig.settings(alerts=[{"clear_after_s": 0, **rule} for rule in rules])
        self._monitor = Monitor(
            open_source(settings), settings.alerts, Patterns(runs), lambda: self.now
        )

    def check(self, after_s=0.0):
        self.now += after_s
        self.alerts = self._monitor.check()
        return [f"{each.state} {each.rule}" for each in self.alerts]


def log_losses(rig, producer, losses):
    for iteration, loss in losses.items():
        producer.log_value("loss", loss)
        producer.flush(iteration)
    rig.drain()


def test_a_nan_in_one_iteration_between_two_checks_fires_and_clears(rig):
    watching = Watching(rig, {"when": "nonfinite"})
    assert watching.check() == []
    log_losses(rig, rig.producer(0, 1), {i: math.nan if i == 20 else 1 for i in range(50)})
    assert watching.check() == ["firing nonfinite"]
    assert watching.alerts[0].detail == "loss has 1 NaN from worker 0 at iteration 20"
    assert [watching.check(), watching.check()] == [["cleared nonfinite"], []]


def test_old_trouble_is_not_news_but_trouble_that_lasts_is(rig):
    log_losses(rig, rig.producer(0, 1), {0: math.nan, 1: 1, 2: 9, 3: 9})
    threshold = {"when": "threshold", "field": "loss", "above": 5, "for_iterations": 2}
    assert Watching(rig, {"when": "nonfinite"}, threshold).check() == ["firing threshold on loss"]


def test_a_finished_run_raises_nothing_until_a_late_guest_sends_a_nan(rig):
    producer = rig.producer(0, 1)
    log_losses(rig, producer, {0: 1, 1: math.nan})
    producer.close()
    rig.drain()
    watching = Watching(rig)
    assert [watching.check(), watching.check(), watching.check(after_s=1e6)] == [[], [], []]
    guest = rig.producer(guest=True)
    guest.log_value("eval", math.inf)
    guest.flush(0)
    rig.drain()
    assert watching.check() == ["firing nonfinite"]


def test_a_nan_in_an_iteration_that_a_resume_repeats_is_seen(rig):
    log_losses(rig, rig.producer(0, 1), dict.fromkeys(range(5), 1))
    watching = Watching(rig, {"when": "nonfinite"})
    assert watching.check() == []
    log_losses(rig, rig.producer(0, 1, resume_from=0), {1: math.nan, 2: 1})
    assert watching.check() == ["firing nonfinite"]


def test_a_stall_clears_when_the_run_finishes(rig):
    producer = rig.producer(0, 1)
    log_losses(rig, producer, {0: 1})
    watching = Watching(rig, {"when": "stalled", "for_s": 60})
    assert [watching.check(), watching.check(after_s=60)] == [[], ["firing stalled"]]
    producer.close()
    rig.drain()
    assert watching.check() == ["cleared stalled"]


def test_a_worker_without_heartbeats_is_named(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "1000")
    producer = rig.producer("gpu-7", 1)
    log_losses(rig, producer, {0: 1})
    watching = Watching(rig, {"when": "silent", "for_s": 0.05})
    assert poll(watching.check) == ["firing silent"]
    assert "worker gpu-7" in watching.alerts[0].detail
    producer.close()
    rig.drain()
    assert watching.check() == ["cleared silent"]


def test_rules_and_the_command_can_be_limited_to_some_runs(rig):
    rules = [{"when": "nonfinite", "name": runs, "runs": runs} for runs in ("r*", "ppo-*")]
    log_losses(rig, rig.producer(0, 1), {0: math.nan})
    assert Watching(rig, *rules).check() == ["firing r*"]
    assert Watching(rig, *rules, runs=["other"]).check() == []


def test_removing_a_run_clears_its_alerts(rig):
    producer = rig.producer(0, 1)
    log_losses(rig, producer, {0: math.nan})
    watching = Watching(rig, {"when": "nonfinite"})
    assert watching.check() == ["firing nonfinite"]
    producer.close()
    rig.client.delete(*rig.client.keys(f"{rig.keys.prefix}:*"))
    assert watching.check() == ["cleared nonfinite"]


def test_an_outage_is_one_alert_of_its_own_and_is_not_blamed_on_the_run(own_server, own_rig):
    own_server.options += ["--appendonly", "yes", "--appendfsync", "always"]
    own_server.start()
    producer = own_rig.producer(0, 1)
    log_losses(own_rig, producer, {0: 1})
    watching = Watching(own_rig, {"when": "nonfinite"}, {"when": "stalled", "for_s": 100})
    assert watching.check() == []
    own_server.kill()
    assert [watching.check(s) for s in (1, 60, 600)] == [[], ["firing outage"], []]
    own_server.start()
    assert watching.check(after_s=1) == ["cleared outage"]
    log_losses(own_rig, producer, {1: math.nan, 2: 1})
    assert poll(watching.check) == ["firing nonfinite"]


def deliver(server, *texts):
    webhook = Webhook(Secret(server.url))
    for text in texts:
        webhook.send(text)
    return webhook.close(timeout_s=60)


def test_messages_are_retried_and_arrive_once_and_in_order(caplog):
    with WebhookServer(500, 503, 200, 502) as server:
        assert deliver(server, "one", "two") == 0
    assert server.texts == ["one", "two"] and len(server.requests) == 5
    assert server.requests[0][:2] == (f"/{SECRET}", "application/json")
    assert "status 503" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("status", [404, 302])
def test_a_message_that_is_refused_or_redirected_is_logged_and_the_next_goes_on(caplog, status):
    with WebhookServer(status) as server:
        deliver(server, "one", "two")
    assert server.texts == ["two"]
    assert f"status {status}; dropped 'one'" in caplog.text


def test_a_rate_limit_says_how_long_to_wait():
    with WebhookServer(429) as server:
        assert post(Secret(server.url), "x") == ("answers with status 429", True, 7)


def test_a_webhook_that_hangs_holds_up_no_caller():
    with WebhookServer() as server:
        server.answering.clear()
        webhook = Webhook(Secret(server.url))
        webhook.send("one")
        poll(lambda: server.requests)
        webhook.send("two")
        assert webhook.close(timeout_s=0) == 2


def test_users_text_is_neither_markup_nor_a_mention():
    with WebhookServer() as server:
        deliver(server, "<!channel> <https://x|y> @everyone *a* &amp;", "x" * 50_000)
    assert server.texts[0] == ("&lt;!channel&gt; &lt;https://x|y&gt; @\u200beveryone *a* &amp;amp;")
    assert server.requests[0][2]["mrkdwn"] is False
    assert len(server.texts[1]) < 2_000


def test_the_test_message_reports_either_outcome_without_the_url(monkeypatch, capsys):
    with WebhookServer() as server:
        monkeypatch.setenv("RUNFOLD_ALERT_WEBHOOK", server.url)
        assert execute(["alert", "--test"]) == 0 and len(server.texts) == 1
    monkeypatch.setenv("RUNFOLD_ALERT_WEBHOOK", f"http://127.0.0.1:{free_port()}/{SECRET}")
    assert execute(["alert", "--test"]) == 1
    errors = capsys.readouterr().err
    assert "can't be reached (ConnectionRefusedError)" in errors and "hunter2" not in errors


def test_the_command_says_when_a_name_matches_no_run(rig, tmp_path):
    log_losses(rig, rig.producer(0, 1), {0: 1})
    with Running(tmp_path, "alert", "r*", "rnu") as command:
        command.until(lambda: "no run matches 'rnu' yet; did you mean 'run'?" in command.err)
        assert command.stop() == 0
    assert command.err.count("no run matches") == 1


def test_the_command_logs_and_posts_the_rules_of_runfold_toml(rig, tmp_path):
    with WebhookServer(500) as server:
        Path("runfold.toml").write_text(
            f'alert_webhook = "{server.url}"\n[[alerts]]\nname = "<b>x</b>"\nwhen = "threshold"\n'
            'field = "loss"\nabove = 5\nclear_after_s = 0\n'
        )
        with Running(tmp_path, "alert", "--json") as command:
            command.until(lambda: "watching all runs" in command.err)
            log_losses(rig, rig.producer(0, 1), {0: 1, 1: 9, 2: 8, 3: 1})
            command.until(lambda: len(server.texts) == 2)
            assert command.stop(signal.SIGINT) == 0
    detail = "loss is 9, above 5, at iteration 1"
    assert server.texts == [
        f"runfold: FIRING &lt;b&gt;x&lt;/b&gt; in run run: {detail}",
        f"runfold: CLEARED &lt;b&gt;x&lt;/b&gt; in run run: it is over (was: {detail})",
    ]
    logged = [json.loads(line) for line in command.out.splitlines()]
    assert [(each["state"], each["rule"]) for each in logged] == [
        ("firing", "<b>x</b>"),
        ("cleared", "<b>x</b>"),
    ]
    assert "hunter2" not in command.out + command.err
