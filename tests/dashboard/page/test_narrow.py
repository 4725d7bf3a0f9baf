"""The page at a phone's width."""

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tests.dashboard.page.reading import COLOURS, chart, pixels

pytestmark = pytest.mark.isolated

WIDTH = 400
# The most lines that a cell of text takes, for every eight of its characters.
LINES = """(cells) => Math.max(...cells.map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell.firstElementChild ?? cell);
  const lines = new Set([...range.getClientRects()].filter((box) => box.width).map((box) => Math.round(box.bottom)));
  return lines.size / Math.ceil(cell.textContent.length / 8 || 1);
}))"""
NOTE_LABELS = """
const fillText = CanvasRenderingContext2D.prototype.fillText;
CanvasRenderingContext2D.prototype.fillText = function (...given) {
  this.canvas.labelSize = parseFloat(this.font);
  fillText.apply(this, given);
};"""


@pytest.fixture
def phone(page):
    page.set_viewport_size({"width": WIDTH, "height": 800})
    return page


@pytest.mark.parametrize("view", ["Time", "Config", "Config&with=second <i>"])
def test_a_table_s_cells_keep_their_words(phone, view):
    phone.goto(f"/#run=first&tab={view}")
    expect(phone.locator("td").first).to_be_visible()
    assert phone.locator("td").evaluate_all(LINES) <= 1
    assert all(phone.locator("section").evaluate_all("(cards) => cards.map((it) => it.scrollWidth <= it.clientWidth)"))


@pytest.mark.parametrize(
    ("view", "title"),
    [("Curves", "Reward"), ("Time", "Seconds in a step"), ("Rollouts&source=&row=1", "This task's mean reward")],
)
def test_a_chart_s_labels_keep_their_size(phone, view, title):
    phone.add_init_script(NOTE_LABELS)
    phone.goto(f"/#run=first&tab={view}")
    pixels(plot := chart(phone, title), COLOURS[0])  # it has been drawn
    assert plot.locator("canvas").bounding_box()["width"] == plot.bounding_box()["width"] < WIDTH
    assert plot.locator("canvas").evaluate("(it) => it.labelSize * it.clientWidth / it.width") == 11


def test_every_tab_is_in_sight_and_none_is_wider_than_the_screen(phone, root):
    folder, long = folders.make(root / "narrow", steps=0), "x" * 300
    folders.add_evaluation(folder, 0, [0, 1])
    folders.add_step(folder, 1, [folders.turn(1, 0, 0, response=long), folders.failed_turn(1, 1, long)])
    folders.add_evaluation(folder, 1, [1, None])
    phone.goto("/#run=narrow")
    expect(phone.locator("nav a")).to_have_count(7)
    contents = ["figure", ".group", ".task", "td", "text=while the run goes", ".tasks", "td"]
    for tab, content in zip(phone.locator("nav a").all(), contents, strict=True):
        expect(tab).to_be_in_viewport(ratio=0.99)
        tab.click()
        expect(phone.locator("#view").locator(content).first).to_be_visible()
        assert phone.evaluate("document.documentElement.scrollWidth") == WIDTH, content
