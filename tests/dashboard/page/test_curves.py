"""The charts: what they say, and what they open."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard import folders
from tests.dashboard.folders import turn
from tests.dashboard.page.reading import COLOURS, chart, expect_step, headers, pixels, readout, tab

pytestmark = pytest.mark.isolated


def test_runs_are_compared_curve_by_curve_and_key_by_key(page):
    page.goto("/#run=first")
    titles = ["Reward", "KL to the starting model", "Entropy", "Tokens in an answer", "Log-probability gap"]
    expect(page.locator("figcaption")).to_contain_text(titles)
    page.get_by_label("Compare with second <i>").check()
    expect(readout(page, "Reward")).to_have_text(["step 5", "0.5", "0.77 at 3"])
    tab(page, "Config").click()
    expect(page.locator("section", has_text="What differs").locator("td")).to_have_text(["train.seed", "0", "7"])


def test_a_click_opens_the_run_whose_curve_it_is_on(page):
    page.goto("/#run=first&with=second <i>")
    for colour, step, run, other in zip(COLOURS, (5, 3), ("first", "second <i>"), ("second <i>", "first"), strict=True):
        expect(readout(page, "Reward")).to_have_count(3)
        chart(page, "Reward").click(position=max(pixels(chart(page, "Reward"), colour), key=lambda each: each["x"]))
        expect_step(page, step, run)
        expect(page.get_by_label(f"Compare with {other}")).to_be_checked()
        page.go_back()


@pytest.mark.parametrize("height", [0, 0.7], ids=["at its tip", "on its way down"])
def test_a_dip_in_a_long_run_opens_its_own_step_and_leads_to_the_next(page, root, height):
    folder = folders.make(root / f"long-{height}", steps=0)
    rewards = {step: 0.8 + step % 7 / 100 for step in range(1, 5001)} | {700: 0.1}
    folder.metrics.append({"step": step, "reward/mean": reward, "time/step": 1} for step, reward in rewards.items())
    for step in range(698, 703):
        folders.add_rollouts(folder, [turn(step, row, 0) for row in range(6)])
    page.goto(f"/#run={folder.path.name}")
    top, *_, tip = pixels(chart(page, "Reward"), COLOURS[0])
    chart(page, "Reward").click(position={"x": tip["x"] + 1, "y": tip["y"] + height * (top["y"] - tip["y"])})
    expect_step(page, 700, folder.path.name)
    for name, step in [("Next step", 701), ("Previous step", 700), ("Previous step", 699)]:
        expect(page.get_by_role("button", name=name)).to_contain_text(str(step))
        page.get_by_role("button", name=name).click()
        expect_step(page, step, folder.path.name)
    tab(page, "Time").click()
    expect(page.locator("figcaption")).to_contain_text("means of neighbouring steps")


def test_a_held_out_score_says_how_many_tasks_failed_and_opens_its_evaluation(page, root):
    folder = folders.make(root / "half failed", steps=0)
    for step, rewards in [(0, [0, 0, 1, 0]), (10, [1, None, None, 1]), (20, [1, 0, 1, 0])]:
        folders.add_evaluation(folder, step, rewards)
    page.goto("/#run=half failed")
    expect(readout(page, "Held-out reward")).to_have_text(["step 20", "0.5"])
    expect(page.get_by_text("A ringed point leaves out some tasks")).to_be_visible()
    ring = pixels(plot := chart(page, "Held-out reward"), (185, 50, 50))[0]
    plot.hover(position=ring)
    expect(readout(page, "Held-out reward")).to_have_text(["step 10", "1 (2 of 4 tasks failed)"])
    plot.click(position=ring)
    expect(page.locator(".group > header .error")).to_have_text(["failed"] * 2)
    expect(page.get_by_role("button", name="Next step")).to_contain_text("Step 20")


def test_a_followed_task_s_chart_has_every_step_however_few_groups_are_listed(page, root):
    folder = folders.make(root / "followed", steps=0)
    for step in range(1, 71):
        folders.add_step(folder, step, [turn(step, 1, 0), turn(step, 1, 1)])
    page.goto("/#run=followed&tab=Rollouts")
    page.get_by_role("link", name="Follow this task").first.click()
    expect(readout(page, "This task's mean reward")).to_have_text(["step 70", "3.5"])
    expect(headers(page)).to_have_text([f"Step {step}" for step in range(1, 11)])
    chart(page, "This task's mean reward").press("Enter")
    expect(headers(page)).to_have_text(["Step 70"])


def test_smoothing_and_the_metric_filter_are_in_the_address(page):
    page.goto("/#run=first")
    page.get_by_label("Smoothing").fill("0.25")
    page.get_by_text("All other metrics").click()
    page.get_by_label("Metrics to show").press_sequentially("time/p")
    tab(page, "Time").click()
    tab(page, "Curves").click()
    expect(page).to_have_url(re.compile("smoothing=0.25&metrics=time%2Fp&tab=Curves"))
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    expect(page.get_by_label("Smoothing")).to_have_value("0.25")
    expect(page.locator("details figcaption")).to_have_text(["time/publish"])


def test_the_time_of_each_stage_and_the_warnings_are_shown(page):
    page.goto("/#run=first&tab=Time")
    expect(page.locator("tr", has_text="Training").locator("td")).to_have_text(["Training", "12.5 s", "62.5%"])
    stages = ["step 5", "Sampling 1", "Training 2.5", "Sending weights 0", "Recording 0.5"]
    expect(readout(page, "Seconds in a step")).to_have_text(stages)
    expect(page.locator(".warning")).to_have_count(0)
    page.get_by_role("link", name="second <i>").click()
    expect(page.locator(".warning")).to_contain_text("Most answers are cut off: 90%")
