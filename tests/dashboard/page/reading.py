"""Doing what a reader does, and seeing what a reader sees."""

from playwright.sync_api import expect

from tests.waiting import until

COLOURS = [(31, 122, 153), (224, 138, 30)]
"""Of the main run and of the first that is compared."""

_PIXELS = """(plot, colour) => {
  const canvas = plot.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const found = [];
  for (let at = 0; at < data.length; at += 4) {
    const isIt = data[at + 3] > 30 && colour.every((value, channel) => Math.abs(data[at + channel] - value) < 12);
    if (isIt) found.push({ x: (at / 4) % canvas.width, y: Math.floor(at / 4 / canvas.width) });
  }
  return found;
}"""


def tab(page, name):
    return page.get_by_role("navigation").get_by_role("link", name=name)


def chart(page, title):
    return page.get_by_role("slider", name=title, exact=True)


def readout(page, title):
    return page.locator("figure", has=chart(page, title)).locator(".readout > span")


def pixels(plot, colour):
    """Where the chart has that colour, from the top down."""
    return until(lambda: plot.evaluate(_PIXELS, list(colour)), timeout_s=30)


def headers(page):
    return page.locator(".group > header b")


def expect_step(page, step, run):
    expect(page.locator("h2")).to_have_text(run)
    expect(headers(page)).to_have_text([f"Step {step}"] * 6)


def search(page, text):
    page.get_by_label("Search").fill(text)
    page.keyboard.press("Enter")


def refresh(page):
    """As coming back to the page does, with no wait for its timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
