"""The causes of failures, and the tasks that they lead to."""

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tests.dashboard.folders import failed_turn, traceback, turn

pytestmark = pytest.mark.isolated

ERRORS = {row: traceback(f"ValueError: row {row} has no <b>gold</b>\n(Background at a page)") for row in (1, 2, 3)}


def make(path, is_old=False):
    turns = [turn(1, 0, 0), *(failed_turn(1, row, error) for row, error in ERRORS.items())]
    turns.append(failed_turn(1, 4, traceback("OSError: no database", line=9), response="", finish_reason=""))
    folders.add_step(folder := folders.make(path, steps=0), 1, turns, is_old)
    folders.add_step(folder, 2)


def test_one_raise_is_one_cause_and_is_headed_by_its_exception(page, root):
    make(root / "causes")
    page.goto("/#run=causes&tab=Failures")
    headings = ["3 tasks failed: ValueError: row … has no <b>gold</b>", "1 task failed: OSError: no database"]
    expect(page.locator("h3")).to_have_text(headings)
    expect(page.locator("section").first).to_contain_text("In reward.py, line 2, in score")
    expect(page.locator("pre").first).to_have_text(ERRORS[1])


def test_a_task_s_link_shows_the_prompt_and_the_answer_that_broke(page, root):
    make(root / "broken")
    page.goto("/#run=broken&tab=Failures")
    page.get_by_role("link", name="train row 2 at step 1").click()
    expect(page.locator(".group").locator(".text, pre")).to_have_text(["Question 2", "Answer 1.2.0", ERRORS[2]])
    page.go_back()
    page.get_by_role("link", name="train row 4 at step 1").click()
    expect(page.locator(".group .text")).to_have_text(["Question 4", "No answer was recorded."])


def test_in_a_run_of_the_first_release_it_shows_the_error_and_says_that_there_is_no_more(page, root):
    make(root / "broken long ago", is_old=True)
    page.goto("/#run=broken long ago&tab=Failures")
    page.get_by_role("link", name="train row 2 at step 1").click()
    expect(page.locator(".group > header span")).to_have_text(["row 2", "failed"])
    expect(page.locator(".group pre")).to_have_text(ERRORS[2])
    expect(page.locator(".group")).to_contain_text("This run did not record the task's prompt or its answers.")
