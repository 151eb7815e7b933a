"""The system's Chromium, driven by Playwright. No browser is ever downloaded."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

# The points of a chart's line, by iteration, as plotly.js holds them.
_LINE = """([key, place]) => {
  const card = [...document.querySelectorAll(".card")].find((each) => each.dataset.key === key);
  const traces = card?.querySelector(".plot").data ?? [];
  const line = traces.find(({ meta }) => meta?.kind === "line" && meta.place === place);
  return line ? line.customdata.map((iteration, row) => [iteration, line.y[row]]) : [];
}"""


def chromium_binary():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_binary(), args=_OFFLINE)
        with closing(browser):
            yield browser


def drawn(page, key, place=0):
    return dict(page.evaluate(_LINE, [key, place]))
