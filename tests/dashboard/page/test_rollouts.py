"""Finding groups, and finding one's way back to them."""

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tests.dashboard.folders import said, turn
from tests.dashboard.page.reading import headers, refresh, search
from tests.waiting import until

pytestmark = pytest.mark.isolated


def test_groups_are_paged_searched_and_filtered(page):
    page.goto("/#run=first&tab=Rollouts")
    expect(page.locator(".group")).to_have_count(10)
    page.get_by_role("button", name="More").click()
    expect(page.locator(".group")).to_have_count(20)
    search(page, "answer 3.4")
    expect(page.locator(".group mark")).to_have_text(["Answer 3.4"] * 2)
    expect(page.locator(".rollout header")).to_contain_text(["reward 0.3advantage +1", "reward 0advantage -1"])
    better, worse = (each.bounding_box() for each in page.locator(".rollout").all())
    assert better["y"] == worse["y"] and better["x"] < worse["x"]
    page.get_by_label("Groups").select_option("no_spread")
    expect(page.get_by_text("No group matches.")).to_be_visible()
    page.go_back()
    expect(page.locator(".group")).to_have_count(1)
    expect(page.get_by_label("Groups")).to_have_value("")


def test_a_search_can_be_limited_to_answers_and_finds_no_hidden_text(page, root):
    examples = [said("user", "A room?"), said("assistant", "hotel(Rome)"), said("user", "Dinner?")]
    turns = [turn(1, row, 0, messages=examples, response=text) for row, text in enumerate(["eat()", "hotel(Oslo)"])]
    folders.add_step(folders.make(root / "examples", steps=0), 1, turns)
    page.goto("/#run=examples&tab=Rollouts")
    search(page, "hotel")
    expect(page.locator("mark:visible")).to_have_count(3)
    page.get_by_label("Within").select_option("answers")
    expect(page.locator(".group .text")).to_have_text(["Dinner?", "hotel(Oslo)"])
    expect(page.locator("mark")).to_have_count(1)

    page.get_by_label("Within").select_option("")
    search(page, "im_end")
    expect(page.get_by_text("No group matches.")).to_be_visible()
    page.get_by_label("Text").select_option("1")
    expect(page.locator("mark:visible")).to_have_text(["im_end"] * 4)


@pytest.mark.parametrize("way", ["back", "reload"])
def test_the_groups_the_place_and_the_folds_are_as_they_were_left(page, root, way):
    folder = folders.make(root / f"left-{way}", steps=5)
    page.goto(f"/#run=left-{way}&tab=Rollouts")
    expect(headers(page)).to_have_count(10)
    page.get_by_role("button", name="More").click()
    expect(headers(page)).to_have_count(20)
    (group := page.locator(".group").nth(16)).get_by_text("1 earlier message").click()
    steps, place = headers(page).all_inner_texts(), group.bounding_box()["y"]
    assert page.evaluate("scrollY") > 900

    folders.add_step(folder, 6)
    if way == "back":
        group.get_by_role("link", name="Follow this task").click()
        expect(headers(page)).to_have_text([f"Step {step}" for step in range(1, 7)])
        assert page.evaluate("scrollY") == 0
    page.go_back() if way == "back" else page.reload()
    expect(headers(page)).to_have_text(steps)
    expect(group.get_by_text("Be brief.")).to_be_visible()
    until(lambda: group.bounding_box()["y"] == place, timeout_s=30)

    refresh(page)
    page.get_by_role("button", name="The run is now at step 6").click()
    expect(headers(page).first).to_have_text("Step 6")


def slow_click(page, target):
    """The button stays down while the page does whatever it does when a field is left."""
    target.hover()
    page.mouse.down()
    page.evaluate("fetch('internal/runs').then(() => new Promise(requestAnimationFrame))")
    page.mouse.up()


def test_text_typed_without_enter_does_not_swallow_the_next_click(page):
    page.goto("/#run=first&tab=Rollouts")
    page.get_by_label("Search").fill("answer 2.")
    slow_click(page, page.get_by_role("link", name="Follow this task").nth(1))
    expect(headers(page)).to_have_text([f"Step {step}" for step in range(1, 6)])
    expect(page.get_by_label("Search")).to_have_value("")

    page.get_by_label("Search").fill("answer 2.")
    slow_click(page, page.get_by_label("Reward from"))
    expect(headers(page)).to_have_text(["Step 2"])
    expect(page.get_by_label("Reward from")).to_be_focused()


def test_text_typed_without_enter_is_not_carried_back_to_another_view(page):
    page.goto("/#run=second <i>&tab=Rollouts")
    page.get_by_role("link", name="first stopped").click()
    expect(page.locator("h2")).to_have_text("first")
    page.get_by_label("Search").press_sequentially("no")
    page.go_back()
    expect(headers(page)).to_have_text(["Step 3"] * 6 + ["Step 2"] * 4)
    assert "search" not in page.url


def test_a_bookmark_of_a_run_that_is_gone_says_so_and_shows_no_other(page):
    page.goto("/#run=gone&tab=Rollouts")
    expect(page.get_by_role("alert")).to_contain_text("There is no run “gone”")
    assert page.locator("h2, .group").count() == 0 and "run=gone" in page.url
    page.goto("/#run=first&with=gone")
    expect(page.locator("h2")).to_have_text("first")
    expect(page.get_by_role("alert")).to_contain_text("There is no run “gone”")


@pytest.mark.parametrize(("turns", "lines"), [(30, 1), (3, 60)], ids=["of many turns", "of long turns"])
def test_a_long_episode_is_scrolled_to_what_was_found_or_to_where_it_was_left(page, root, turns, lines):
    rows = [
        turn(1, 1, rollout, turn=number, continues=number > 0, response=f"Move {number}." + "\nand" * lines)
        for rollout in range(10)
        for number in range(turns)
    ]
    folders.add_step(folders.make(root / f"episode-{turns}", steps=0), 1, rows)
    page.goto(f"/#run=episode-{turns}&tab=Rollouts&search=move {turns // 2}.")
    expect(page.locator("mark").first).to_be_in_viewport()

    first = page.locator(".turns").first
    first.evaluate("(it) => new Promise((done) => { it.onscrollend = done; it.scrollTop = 300; })")
    page.locator(".more").scroll_into_view_if_needed()
    expect(page.locator("mark").last).to_be_in_viewport()
    page.get_by_role("link", name="Follow this task").dispatch_event("click")  # with the first card out of sight
    expect(page.get_by_label("Row", exact=True)).to_have_value("1")
    expect(first).to_have_js_property("scrollTop", 0)
    page.go_back()
    expect(page.locator("mark").last).to_be_in_viewport()
    page.locator("nav").scroll_into_view_if_needed()
    expect(first).to_have_js_property("scrollTop", 300)
