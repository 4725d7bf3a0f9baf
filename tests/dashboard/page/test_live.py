"""A real run, from its start to its end."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests import project
from tests.dashboard import folders
from tests.dashboard.page.reading import readout, tab
from tests.waiting import until

pytestmark = pytest.mark.isolated

LONG_MS = 120_000


def test_a_real_run_shows_when_it_starts_and_is_followed_to_its_end(page, root, tmp_path, model_folder):
    config = folders.held_project(tmp_path, model_folder)
    settings = [f"--set=train.{each}" for each in ("steps=8", "patience=2", "keep_best=true")]
    page.goto("/")
    with subprocess.Popen([*project.TIDEMILL, "train", config, *settings, "--out", root / "real"]) as run:
        try:
            page.get_by_role("link", name="real live").click(timeout=LONG_MS)
            tab(page, "Cluster").click()
            titles = ["Resources", "Nodes", "Ranks and engines", "Runners"]
            expect(page.locator("h3")).to_contain_text(titles, timeout=LONG_MS)
            expect(page.get_by_text("1 of 1 units alive")).to_be_visible()
            tab(page, "Curves").click()
            (tmp_path / "hold").unlink()
            expect(readout(page, "Reward").first).to_have_text("step 4", timeout=LONG_MS)
            assert until(lambda: run.poll() is not None) and run.returncode == 0
        finally:
            run.kill()
    expect(page.get_by_role("link", name="real finished 4 / 8")).to_be_visible()
    expect(page.locator("main > header")).to_contain_text("stopped early at step 4 · best checkpoint at step 2")
    tab(page, "Cluster").click()
    expect(page.get_by_text("are shown while the run goes")).to_be_visible()
    tab(page, "Held out").click()
    expect(page.locator(".verdict")).to_contain_text("on 2 tasks")

    tab(page, "Failures").click()
    expect(page.locator("h3")).to_contain_text("failed: ZeroDivisionError: division by zero")
    page.get_by_role("link", name="train row 3").first.click()
    expect(page.locator(".group > .message .text")).to_have_text("task 3")
    expect(page.locator(".group .sampled")).to_have_count(4)
    expect(page.locator(".group pre").first).to_contain_text('reward.py", line 7, in score')
