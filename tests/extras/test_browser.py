"""The dashboard in Chromium, against a live run. Any error in the console fails a test."""

import math
import re
import subprocess

import pytest
from playwright.sync_api import expect

from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from support.browser import card, drawn, point_at, query_of, until, visiting
from support.commands import RUNFOLD
from support.long_history import store_results
from support.mishaps import HOSTILE, fail, post_readings


def test_a_run_appears_on_an_empty_server_and_its_chart_gains_points(rig, visit):
    rig.serve()
    page = visit()
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()

    producer = rig.producer(0, 1, config={"optimizer": {"lr": 0.25}})
    row = page.get_by_role("row").filter(has_text="Running")
    expect(row).to_contain_text("0.25")
    expect(page.get_by_role("columnheader", name="optimizer/lr")).to_be_visible()
    row.get_by_role("link", name="run").click()
    expect(page.get_by_text("No results yet.")).to_be_visible()
    for iteration in range(3):
        producer.log_value("loss", 10 - iteration)
        producer.flush(iteration)
        expected = {n: 10 - n for n in range(iteration + 1)}
        until(lambda expected=expected: drawn(page, "loss") == expected)
    expect(card(page, "loss").locator(".scatterlayer .js-line")).to_be_attached()
    expect(card(page, "loss").locator(".value")).to_have_text("8")


def test_the_slow_the_absent_and_the_nan_rank_are_named(rig, visit):
    rig.serve(deadline_s=0.2)
    ranks = [rig.producer(rank, 6) for rank in range(5)]
    for iteration in range(30):
        for rank, producer in enumerate(ranks):
            with producer.log_time("time/step"):
                pass
            producer.log_value("time/step", 10 if rank == 2 else 2)  # Far above the real block.
            producer.log_value("loss", math.nan if (rank, iteration) == (4, 1) else 1)
            producer.flush(iteration)

    page = visit(run="run")
    expect(card(page, "loss")).to_contain_text("30 partial")
    expect(card(page, "loss")).to_contain_text("1 with NaN or inf")
    page.get_by_role("link", name="Slow: rank 2").click()
    expect(page.locator("[data-kind=slow]")).to_contain_text(re.compile(r"^Slowrank 2.*time/step"))
    expect(page.locator("[data-worker='5']")).to_contain_text("absent")
    expect(page.locator("[data-kind=nonfinite]")).to_contain_text(
        re.compile("rank 4.*iteration 1 ")
    )
    expect(page.locator("#worker-plot .js-line").first).to_be_attached()


def test_a_view_of_some_iterations_has_the_findings_of_that_time(rig, visit):
    with rig.producer(0, 1) as producer:
        for iteration in range(60):
            producer.log_value("loss", math.nan if iteration >= 30 else 1)
            producer.flush(iteration)
    rig.drain()
    page = visit(run="run", tab="workers", **{"from": 0, "to": 10.4})
    expect(page.locator("#verdicts")).to_have_text("Nothing is found wrong in iterations 0 to 10")
    page.get_by_role("button", name="Back to latest").click()
    expect(page.locator("[data-kind=nonfinite]")).to_contain_text("since iteration 30")


def test_a_dead_job_shows_its_failure_stack_and_hosts_as_text_from_files(
    browser, rig, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: HOSTILE)
        fail(rig, ValueError(HOSTILE))
    post_readings(rig, HOSTILE, throttled=["heat"])
    post_readings(rig, "node7")
    rig.drain(history=tmp_path / "history")
    files = load_settings(url=(tmp_path / "history").as_uri())
    with visiting(browser, files) as visit:
        page = visit()
        expect(page.locator("#overview .status")).to_have_text("Failed")
        page.get_by_role("link", name="Failed: rank 0").click()
        failure = page.locator("#workers-tab > :first-child > :first-child")
        expect(failure).to_contain_text("ValueError: [red]<img src=x>")
        expect(failure.locator("[data-role=culprit] li").first).to_contain_text("mishaps.py")

        page.get_by_role("link", name="System").click()
        rows = page.locator("#hosts .table").first.locator("tbody tr")
        expect(rows.first).to_contain_text(re.compile(r"<img src=x>.*throttled \(heat\)"))
        expect(page.locator("[data-measure=CPU] .js-line")).to_have_count(2)
        cpu = page.locator("[data-measure=CPU] .plot")
        assert cpu.evaluate("(plot) => plot.data[0].y") == [40, 41, 42]
        assert page.locator("main img").count() == 0
        page.get_by_label("Find a host").fill("NODE")
        expect(rows).to_have_count(1)
        expect(page.locator("#host-count")).to_have_text("1 of 2 hosts")


def test_markup_shows_as_typed_everywhere(rig, visit):
    key, markup = "<b>x</b>", '<img src="x"> %{y} &amp; $a$'
    rig.run = f"<i>run</i> {markup}".replace("{y}", "y")
    rig.serve()
    producer = rig.producer("<u>w</u>", 1, config={"<s>name</s>": markup})
    for iteration in range(3):
        producer.log_dict({key: iteration, "=1+1": 1, "__proto__": 1})
        producer.log_value("note", markup, reduce="item")
        producer.log_value("best", math.inf, reduce="item")
        producer.flush(iteration)
    store_results(rig.client, RunKeys(rig.keys.prefix, "other"), {0: {key: 5}})

    def shows(selector, text):
        expect(page.locator(selector)).to_contain_text(text)
        assert page.locator("main :is(i, u, s, img), #tooltip :is(i, img), h3 b").count() == 0

    page = visit(run=[rig.run, "other"], x=key)
    expect(page.locator("#groups .card")).to_have_count(4)
    for each in ("=1+1", "__proto__", key):
        card(page, each).scroll_into_view_if_needed()  # Only charts on screen are drawn.
        expect(card(page, each).locator(".axis")).to_have_text(key)
    until(lambda: len(drawn(page, key)) == 3)
    expect(card(page, "best").locator(".value")).to_have_text("inf")
    page.mouse.move(*point_at(page, key, 0.3))
    shows("#tooltip", rig.run)
    shows("#items", markup)
    shows("#run-header", rig.run)
    shows("#run-list", rig.run)
    page.get_by_role("link", name="Workers").click()
    shows("#worker-tiles", "<u>w</u>")
    page.get_by_role("link", name="Config").click()
    shows("#config-tab", f"<s>name</s> (differs){markup}")
    page.get_by_role("link", name="runfold").click()
    shows("#overview", rig.run)


def test_the_view_is_in_the_url(rig, visit):
    for run, scale in (("run", 1), ("other", 2)):
        results = {n: {"a/loss": scale * (n + 1), "steps": 10 * n} for n in range(50)}
        store_results(rig.client, RunKeys(rig.keys.prefix, run), results)
    page = visit(run="run")
    expect(page.locator("#groups h2")).to_have_text(["General1", "a1"])
    page.get_by_title("Overlay other").click()
    page.get_by_label("Filter keys").fill("LOSS$")
    page.get_by_label("x-axis").select_option("steps")
    page.get_by_label("Log scale").check()
    page.locator("#smooth").fill("0.5")
    page.get_by_role("button", name="Dark").click()

    page.reload()
    until(lambda: drawn(page, "a/loss", place=1).get(49) == 100)
    expect(page.locator("#groups .card h3")).to_have_text(["a/loss"])
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    plot = card(page, "a/loss").locator(".plot")
    assert plot.evaluate("(plot) => plot.layout.yaxis.type") == "log"
    smooth = plot.evaluate("(plot) => plot.data[1]")
    assert smooth["x"][:2] == [0, 10] and smooth["y"][:2] == pytest.approx([1, 5 / 3])


@pytest.mark.parametrize("x", [":iteration", ":time"])
def test_a_long_run_becomes_exact_and_zooming_brings_back_every_point(rig, visit, x):
    results = {n: {"loss": 500 if n == 1_501 else 1} for n in range(3_000)}
    store_results(rig.client, rig.keys, results)
    page = visit(run="run", x=x)
    until(lambda: drawn(page, "loss").get(1_501) == 500)
    expect(page.locator("#progress")).to_be_hidden()
    assert len(drawn(page, "loss")) <= 600

    start, end = point_at(page, "loss", 0.45), point_at(page, "loss", 0.55)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
    zoomed = until(lambda: (line := drawn(page, "loss")) and min(line) > 1_000 and line)
    assert list(zoomed) == list(range(min(zoomed), max(zoomed) + 1)) and zoomed[1_501] == 500
    page.get_by_role("button", name="Reset zoom").click()
    until(lambda: 0 in drawn(page, "loss"))


def test_a_resume_is_marked_and_a_click_on_a_nan_names_its_rank(rig, visit):
    def train(ranks, iterations):
        for iteration in iterations:
            for rank, producer in enumerate(ranks):
                producer.log_value("loss", math.nan if (rank, iteration) == (1, 20) else 1 + rank)
                producer.flush(iteration)
        rig.drain()

    train(rig.ranks(2), range(60))
    page = visit(run="run")
    until(lambda: len(drawn(page, "loss")) == 60)
    train(rig.ranks(2, resume_from=39), [40])
    until(lambda: len(drawn(page, "loss")) == 41)
    expect(card(page, "loss")).to_contain_text("resumed from 39")
    expect(card(page, "loss").locator(".shapelayer path")).to_have_count(1)

    page.mouse.move(*point_at(page, "loss", 0.5))
    expect(page.locator("#tooltip")).to_contain_text("iteration 20: NaN or inf")
    page.mouse.click(*point_at(page, "loss", 0.5))
    expect(page.locator("[data-kind=nonfinite]")).to_contain_text(re.compile("rank 1.* 20: .*loss"))
    assert query_of(page) == {"run": "run", "tab": "workers", "key": "loss", "until": "20"}
    page.go_back()
    expect(card(page, "loss").first).to_be_visible()


def test_a_loss_that_stays_nan_keeps_a_readable_axis(rig, visit):
    store_results(rig.client, rig.keys, {n: {"loss": 1 if n < 3 else math.nan} for n in range(200)})
    page = visit(run="run")
    expect(card(page, "loss")).to_contain_text("197 with NaN or inf")
    assert 2 <= card(page, "loss").locator(".xtick").count() <= 8


def test_a_log_scale_empties_no_chart_and_hides_no_mark(rig, visit):
    mixed = [-1, math.nan, 2, 4]
    results = {n: {"reward": -1 - n, "mixed": value} for n, value in enumerate(mixed)}
    store_results(rig.client, rig.keys, results)
    page = visit(run="run", log=1)
    expect(card(page, "reward")).to_contain_text("linear: no value is above 0")
    assert drawn(page, "reward") == {0: -1, 1: -2, 2: -3, 3: -4}
    expect(card(page, "mixed")).to_contain_text("values ≤ 0 are hidden")
    assert drawn(page, "mixed") == {0: None, 2: 2, 3: 4}
    assert card(page, "mixed").locator(".plot").evaluate("(plot) => plot.data.at(-1).y") == [2]


def test_a_removed_run_leaves_nothing_on_the_page(rig, visit):
    store_results(rig.client, RunKeys(rig.keys.prefix, "other"), {0: {"kept": 5}})
    with rig.producer(0, 1) as producer:
        producer.log_value("loss", math.nan)
        producer.flush(0)
    rig.drain()
    page = visit(run=["run", "other"])
    expect(page.locator("#findings")).to_have_text("NaN or inf: rank 0 of run")

    subprocess.run([*RUNFOLD, "rm", "run", "--yes"], check=True)
    expect(page.locator("#run-header")).to_contain_text("no such run")
    expect(page.locator("#groups .card h3")).to_have_text(["kept"])
    expect(page.locator("#findings")).to_be_empty()


def test_a_long_name_does_not_push_the_list_of_runs_off_the_page(rig, visit):
    store_results(rig.client, RunKeys(rig.keys.prefix, "sweep_" * 20), {0: {"loss": 1}})
    expect(visit().get_by_role("columnheader", name="Last result")).to_be_in_viewport(ratio=0.9)


def test_only_the_charts_on_screen_are_fetched(rig, visit):
    store_results(rig.client, rig.keys, {n: {f"k{k}": n for k in range(500)} for n in range(3)})
    page = visit(run="run")
    until(lambda: drawn(page, "k0"))
    assert not drawn(page, "k59")
    page.get_by_role("button", name="Show more (440 charts left)").click()
    until(lambda: drawn(page, "k59"))
    page.get_by_label("Filter keys").fill("k499")
    until(lambda: drawn(page, "k499"))
