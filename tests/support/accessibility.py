"""axe-core's verdict on a page."""

from support.programs import installed

_CHECK = """async () => (await axe.run()).violations.flatMap(({ id, nodes }) =>
  nodes.map(({ html, failureSummary }) => `${id}: ${html} ${failureSummary}`))"""


def violations(page):
    """Of WCAG 2 A and AA and of axe's best practices, in a Playwright page as it is now."""
    if not page.evaluate("'axe' in window"):  # The page's policy would refuse a script element.
        page.evaluate(installed("axe/node_modules/axe-core/axe.min.js").read_text() + ";null")
    return page.evaluate(_CHECK)
