"""The page while its server, its proxy or Redis is away, and the page that asks for the token."""

import signal

from playwright.sync_api import expect

from runfold.config.settings import load_settings
from runfold.reader.dashboard import serve
from support.accessibility import violations
from support.browser import drawn, opening, query_of, until, visiting
from support.commands import Command
from support.long_history import store_results
from support.nginx import nginx
from support.ports import free_port

TOKEN = "a+token/in+base64=="


def test_behind_a_proxy_the_page_takes_a_token_and_outlasts_restarts(browser, rig, tmp_path):
    store_results(rig.client, rig.keys, {0: {"loss": 3}})
    port = free_port()

    def enter(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    with nginx(tmp_path, port) as url, opening(browser, url, outages=True) as visit:
        with serve(rig.settings(), port=port, token=TOKEN):
            page = visit(run="run", log=1)
            enter("not the token")
            expect(page.get_by_role("alert")).to_have_text("That is not the token.")
            assert violations(page) == []
            enter(f" {TOKEN} ")
            until(lambda: page.wait_for_selector(".area") and drawn(page, "loss") == {0: 3})
            assert query_of(page) == {"run": "run", "log": "1"}
        expect(page.locator("#fault")).to_contain_text("A proxy gives 502")
        expect(page.locator("#connection")).to_have_text("Offline")
        store_results(rig.client, rig.keys, {1: {"loss": 2}})
        with serve(rig.settings(), port=port, token=TOKEN):
            until(lambda: drawn(page, "loss") == {0: 3, 1: 2})
            expect(page.locator("#connection")).to_have_text("Live")
        with serve(rig.settings(), port=port, token=TOKEN[::-1]):
            page.get_by_role("link", name="Enter it").click()
            enter(TOKEN[::-1])
            expect(page.locator("#connection")).to_have_text("Live")
            page.goto("about:blank")
    assert "token" not in (tmp_path / "access.log").read_text()


def test_the_command_starts_without_redis_and_the_page_is_live_only_while_both_answer(
    browser, own_server, own_rig
):
    def is_offline(words):
        expect(page.locator("#fault")).to_contain_text(words)
        expect(page.locator("#connection")).to_have_text("Offline")
        expect(page.locator("#run-header")).not_to_contain_text("Running")

    port = free_port()
    with Command("dashboard", "--port", port) as command:
        assert "going on, and trying again" in command.wait_for("Ctrl-C stops it")
        url = f"http://127.0.0.1:{port}/"
        with opening(browser, url, outages=True) as visit:
            page = visit(run="run")
            is_offline(str(own_server.port))
            own_server.start()
            own_rig.serve()
            producer = own_rig.producer(0, 1)
            producer.log_value("loss", 1)
            producer.flush(0)
            until(lambda: drawn(page, "loss"))
            expect(page.locator("#run-header")).to_contain_text("Running")
            expect(page.locator("#connection")).to_have_text("Live")

            for process, words in (
                (command.process, "does not answer"),
                (own_server.process, "Trying again"),
            ):
                process.send_signal(signal.SIGSTOP)  # Its connections stay open.
                try:
                    is_offline(words)
                    expect(page.locator("#run-header")).to_contain_text(" ago")
                finally:
                    process.send_signal(signal.SIGCONT)
                expect(page.locator("#connection")).to_have_text("Live")


def test_a_page_of_files_is_not_called_live(browser, rig, tmp_path):
    with rig.producer(0, 1) as producer:
        producer.flush(0)
    rig.drain(history=tmp_path / "history")
    with visiting(browser, load_settings(url=(tmp_path / "history").as_uri())) as visit:
        expect(visit(run="run").locator("#connection")).to_have_text("History")
