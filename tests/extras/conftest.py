"""Browsers. Each `visit…` opens the dashboard of `rig` with a query: `page = visit(run="a")`."""

import pytest

from support import firefox
from support.browser import PATIENCE_S, PHONE, chromium, chromium_binary, visiting
from support.needs import need


def pytest_collection_modifyitems(items):
    """A browser's test may have to start it, and then waits for many things in turn."""
    for item in items:
        if {"browser", "firefox_driver"} & set(item.fixturenames):
            item.add_marker(pytest.mark.timeout(5 * PATIENCE_S))


@pytest.fixture(scope="module")  # No longer: Playwright's event loop would be in other tests' way.
def browser():
    need(chromium_binary(), "chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, rig):
    """Returns a Playwright page in Chromium. `support.accessibility.violations` checks one."""
    with visiting(browser, rig.settings()) as visit:
        yield visit


@pytest.fixture
def visit_by_phone(browser, rig):
    """The same, with a small touch screen."""
    with visiting(browser, rig.settings(), PHONE) as visit:
        yield visit


@pytest.fixture(scope="session")
def firefox_folder(tmp_path_factory):
    """Firefox's home, and where it saves files."""
    return tmp_path_factory.mktemp("firefox")


@pytest.fixture(scope="session")
def firefox_driver(firefox_folder):
    with firefox.firefox(firefox_folder) as driver:
        yield driver


@pytest.fixture
def visit_in_firefox(firefox_driver, rig):
    """Returns a Selenium driver. `support.firefox` has `find`, `text_of` and `drawn` for it."""
    with firefox.visiting(firefox_driver, rig.settings()) as visit:
        yield visit
