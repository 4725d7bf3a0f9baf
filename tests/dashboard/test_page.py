"""The page, in a real Chromium."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import project
from tests.dashboard import folders
from tests.dashboard.folders import turn
from tests.waiting import unavailable, until

# Chromium looks up its maker's hosts whenever it starts, and Playwright keeps an event loop running.
pytestmark = pytest.mark.isolated

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> **a** &amp;"
CALL = '{"name": "add", "arguments": {"a": 1}}'
RESULT = "<|im_end|>\n<|im_start|>user\n<tool_response>3</tool_response><|im_end|>\n<|im_start|>assistant\n"
HELD_REWARD = """
import pathlib, time

def score(response, answer):
    while answer.isdecimal() and (pathlib.Path(__file__).parent / "hold").exists():
        time.sleep(0.05)
    return 1 / (answer != "3") * len(response)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    first = folders.make(root / "first", steps=4)
    episode = [
        turn(5, 1, 0, response=f"<tool_call>{CALL}</tool_call>", reward=None),
        turn(5, 1, 0, turn=1, continues=True, prompt=RESULT, response="It is 3.", ending="done"),
        turn(5, 1, 1, response=MARKUP, finish_reason="length", error=MARKUP),
    ]
    folders.add_step(first, 5, episode)
    folders.fail(first, 5, 2), folders.fail(first, 5, 3)
    second = folders.make(
        root / "second <i>", steps=2, seed=7, **(figures := {"rollout/truncated": 0.9, "reward/mean": 0.77})
    )
    parts = {"reasoning_content": MARKUP, "content": "Adding.", "tool_calls": f"[{CALL}]"}
    folders.add_step(second, 3, [turn(3, 0, 0, response="[THINK]...", **parts)], **figures)
    return root


@pytest.fixture(scope="module")
def browser(root):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs Chromium")
    expect.set_options(timeout=30_000)
    with folders.serving(root) as url, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium), url


@pytest.fixture
def page(browser):
    chromium, url = browser
    page, errors = chromium.new_page(base_url=url, viewport={"width": 1300, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    yield page
    page.close()
    assert errors == []


def test_runs_are_compared_curve_by_curve_and_key_by_key(page):
    page.goto("/#run=first")
    titles = ["Reward", "KL to the starting model", "Entropy", "Tokens in an answer", "Log-probability gap"]
    expect(page.locator("figcaption")).to_contain_text(titles)
    page.get_by_label("Compare with second <i>").check()
    reward = page.locator("figure").first
    expect(reward.locator(".readout span")).to_have_text(["step 5", "0.5", "0.77 at 3"])
    expect(reward.locator("polyline")).to_have_count(2)
    page.get_by_role("link", name="Config").click()
    expect(page.locator("section", has_text="What differs").locator("td")).to_have_text(["train.seed", "0", "7"])


def test_a_curve_leads_to_a_step_s_groups_and_a_group_to_its_task_s_history(page):
    page.goto("/#run=first")
    page.get_by_role("img", name="Reward", exact=True).click(position={"x": 45, "y": 60})
    expect(page.locator(".group > header b")).to_have_text(["Step 1"] * 6)
    group = page.locator(".group").nth(1)
    expect(group.locator(".rollout header")).to_contain_text(["reward 0.1advantage +1", "reward 0advantage -1"])
    better, worse = (each.bounding_box() for each in group.locator(".rollout").all())
    assert better["y"] == worse["y"] and better["x"] < worse["x"]
    group.get_by_role("link", name="Follow this task").click()
    expect(page.locator(".group > header b")).to_have_text([f"Step {step}" for step in range(1, 6)])
    expect(page.get_by_role("img", name="This task's mean reward").locator("circle")).to_have_count(5)


def test_groups_are_paged_searched_and_filtered(page):
    page.goto("/#run=first&tab=Rollouts")
    expect(page.locator(".group")).to_have_count(10)
    page.get_by_role("button", name="More").click()
    expect(page.locator(".group")).to_have_count(20)
    page.get_by_label("Search").fill("answer 3.4")
    page.keyboard.press("Enter")
    expect(page.locator(".group mark")).to_have_text(["Answer 3.4"] * 2)
    page.get_by_label("Groups").select_option("no_spread")
    expect(page.get_by_text("No group matches.")).to_be_visible()
    page.go_back()
    expect(page.locator(".group")).to_have_count(1)


def test_a_conversation_shows_its_tool_calls_and_what_the_model_wrote_stays_text(page):
    page.goto("/#run=first&tab=Rollouts&step=5")
    expect(page.locator(".block")).to_have_text([f"tool call{CALL}", "tool result3"])
    expect(page.locator(".rollout").first.locator(".text, pre")).to_have_text([MARKUP, MARKUP])
    assert (page.locator("main img, main script, aside i").count(), page.title()) == (0, "first · Tidemill")


def test_a_reply_in_any_format_shows_the_parts_that_the_run_has_parsed(page):
    page.goto("/#run=second <i>&tab=Rollouts&step=3")
    expect(page.locator(".block")).to_have_text([f"thinking{MARKUP}", f"tool call{CALL}"])
    expect(page.locator(".sampled")).to_contain_text("Adding.")


def test_time_failures_and_warnings_are_shown(page):
    page.goto("/#run=first&tab=Time")
    expect(page.locator("tr", has_text="Training").locator("td")).to_have_text(["Training", "12.5 s", "62.5%"])
    page.get_by_role("link", name="Failures").click()
    expect(page.locator("h3")).to_have_text("2 tasks failed: KeyError: <b>gold</b>")
    expect(page.locator("pre")).to_have_text(folders.TRACEBACK)
    expect(page.locator(".warning")).to_have_count(0)
    page.get_by_role("link", name="second <i>").click()
    expect(page.locator(".warning")).to_contain_text("Most answers are cut off: 90%")


def test_a_real_run_shows_when_it_starts_and_is_followed_to_its_end(page, root, tmp_path, model_folder):
    config = project.make(tmp_path, model_folder, reward=HELD_REWARD)
    (tmp_path / "hold").touch()
    page.goto("/")
    with subprocess.Popen([*project.TIDEMILL, "train", config, "--out", root / "real"]) as run:
        try:
            page.get_by_role("link", name="real live").click(timeout=120_000)
            page.get_by_role("link", name="Cluster").click()
            expect(page.locator("h3")).to_contain_text(
                ["Resources", "Nodes", "Ranks and engines", "Runners"], timeout=120_000
            )
            expect(page.get_by_text("1 of 1 units alive")).to_be_visible()
            page.get_by_role("link", name="Curves").click()
            (tmp_path / "hold").unlink()
            expect(page.locator("figure").first.locator("circle")).to_have_count(4, timeout=120_000)
            assert until(lambda: run.poll() is not None) and run.returncode == 0
        finally:
            run.kill()
    expect(page.get_by_role("link", name="real finished 4 / 4")).to_be_visible()
    page.get_by_role("link", name="Failures").click()
    expect(page.locator("pre")).to_contain_text('reward.py", line 7, in score')
    page.get_by_role("link", name="Rollouts", exact=True).click()
    page.get_by_label("Tasks").select_option("eval")
    expect(page.locator(".group")).to_contain_text(["held out 0", "held out 1"] * 3)
