"""conda-forge's Firefox, driven by Selenium: Playwright drives only a Firefox of its own making."""

import os
from contextlib import contextmanager
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver.common.by import By

from runfold.reader.dashboard import serve
from support.browser import LINE, until
from support.programs import installed

_OFFLINE = {
    "network.dns.disabled": True,  # So nothing is reached but an address that a test gives.
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}


@contextmanager
def firefox(folder):
    """Its downloads go to `folder`."""
    options = webdriver.FirefoxOptions()
    options.binary_location = str(installed("firefox/bin/FirefoxApp/firefox"))
    options.add_argument("-headless")
    options.enable_bidi = True
    saving = {"browser.download.folderList": 2, "browser.download.dir": str(folder)}
    for name, value in (_OFFLINE | saving).items():
        options.set_preference(name, value)
    own = {
        "HOME": str(folder),
        "LD_LIBRARY_PATH": str(installed("firefox/lib")),
        "MOZ_CRASHREPORTER_DISABLE": "1",
    }
    # With the driver's path given, Selenium neither looks for one online nor sends statistics.
    service = webdriver.FirefoxService(
        str(installed("firefox/bin/geckodriver")), env=os.environ | own
    )
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1400, 1000)
        yield driver


@contextmanager
def visiting(driver, settings):
    """Gives what opens a new dashboard with a query, and returns the driver.

    An exception in the page fails the test.
    """
    problems = []
    handler = driver.script.add_javascript_error_handler(lambda each: problems.append(each.text))
    with serve(settings, port=0) as url:

        def visit(**query):
            driver.get(f"{url}?{urlencode(query, doseq=True)}")
            return driver

        try:
            yield visit
            assert problems == []
            until(lambda: text_of(driver, "#fault") == "")  # A starved server may fall silent.
        finally:
            driver.script.remove_javascript_error_handler(handler)
            driver.get("about:blank")


def find(driver, selector):
    """The first element that matches, once there is one."""
    return until(lambda: driver.find_elements(By.CSS_SELECTOR, selector))[0]


def text_of(driver, selector):
    """The text of all that matches and shows, read in one step since the page keeps changing."""
    script = """return [...document.querySelectorAll(arguments[0])]
      .filter((each) => each.checkVisibility()).map((each) => each.textContent).join("\\n")"""
    return driver.execute_script(script, selector)


def drawn(driver, key, place=0):
    return dict(driver.execute_script(f"return ({LINE})(arguments)", key, place))
