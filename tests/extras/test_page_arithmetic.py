"""The page's pure modules, called in Chromium and compared with Python's answers."""

import colorsys
import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest

from runfold.reader import dashboard
from runfold.reader.comparing.choosing import natural_order
from runfold.reader.export.formats.tables import _FORMULA

STATIC = Path(dashboard.__file__).with_name("static")
FRAME = {"width": 400, "height": 200, "x": [0, 400], "y": [0, 200], "isLog": False}
NO_MARKS = {"count": 0, "iteration": [], "x": [], "y": []}


@pytest.fixture(scope="module")
def run(browser):
    """`run("csv", "(m, rows) => m.csv(rows)", rows)`, where `m` is the module. No server runs."""
    page = browser.new_page(timezone_id="Asia/Tokyo")

    def answer(route):
        name = route.request.url.rpartition("/")[2]
        route.fulfill(**({"path": STATIC / name} if name else {"body": ""}))

    page.route("**", answer)
    page.goto("http://page.test/")
    yield lambda module, function, *arguments: page.evaluate(
        f"async (all) => ({function})(await import('./{module}.js'), ...all)", list(arguments)
    )
    page.close()


def test_every_module_is_asked_for_at_once():
    named = re.findall(r'"static/(\w+\.js)"', (STATIC / "index.html").read_text())
    assert sorted(named) == sorted(file.name for file in STATIC.glob("*.js"))


def test_an_exact_number_reads_back_as_itself_and_a_short_one_does_not_look_whole(run):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=500) * 10.0 ** rng.integers(-30, 30, 500)).tolist()
    assert list(map(float, run("dom", "(m, all) => all.map(m.exact)", values))) == values
    short = {0.99996: "0.99996", 1234.5678: "1,234.6", 0.123456: "0.1235", 3e-5: "3.00e-5", 7: "7"}
    assert run("dom", "(m, all) => all.map(m.number)", list(short)) == list(short.values())
    moments = run("dom", "(m) => [1700000000, 1700000000.25].map(m.moment)")
    assert moments == ["2023-11-15 07:13:20", "2023-11-15 07:13:20.25"]


def test_names_are_in_the_order_that_python_gives_them(run):
    names = [f"lr{lr}-s{seed}" for seed in (10, 2) for lr in (0.1, 0.001, 1.0, 0.05, 1)]
    names += ["lr", "a", "7", "07", "v1.2.10", "v1.2.9", "ü"]
    assert run("dom", "(m, all) => m.inOrder(all)", names) == sorted(names, key=natural_order)


def test_a_view_survives_its_link_and_a_run_its_colour(run):
    views = run(
        "address",
        """({ parse, format }, steps) => {
          let view = parse("?smooth=7&tab=constructor&from=5&to=2&filter=a%26b%3D+%23");
          return steps.map((runs) => (view = parse(format(view, { runs }))));
        }""",
        [["a", "b&c", "ü"], ["b&c", "ü"], ["b&c", "ü", "d", "e"]],
    )
    assert [view["colors"] for view in views] == [[0, 1, 2], [1, 2], [1, 2, 0, 3]]
    expected = {"runs": ["b&c", "ü", "d", "e"], "filter": "a&b= #", "smooth": 0.9999, "from": None}
    assert views[-1].items() >= (expected | {"tab": "charts"}).items()


def test_hundreds_of_runs_have_colours_of_their_own(run):
    colors = run("palette", "(m) => Array.from({ length: 300 }, (_, place) => m.runColor(place))")
    assert len(set(colors)) == 300
    for place, color in list(enumerate(colors))[8:]:
        rgb = colorsys.hls_to_rgb(place * 137.508 / 360 % 1, [0.42, 0.5, 0.58][place % 3], 0.62)
        assert list(bytes.fromhex(color[1:])) == pytest.approx([255 * c for c in rgb], abs=0.51)


def test_the_line_that_is_picked_is_the_one_that_passes_nearest(run):
    rng = np.random.default_rng(0)
    x, heights = np.linspace(0, 400, 9), rng.uniform(0, 200, (6, 9))
    pointers = rng.uniform(0, [400, 200], (200, 2))
    picked = run(
        "picking",
        """(m, frame, given, pointers) => {
          const lines = given.map((line) => m.placed(line, frame));
          return pointers.map((pointer) => lines.indexOf(m.pick(lines, ...pointer).line));
        }""",
        FRAME,
        [{"x": x.tolist(), "y": y.tolist()} for y in heights],
        pointers.tolist(),
    )
    fine = np.linspace(0, 400, 8001)
    tops = np.array([200 - np.interp(fine, x, y) for y in heights])
    for (left, top), line in zip(pointers, picked, strict=True):
        distances = np.hypot(fine - left, tops - top).min(axis=1)
        assert distances[line] <= distances.min() + 0.2


def test_steps_pass_over_gaps_and_stay_in_the_frame(run):
    rows = run(
        "picking",
        """(m, frame) => {
          const line = m.placed({ x: [-5, 0, 1, 2, 3, 900], y: [1, 1, null, 10, 100, 1] }, frame);
          const steps = [-Infinity, -1, 1, 2, 9].map((by) => m.along({ line, row: 1 }, by).row);
          return [steps, line.top[3]];
        }""",
        FRAME | {"y": [0, 2], "isLog": True},
    )
    assert rows == [[1, 1, 3, 4, 4], 100]


def test_a_zoom_keeps_the_digits_that_matter_and_stops_where_floats_do(run):
    ranges = [[1 / 3, 100.12345], [1.7e9 + 0.12345, 1.7e9 + 2.5], [1e15, 1e15 + 1], [2, 2]]
    tidied = run("picking", "(m, all) => all.map(m.tidy)", ranges)
    assert tidied == [[0.33, 100.12], [1.7e9 + 0.123, 1.7e9 + 2.5], None, None]


def test_text_in_a_csv_is_escaped_as_in_an_export(run):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("=+-@＝';,\"\t\r\n a"), 4)) for _ in range(500)]
    text = run("csv", "(m, rows) => m.csv(rows)", [[each, -1.5, None] for each in texts])
    rows = list(csv.reader(io.StringIO(text, newline="")))
    assert rows == [[_FORMULA.sub("'", each), "-1.5", ""] for each in texts]


def test_a_mean_over_runs_has_its_band_only_where_there_is_one_and_its_count_everywhere(run):
    band = {"label": "95%", "low": [0, 1, None, 3], "high": [2, 3, None, 5]}
    curve = {"x": [0, 1, 2, 3], "y": [1, 2, 3, 4], "count": [3, 2, 1, 2], "bands": [band]}
    curve |= {"partial": NO_MARKS, "nonfinite": NO_MARKS}
    series = [{"label": "lr=1", "tint": "#000000", "curve": curve, "resumes": []}]
    look = {"x": "tokens", "from": None, "to": None, "log": False}
    figure = "(m, series, look) => m.figure(series, { ...look, color: String }).traces"
    found = run("traces", figure, series, look)
    by_kind = {each["meta"]["kind"]: (each["x"], each["y"]) for each in found}
    assert by_kind["band"] == ([0, 1, 1, 0, None, 3, 3, None], [0, 1, 3, 2, None, 3, 5, None])
    assert by_kind["count"] == (curve["x"], curve["count"])
    rows = run("csv", "(m, ...all) => m.rowsOf('loss', ...all, 'tokens')", series, look)
    assert rows[0] == ["group", "tokens", "loss", "95% low", "95% high", "runs", "note"]
    assert rows[2:4] == [["lr=1", 1, 2, 1, 3, 2, ""], ["lr=1", 2, 3, None, None, 1, ""]]
