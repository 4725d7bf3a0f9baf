"""The page without a mouse."""

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tests.dashboard.page.reading import chart, expect_step, headers, readout, refresh, tab

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize(("label", "start", "end"), [("Search", "hote", "l"), ("Step", "1", "2")])
def test_typing_goes_on_where_it_was_after_enter(page, label, start, end):
    page.goto("/#run=first&tab=Rollouts")
    expect(headers(page)).to_have_count(10)
    (field := page.get_by_label(label, exact=True)).press_sequentially(start)
    page.keyboard.press("Enter")
    expect(headers(page)).not_to_have_count(10)
    page.keyboard.type(end)
    expect(field).to_have_value(start + end)


def test_the_focus_and_a_draft_outlast_a_refresh(page, root):
    folder = folders.make(root / "growing", steps=1)
    places = [
        ("Curves", page.get_by_label("Compare with first")),
        ("Curves", tab(page, "Time")),
        ("Curves", chart(page, "Entropy")),
        ("Failures", page.get_by_role("link", name="among the rollouts")),
        ("Rollouts", page.get_by_role("link", name="Follow this task").nth(2)),
        ("Rollouts", page.get_by_label("Search")),
    ]
    for step, (view, place) in enumerate(places, 2):
        page.goto(f"/#run=growing&tab={view}")
        place.focus()
        page.keyboard.type("x")
        folders.add_step(folder, step)
        refresh(page)
        expect(page.get_by_role("link", name="growing")).to_contain_text(f"{step} / 99")
        if view == "Curves":
            expect(readout(page, "Reward").first).to_have_text(f"step {step}")
        expect(place).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("x")


def test_a_chart_is_reached_read_and_opened(page):
    page.goto("/#run=first&with=second <i>")
    expect(readout(page, "Reward")).to_have_count(3)
    page.get_by_label("Smoothing").press("Tab")
    expect(plot := chart(page, "Reward")).to_be_focused()
    for key, text in [
        ("ArrowLeft", "first, step 4, 0.4"),
        ("Home", "first, step 1, 0.1"),
        ("ArrowRight", "first, step 2, 0.2"),
        ("ArrowDown", "second <i>, step 2, 0.77"),
    ]:
        page.keyboard.press(key)
        expect(plot).to_have_attribute("aria-valuetext", text)
    page.keyboard.press("Enter")
    expect_step(page, 2, "second <i>")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Search")).to_be_focused()


def test_more_moves_the_focus_to_the_first_new_group(page):
    page.goto("/#run=second <i>&tab=Rollouts")
    page.get_by_role("button", name="More").press("Enter")
    expect(page.locator(".group").nth(10)).to_be_focused()
