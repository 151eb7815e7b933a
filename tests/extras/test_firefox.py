"""The chart and run pages in Firefox."""

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

from runfold.reader.dashboard import serve
from support.browser import until
from support.firefox import drawn, find, text_of
from support.long_history import store_results
from support.mishaps import fail, post_readings
from support.nginx import nginx
from support.ports import free_port


def test_a_chart_is_drawn_and_gains_points(rig, visit_in_firefox):
    store_results(rig.client, rig.keys, {0: {"loss": 3}, 1: {"loss": 2}})
    driver = visit_in_firefox(run="run")
    until(lambda: drawn(driver, "loss") == {0: 3, 1: 2})
    store_results(rig.client, rig.keys, {2: {"loss": 1}})
    until(lambda: drawn(driver, "loss") == {0: 3, 1: 2, 2: 1})
    assert text_of(driver, "#connection") == "Live"


def test_mouse_keyboard_and_finger_read_zoom_and_save(rig, visit_in_firefox, firefox_folder):
    store_results(rig.client, rig.keys, {n: {"loss": 1234.5678 + n} for n in range(101)})
    driver = visit_in_firefox(run="run")
    area = find(driver, ".area")

    def reads(text):
        until(lambda: text_of(driver, "#tooltip .point") == text)

    ActionChains(driver).send_keys(Keys.TAB).perform()
    assert driver.switch_to.active_element.text == "Skip to the content"
    find(driver, ".plot").send_keys(Keys.HOME, Keys.RIGHT)
    reads("1235.5678iteration 1")
    ActionChains(driver).send_keys("+").perform()
    until(lambda: len(drawn(driver, "loss")) < 60)
    driver.back()
    until(lambda: len(drawn(driver, "loss")) == 101)

    finger = ActionBuilder(driver, mouse=PointerInput("touch", "finger"))
    finger.pointer_action.move_to(area, area.size["width"] // 2 + 8, 0).pointer_down().pointer_up()
    finger.perform()
    reads("1334.5678iteration 100")
    assert "Zoom in" in text_of(driver, "#tooltip button")

    ActionChains(driver).click_and_hold(area).move_by_offset(80, 0).release().perform()
    until(lambda: len(drawn(driver, "loss")) < 40)
    ActionChains(driver).move_to_element_with_offset(area, 1, 1).perform()
    until(lambda: "Drag to zoom" in text_of(driver, "#tooltip"))

    for kind, start in (("CSV", b"\xef\xbb\xbfrun,iteration,loss"), ("PNG", b"\x89PNG")):
        find(driver, f"[aria-label='Save loss as {kind}']").click()
        file = firefox_folder / f"loss.{kind.lower()}"
        until(lambda file=file, start=start: file.exists() and file.read_bytes().startswith(start))


def test_the_other_tabs_show_and_the_page_outlasts_a_restart(rig, firefox_driver, tmp_path):
    fail(rig, ValueError("no"))
    post_readings(rig, "node7")
    rig.drain()
    driver, port = firefox_driver, free_port()
    with nginx(tmp_path, port) as url:
        with serve(rig.settings(), port=port):
            driver.get(f"{url}?run=run&tab=workers")
            until(lambda: "ValueError: no" in text_of(driver, "#verdicts"))
        until(lambda: "502" in text_of(driver, "#fault"))
        with serve(rig.settings(), port=port):
            until(lambda: text_of(driver, "#connection") == "Live")
            find(driver, "#tabs [href*=system]").click()
            find(driver, "[data-measure=CPU] .plot:has(.area)").send_keys(Keys.END)
            until(lambda: text_of(driver, "#tooltip b") == "42 %")
            driver.get("about:blank")
