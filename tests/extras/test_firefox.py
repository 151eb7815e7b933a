"""The chart and run pages in Firefox."""

from support.browser import until
from support.firefox import drawn, text_of
from support.long_history import store_results


def test_a_chart_is_drawn_and_gains_points(rig, visit_in_firefox):
    store_results(rig.client, rig.keys, {0: {"loss": 3}, 1: {"loss": 2}})
    driver = visit_in_firefox(run="run")
    until(lambda: drawn(driver, "loss") == {0: 3, 1: 2})
    store_results(rig.client, rig.keys, {2: {"loss": 1}})
    until(lambda: drawn(driver, "loss") == {0: 3, 1: 2, 2: 1})
    assert text_of(driver, "#connection") == "Live"
