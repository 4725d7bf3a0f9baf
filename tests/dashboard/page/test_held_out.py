"""The held-out tasks that were won and lost between two evaluations."""

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tidemill.run.evaluation.accuracy import compare

pytestmark = pytest.mark.isolated


def rows(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title)).locator(".task > summary")


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "of the first release"])
def test_tasks_are_won_lost_or_failed_and_each_opens_to_both_answers(page, root, is_old):
    folder = folders.make(root / f"evaluated-{is_old}", steps=0)
    for step, rewards in [(0, [0, 0, 1, 1, 1]), (10, [0, 0, 0, 1, 1]), (20, [0.5, 1, 0, 1, None])]:
        folders.add_evaluation(folder, step, rewards, is_old)
    page.goto(f"/#run={folder.path.name}&tab=Held out")
    verdict = page.locator(".verdict")
    _, low, high = compare(*(dict(enumerate(zip(each))) for each in ([0, 0, 1, 1], [0.5, 1, 0, 1]))).difference
    expect(verdict).to_contain_text(f"by +0.125 (95% interval {low:+.3g} to {high:+.3g}) on 4 tasks: 2 won, 1 lost.")
    expect(verdict).to_contain_text("That may be chance. It leaves out 1 task without a score.")
    expect(rows(page, "Won")).to_have_text(["row 10 → 1Question 1", "row 00 → 0.5Question 0"])
    expect(rows(page, "Lost")).to_have_text(["row 21 → 0Question 2"])
    expect(rows(page, "Without a score")).to_have_text(["row 41 → failedQuestion 4"])

    rows(page, "Lost").click()
    expect(page.locator(".sampled")).to_have_count(2)  # they move what is below
    rows(page, "Without a score").click()
    page.reload()
    expect(page.locator(".task").nth(2).locator(".sampled")).to_have_text(["Answer 0.2.0", "Answer 20.2.0"])
    expect(page.locator(".task pre")).to_contain_text("OSError: no database")

    page.get_by_label("From step").select_option("10")
    expect(verdict).to_contain_text("2 won, 0 lost")


def test_many_tasks_come_a_page_at_a_time(page, root):
    folder = folders.make(root / "many held out", steps=0)
    for step in (0, 1):
        folders.add_evaluation(folder, step, [step] * 25)
    page.goto("/#run=many held out&tab=Held out")
    expect(rows(page, "Won: 25 tasks")).to_have_count(20)
    expect(page.locator(".verdict")).not_to_contain_text("chance")
    page.get_by_role("button", name="Next").click()
    expect(rows(page, "Won").locator(".name")).to_have_text([f"row {row}" for row in range(20, 25)])


def test_an_evaluation_that_is_not_there_is_named_and_no_other_is_shown(page, root):
    folders.add_evaluation(folders.make(root / "evaluated once", steps=0), 0, [1])
    page.goto("/#run=evaluated once&tab=Held out")
    expect(page.get_by_text("the run has had one")).to_be_visible()
    page.goto("/#run=evaluated once&tab=Held out&after=30")
    expect(page.get_by_role("alert")).to_contain_text("The run has no evaluation at step 30.")
