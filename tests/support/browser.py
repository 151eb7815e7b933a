"""The system's Chromium, driven by Playwright. No browser is ever downloaded."""

import json
import shutil
from contextlib import closing, contextmanager
from functools import cache
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect, sync_playwright

from runfold.reader.dashboard import serve
from support.servers import poll

PATIENCE_S = 60
DESKTOP = {"viewport": {"width": 1400, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=1000 * PATIENCE_S)

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

# The points of a chart's line, by iteration, as plotly.js holds them.
LINE = """([key, place]) => {
  const card = [...document.querySelectorAll(".card")].find((each) => each.dataset.key === key);
  const traces = card?.querySelector(".plot").data ?? [];
  const line = traces.find(({ meta }) => meta?.kind === "line" && meta.place === place);
  return line ? (line.customdata ?? line.x).map((iteration, row) => [iteration, line.y[row]]) : [];
}"""


RANGES = "({ layout }) => [layout.xaxis.range, layout.yaxis.range]"


def chromium_binary():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium_binary(), args=[*_OFFLINE, "--disable-gpu"]
        )
        with closing(browser):
            yield browser


@cache
def _window(browser, device):
    """Tests share it, each with a tab of its own, since a new window costs more than most tests."""
    context = browser.new_context(**json.loads(device), timezone_id="Asia/Tokyo")
    context.new_page()  # Or it would close with each test's tab.
    return context


@contextmanager
def opening(browser, url, device=DESKTOP, *, outages=False):
    """Gives what opens `url` with a query, and returns the page.

    An error in the console fails the test, and so does a request to anywhere else. With `outages`,
    requests may fail.
    """
    page = _window(browser, json.dumps(device)).new_page()
    page.context.clear_cookies()
    page.set_default_timeout(1000 * PATIENCE_S)
    problems = []

    def on_console(message):
        if message.type == "error" and not (outages and "Failed to load resource" in message.text):
            problems.append(message.text)

    def on_request(request):
        if not request.url.removeprefix("blob:").startswith(url):
            problems.append(request.url)

    def visit(**query):
        page.goto(f"{url}?{urlencode(query, doseq=True)}", wait_until="domcontentloaded")
        return page

    page.on("console", on_console)
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", on_request)
    with closing(page):
        yield visit
        assert problems == []
        expect(page.locator("#fault")).to_be_hidden()


@contextmanager
def visiting(browser, settings, device=DESKTOP):
    """`opening` a dashboard that it starts."""
    with serve(settings, port=0) as url, opening(browser, url, device) as visit:
        yield visit


def until(condition):
    return poll(condition, PATIENCE_S, every_s=0.1)


def query_of(page):
    return {name: v[0] for name, v in parse_qs(urlsplit(page.evaluate("location.href"))[3]).items()}


def card(page, key):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=key, exact=True))


def drawn(page, key, place=0):
    return dict(page.evaluate(LINE, [key, place]))


def point_at(page, key, share):
    """The place on the screen that is `share` of the way along a chart's x-axis."""
    card(page, key).scroll_into_view_if_needed()
    box = card(page, key).locator(".area").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def place_of(page, key, x, y):
    """Where on the screen a point of a chart with linear axes lies."""
    card(page, key).scroll_into_view_if_needed()
    box = card(page, key).locator(".area").bounding_box()
    (x0, x1), (y0, y1) = card(page, key).locator(".plot").evaluate(RANGES)
    return (
        box["x"] + box["width"] * (x - x0) / (x1 - x0),
        box["y"] + box["height"] * (y1 - y) / (y1 - y0),
    )


def traces(page, key, kind):
    """Those of a chart that are of one kind: `line`, `smoothed`, `dots`, `band` and so on."""
    script = "(plot, kind) => (plot.data ?? []).filter(({ meta }) => meta.kind === kind)"
    return card(page, key).locator(".plot").evaluate(script, kind)


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
