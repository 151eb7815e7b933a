"""What the charts show and how they are read, in Chromium: by mouse, keyboard and finger."""

import csv
import io
import math
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.reader.dashboard import serve
from support.accessibility import violations
from support.browser import card, drag, drawn, opening, place_of, point_at, query_of, traces, until
from support.long_history import store_results
from support.mishaps import fail, post_readings
from support.written_runs import write_run


def store(rig, run, **curves):
    rows = zip(*curves.values(), strict=True)
    results = {n: dict(zip(curves, map(float, row), strict=True)) for n, row in enumerate(rows)}
    store_results(rig.client, RunKeys(rig.keys.prefix, run), results)


def colors(page, key):
    return [line["line"]["color"] for line in traces(page, key, "line")]


def saved(page, key, kind):
    with page.expect_download() as download:
        card(page, key).get_by_role("button", name=kind).click()
    return download.value.path().read_bytes()


def is_uncut(element):
    return element.evaluate("(each) => each.scrollWidth <= each.clientWidth + 1")


def test_twelve_runs_have_twelve_colours_which_stay_when_one_is_unticked(rig, visit):
    runs = [f"run{number:02}" for number in range(12)]
    for number, run in enumerate(runs):
        store(rig, run, score=[0, number])
    page = visit(run=runs)
    until(lambda: len(set(colors(page, "score"))) == 12)
    before = colors(page, "score")
    expect(card(page, "score").locator(".value")).to_have_text("0 to 11 in 12 runs")
    page.mouse.move(*place_of(page, "score", 0.99, 10.9))
    expect(page.locator("#tooltip .point")).to_have_text("11 run11iteration 1")
    expect(page.locator("#tooltip")).to_contain_text("and 4 more")

    page.get_by_label("Overlay run00").focus()
    page.keyboard.press("Space")
    until(lambda: colors(page, "score") == before[1:])
    expect(page.get_by_label("Overlay run00")).to_be_focused()
    page.reload()
    until(lambda: colors(page, "score") == before[1:])


def test_many_runs_take_few_requests_and_a_damaged_one_hides_no_other(browser, tmp_path):
    runs = [f"run{number}" for number in range(40)]
    for number, run in enumerate(runs):
        write_run(tmp_path, run, {"loss": np.full(1_000, number)})
    next((tmp_path / "run=run7").rglob("*.parquet")).write_bytes(b"cut")
    files = load_settings(url=tmp_path.as_uri(), prefix="runfold")
    with serve(files, port=0) as url, opening(browser, url, outages=True) as visit:
        page = visit(run=runs, chart="loss")
        expect(page.locator("#fault")).to_contain_text("is cut or damaged")
        lines = until(lambda: traces(page, "loss", "line"))
        assert [(line["meta"]["place"], *set(line["y"])) for line in lines] == [
            (number, number) for number in range(40) if number != 7
        ]
        asked = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
        assert 0 < sum("/keys?" in name for name in asked) <= 4
        visit(run="run0")


def test_hovering_gives_whole_values_and_a_click_the_run_under_it(rig, visit):
    store(rig, "a", loss=[1234.5678, 1234.5678, 0.99996], tokens=[0, 2**40 + 1, 2**41])
    store(rig, "b", loss=[5000, 5000, 5000], tokens=[0, 2**40, 2**41])
    page = visit(run=["a", "b"], x="tokens")
    until(lambda: drawn(page, "loss", place=1))
    expect(card(page, "loss").locator(".value")).to_have_text("0.999965,000")
    page.mouse.move(*place_of(page, "loss", 2**41, 1))
    expect(page.locator("#tooltip .point")).to_contain_text("0.99996 a")
    page.mouse.move(*place_of(page, "loss", 2**40, 1300))
    expect(page.locator("#tooltip .point")).to_have_text(
        "1234.5678 atokens 1099511627777, iteration 1"
    )
    page.mouse.click(*place_of(page, "loss", 2**40, 1300))
    until(lambda: query_of(page).get("of") == "a")
    assert query_of(page)["until"] == "1"
    page.go_back()
    expect(page.locator("#workers-tab")).to_be_hidden()
    page.mouse.click(*place_of(page, "loss", 2**40, 4800))
    until(lambda: query_of(page).get("of") == "b")


def test_a_spike_in_a_long_run_is_easy_to_hover_and_the_csv_has_every_point(rig, visit):
    values = np.ones(20_000)
    values[12_345] = 77.125
    store(rig, "run", loss=values)
    page = visit(run="run")
    until(lambda: 12_345 in drawn(page, "loss"))
    expect(page.locator("#progress")).to_be_hidden()
    x, y = place_of(page, "loss", 12_345, 20)
    for offset_px in (-10, 0, 10):
        page.mouse.move(0, 0)
        expect(page.locator("#tooltip")).to_be_hidden()
        page.mouse.move(x + offset_px, y)
        expect(page.locator("#tooltip .point")).to_have_text("77.125iteration 12,345")
    frame = pd.read_csv(io.BytesIO(saved(page, "loss", "CSV")))
    assert frame["iteration"].tolist() == list(range(20_000))
    assert frame["loss"].tolist() == values.tolist()


def test_smoothed_lines_coincide_whatever_the_runs_lengths(rig, visit):
    values = np.random.default_rng(0).random(5_000)
    store(rig, "short", loss=values[:600])
    store(rig, "long", loss=values)
    expected = pd.Series(values).ewm(alpha=0.1).mean()
    page = visit(run=["short", "long"], smooth=0.9)

    def is_exact():
        lines = traces(page, "loss", "smoothed")
        fits = [line["y"] == pytest.approx(expected[line["x"]].tolist()) for line in lines]
        return fits == [True, True]

    until(is_exact)


def test_a_log_scale_shows_lone_points(rig, visit):
    rewards = {50: 1, 51: 0, 2_000: 10, 2_002: 100}
    store(rig, "run", reward=[rewards.get(n, 0) for n in range(3_000)])
    page = visit(run="run", log=1)
    expect(card(page, "reward").locator(".scatterlayer .point")).to_have_count(3)
    (dots,) = traces(page, "reward", "dots")
    assert (dots["x"], dots["y"]) == ([50, 2_000, 2_002], [1, 10, 100])


def test_an_axis_that_runs_lack_is_named_and_hides_no_run_in_silence(rig, visit):
    store(rig, "with", loss=[3, 2], tokens=[100, 200])
    store(rig, "without", loss=[5, 4])
    page = visit(run=["with", "without"], x="tokens")
    expect(card(page, "loss")).to_contain_text("without: no iteration has both this and tokens")
    page.get_by_role("link", name="without", exact=True).click()
    until(lambda: drawn(page, "loss") == {0: 5, 1: 4})
    expect(page.locator("#no-axis")).to_contain_text("No run here has tokens")
    page.get_by_role("link", name="with", exact=True).click()
    until(lambda: [line["x"] for line in traces(page, "loss", "line")] == [[100, 200]])


def test_back_and_a_double_click_undo_a_zoom(rig, visit):
    store(rig, "run", loss=range(100))
    page = visit(run="run")
    until(lambda: drawn(page, "loss"))

    def double_click():  # In one task, so that it is one however busy the machine is.
        page.evaluate(_DOUBLE_CLICK, point_at(page, "loss", 0.5))

    for undo in (page.go_back, double_click):
        drag(page, point_at(page, "loss", 0.4), point_at(page, "loss", 0.6))
        until(lambda: len(drawn(page, "loss")) < 30)
        undo()
        until(lambda: len(drawn(page, "loss")) == 100)
        # By the page's own clock, which a click that waits to open the Workers tab goes by too.
        page.evaluate("new Promise((resolve) => setTimeout(resolve, 500))")
        assert query_of(page) == {"run": "run"}


_DOUBLE_CLICK = """([clientX, clientY]) => {
  const at = { clientX, clientY, pointerType: "mouse", pointerId: 1, bubbles: true };
  for (const type of ["pointerdown", "pointerup", "pointerdown", "pointerup", "dblclick"])
    document.elementFromPoint(clientX, clientY).dispatchEvent(new PointerEvent(type, at));
}"""


def test_earlier_attempts_can_be_shown_and_saved(rig, visit):
    for value, count, start in ((1, 6, {}), (2, 2, {"resume_from": 2})):
        with rig.producer(0, 1, **start) as producer:
            for iteration in range(3 * len(start), 3 * len(start) + count):
                producer.log_value("loss", value)
                producer.flush(iteration)
        rig.drain()
    page = visit(run="run")
    until(lambda: drawn(page, "loss") == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2})
    assert not traces(page, "loss", "earlier line")
    page.get_by_label("Earlier attempts").check()
    page.reload()
    (earlier,) = until(lambda: traces(page, "loss", "earlier line"))
    assert earlier["y"] == [1] * 6
    page.mouse.move(*place_of(page, "loss", 4, 1))
    expect(page.locator("#tooltip .point")).to_have_text("1 run, attempt 0iteration 4")
    frame = pd.read_csv(io.BytesIO(saved(page, "loss", "CSV")))
    assert frame[frame["earlier attempt"] == 0]["loss"].tolist() == [1] * 6


def test_long_names_are_whole_and_stay_text_in_saved_files(rig, visit):
    key, run = "evaluation_of_the_held_out_set_" * 2, "=a_sweep_over_learning_rates_and_more_" * 2
    for end in "12":
        store(rig, run + end, **{key + "a": [-1.5, math.nan], key + "b": [1, 2]})
    page = visit(run=[run + "1", run + "2"])
    until(lambda: drawn(page, key + "a", place=1))
    names = [*page.locator("#groups h3").all(), *page.locator("#run-list a").all()]
    assert [is_uncut(name) for name in names] == [True] * 4

    rows = list(csv.reader(io.StringIO(saved(page, key + "a", "CSV").decode("utf-8-sig"))))
    assert rows[:3] == [
        ["run", "iteration", key + "a", "note"],
        [f"'{run}1", "0", "-1.5", ""],
        [f"'{run}1", "1", "", "NaN or inf"],
    ]
    page.get_by_role("link", name=key + "b").click()
    page.reload()
    expect(page.locator("#groups h3")).to_have_text([key + "b"])
    until(lambda: drawn(page, key + "b", place=1))
    image = saved(page, key + "b", "PNG")
    assert image.startswith(b"\x89PNG")
    # The second run's line lies over the first's. Its key in the legend is far smaller.
    assert page.evaluate(_PIXELS, [list(image), colors(page, key + "b")[1]]) > 1000


_PIXELS = """async ([bytes, hex]) => {
  const image = await createImageBitmap(new Blob([Uint8Array.from(bytes)]));
  const pen = new OffscreenCanvas(image.width, image.height).getContext("2d");
  pen.drawImage(image, 0, 0);
  const pixels = new Uint32Array(pen.getImageData(0, 0, image.width, image.height).data.buffer);
  const wanted = parseInt(`ff${hex.match(/\\w\\w/g).reverse().join("")}`, 16);
  return pixels.filter((pixel) => pixel === wanted).length;
}"""


def test_a_flagged_rank_among_many_keeps_its_number(rig, visit):
    for rank in (0, 137):  # The others are absent, and have tiles too.
        with rig.producer(rank, 140) as producer:
            producer.log_value("loss", math.nan if rank == 137 else 1)
            producer.flush(0)
    rig.drain(deadline_s=0.1)
    page = visit(run="run", tab="workers")
    expect(page.locator("[data-worker='137']")).to_contain_text("NaN")
    name = page.locator("[data-worker='137'] b")
    assert is_uncut(name) and name.bounding_box()["height"] < 20  # On one line.


def test_a_workers_tile_is_read_in_full_by_touch_and_by_keyboard(rig, visit_by_phone):
    for rank, producer in enumerate(rig.ranks(3)):
        producer.log_value("loss", rank + 0.123456789)
        producer.flush(7)
    rig.drain()
    page = visit_by_phone(run="run", tab="workers", key="loss")
    facts, tiles = page.locator("#worker-facts"), page.get_by_role("listbox", name="Workers")
    page.locator("[data-worker='1']").tap()
    expect(facts).to_have_text("rank 1: live · median 1.123456789 · last flushed iteration 7")
    expect(facts).to_be_in_viewport()
    for key, rank in (("ArrowRight", 2), ("ArrowRight", 2), ("Home", 0)):
        tiles.press(key)
        expect(facts).to_contain_text(f"rank {rank}: live · median {rank}.123456789")
        expect(tiles.get_by_role("option", selected=True)).to_have_attribute(
            "data-worker", f"{rank}"
        )
    assert violations(page) == []


def test_the_keyboard_alone_reads_and_zooms_and_keeps_its_place(rig, visit):
    store(rig, "a", loss=np.arange(101) / 8)
    store(rig, "b", loss=-np.arange(101))
    page = visit(run=["a", "b"])
    until(lambda: drawn(page, "loss", place=1))
    plot, spoken, press = (
        page.get_by_role("application"),
        page.locator("#spoken"),
        page.keyboard.press,
    )
    press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    press("Enter")
    expect(page.locator("main")).to_be_focused()
    until(lambda: press("Tab") or plot.evaluate("(plot) => plot.matches(':focus')"))
    expect(spoken).to_have_text(re.compile(r"12\.5 a\s*iteration 100"))
    for key in ("Home", "PageDown", "ArrowRight", "ArrowDown"):
        press(key)
    expect(spoken).to_have_text(re.compile(r"-21 b\s*iteration 21"))

    press("+")
    until(lambda: len(drawn(page, "loss")) < 60)
    assert (query_of(page)["from"], query_of(page)["to"]) == ("10.5", "60.5")
    store(rig, "a", loss=np.arange(101) / 8, another=range(101))  # The cards are laid out again.
    until(lambda: drawn(page, "another"))
    press("0")
    until(lambda: len(drawn(page, "loss")) == 101)
    for key in ("Home", "ArrowRight", "Enter"):
        press(key)
    until(lambda: query_of(page).get("until") == "1")
    expect(page.locator("main")).to_be_focused()
    expect(page.locator("#tooltip")).to_be_hidden()

    config = page.get_by_role("link", name="Config")
    until(lambda: press("Tab") or config.evaluate("(link) => link.matches(':focus')"))
    press("Enter")
    expect(config).to_have_attribute("aria-current", "page")
    expect(config).to_be_focused()


def test_on_a_phone_a_swipe_scrolls_a_tap_reads_and_numbers_stay_whole(rig, visit_by_phone):
    config = {"the_optimizers_learning_rate": 0.000123456789, "seed": 123456789012}
    for rig.run in ("a", "b"):
        with rig.producer(0, 1, config=config) as producer:
            for iteration in range(21):
                producer.log_dict({f"k{k}": 1234.5678 + iteration for k in range(5)})
                producer.flush(iteration)
        rig.drain()
    page = visit_by_phone(run="a")
    card(page, "k0").scroll_into_view_if_needed()
    until(lambda: drawn(page, "k0"))
    page.touchscreen.tap(*place_of(page, "k0", 0, 1234.5678))
    expect(page.locator("#tooltip .point")).to_have_text("1234.5678iteration 0")
    assert query_of(page) == {"run": "a"}
    page.get_by_role("button", name="Zoom in").tap()
    until(lambda: query_of(page).get("to") == "5")

    before, top = query_of(page), page.evaluate("scrollY")
    x, y = point_at(page, "k0", 0.5)
    finger = page.context.new_cdp_session(page)
    for step in range(8):
        points = [{"x": x + 3 * step, "y": y - 20 * step}]
        kind = "touchMove" if step else "touchStart"
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    until(lambda: page.evaluate("scrollY") > top + 50)
    assert query_of(page) == before

    visit_by_phone(run=["a", "b"], tab="config")
    lines = """(cell) => {
      const range = new Range();
      range.selectNodeContents(cell);
      return new Set([...range.getClientRects()].map(({ top }) => top)).size;
    }"""
    for number in config.values():
        assert page.get_by_role("cell", name=str(number)).first.evaluate(lines) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_each_tab_passes_the_accessibility_checker_and_its_plot_takes_keys(rig, visit, theme):
    fail(rig, ValueError("no"))
    post_readings(rig, "node7", throttled=["heat"])
    rig.drain()
    store(rig, "other", loss=[1, math.nan, 0.5])
    page = visit(run=["run", "other"], theme=theme, x="absent")
    readouts = {"Charts": "iteration", "Workers": "rank 0, iteration", "System": "node7, 20"}
    found = []
    for tab, words in readouts.items():
        page.get_by_role("link", name=tab, exact=True).click()
        plot = page.locator(f"#{tab.lower()}-tab .plot:has(.area)").first
        plot.press("End")
        expect(page.locator("#tooltip")).to_contain_text(words)
        found += violations(page)
    page.get_by_role("link", name="Config").click()
    found += violations(page)
    assert not found, "\n".join(found)
