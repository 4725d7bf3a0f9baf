"""How a rollout is shown."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.chat import families
from tests.chat.test_families import episode
from tests.dashboard import folders
from tests.dashboard.folders import turn
from tests.dashboard.page.reading import headers, tab
from tests.workflows.local import Parrot, play
from tidemill.rollout.runner.rows import summaries
from tidemill.run.batches.batch import Batch, Group
from tidemill.run.folder.record import record

pytestmark = pytest.mark.isolated

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> **a** &amp;"


def played(coroutine):
    with ThreadPoolExecutor() as threads:  # this one has Playwright's event loop
        return threads.submit(asyncio.run, coroutine).result()


def record_episodes(path, episodes):
    """As a run does, with each episode as a row of one step."""
    status = SimpleNamespace(ok=True, dropped=False, attempts=1, timeouts=0, interruptions=0)
    groups = [Group(f"train/{row}", row, "", row, "", status, summaries(each)) for row, each in enumerate(episodes)]
    record(folders.make(path, steps=0), Batch(1, "train", groups, True, 60, 0))


class Paying:
    def reset(self, row):
        self.steps = 0
        return "Begin."

    def step(self, action):
        self.steps += 1
        return f"Seen {self.steps}.", [0.375, -0.1, 0.5][self.steps - 1], self.steps == 3, {"room": f"r{self.steps}"}


def test_each_turn_has_its_number_its_reward_its_info_and_its_observation(page, root, tmp_path):
    model = Parrot(families.save(tmp_path, "qwen3"), "<think>Left?</think>North")
    record_episodes(root / "paying", [played(play(model, environment=Paying))])
    page.goto("/#run=paying&tab=Rollouts")
    expect(page.locator(".rollout > header b")).to_have_text("reward 0.775")
    expect(page.locator(".turn h4")).to_have_text(["Turn 1reward 0.375", "Turn 2reward -0.1", "Turn 3reward 0.5"])
    expect(page.locator(".turn .observation .text")).to_have_text(["Seen 1.", "Seen 2.", "Seen 3."])
    expect(page.locator(".turn .info .text")).to_have_text([f'room="r{number}"' for number in (1, 2, 3)])
    expect(page.locator(".role")).to_have_text(["user", *["model", "observation", "info"] * 3])

    expect(page.get_by_text("Left?")).to_have_count(0)
    page.get_by_text("thinking, 5 characters").nth(1).click()
    expect(page.locator(".turn").nth(1).get_by_text("Left?")).to_be_visible()
    page.get_by_label("Text").select_option("1")
    expect(page.locator(".sampled .text")).to_have_text(["<think>Left?</think>North"] * 3)


def test_every_chat_format_shows_its_thinking_folded_and_each_call_beside_its_result(page, root, tmp_path_factory):
    episodes = [played(episode(name, tmp_path_factory))[1] for name in families.QUICK]
    assert {families.family_of(name).format for name in families.QUICK} == families.CALLS.keys()
    record_episodes(root / "formats", episodes)
    page.goto("/#run=formats&tab=Rollouts")
    for shown in range(10, len(episodes), 10):
        expect(headers(page)).to_have_count(shown)
        page.get_by_role("button", name="More").click()
    expect(headers(page)).to_have_count(len(episodes))

    call = ["call", 'tide(port="007", days=3, exact=false, kinds=["high"])', "result", "At 06:10."]
    answer = ["Early.", "observation", "And tomorrow?"]
    for name, turns, text in zip(families.QUICK, episodes, page.locator(".group").all_inner_texts(), strict=True):
        expected = ["user", "High tide?", "reward 2", "done"]
        for number, (each, parts) in enumerate(zip(turns, [call, call, answer, answer], strict=True), 1):
            folded = [f"thinking, {len(families.THOUGHT)} characters"] * bool(each.message["reasoning_content"])
            expected += [f"Turn {number}", *["reward 1"] * (parts is answer), "model", *folded, *parts]
        lines = text.partition("Follow this task\n")[2].splitlines()
        assert [line for line in lines if not line.endswith(" tokens")] == expected, name
    asked, result = (each.bounding_box() for each in page.locator(".call").first.locator(".block").all())
    assert asked["y"] == result["y"] and asked["x"] < result["x"]


def test_a_wide_result_goes_below_its_call_and_keeps_its_lines(page, root):
    call, table = {"id": "a", "name": "sql", "arguments": {"query": "SELECT * FROM orders"}}, "column | " * 5
    ending = {"tool_calls": [call], "final_observation": [folders.said("tool", table)], "response_tokens": 99}
    folders.add_step(folders.make(root / "wide", steps=0), 1, [turn(1, 0, rollout, **ending) for rollout in (0, 1)])
    page.goto("/#run=wide&tab=Rollouts")
    asked, result = (page.locator(each).first.bounding_box() for each in (".asked", ".result"))
    assert (asked["x"], asked["height"]) == (result["x"], result["height"])


def test_a_supervised_run_leads_with_its_loss_and_shows_no_advantage(page, root):
    folder = folders.make(root / "supervised", steps=0, algorithm="sft")
    folders.add_step(folder, 1, [turn(1, 0, 0, reward=None, advantage=1.0)], **{"train/loss": 2.0})
    page.goto("/#run=supervised")
    expect(page.locator("figcaption").first).to_contain_text("Loss")
    tab(page, "Rollouts").click()
    expect(page.locator(".rollout > header > *")).to_have_text(["no reward", "3 tokens"])


def test_a_stored_run_opens(page, root):
    shutil.copytree(Path(__file__).parents[2] / "run/stored/format-1/run", root / "stored")
    page.goto("/#run=stored&tab=Rollouts")
    expect(headers(page)).to_have_text(["Step 2", "Step 2", "Step 1", "Step 1"])
    expect(page.locator(".group").nth(2)).to_contain_text("task 5")
    expect(page.locator(".group").nth(2).locator(".sampled").first).to_contain_text("hello")
    tab(page, "Held out").click()
    expect(page.locator(".verdict")).to_contain_text("changed by +0.167")


def test_an_episode_of_the_first_release_is_read_from_its_template(page, root):
    result = "<|im_end|>\n<|im_start|>user\n<tool_response>3</tool_response><|im_end|>\n<|im_start|>assistant\n"
    turns = [
        turn(2, 1, 0, response='<think>Add.</think><tool_call>{"name": "add"}</tool_call>', reward=None),
        turn(2, 1, 0, turn=1, continues=True, prompt=result, response="It is 3.", ending="done"),
    ]
    folders.add_step(folders.make(root / "mixed", steps=1), 2, turns, is_old=True)
    page.goto("/#run=mixed&tab=Rollouts")
    expect(headers(page)).to_have_text(["Step 2", *["Step 1"] * 6])
    texts = ["Question 1", 'thinking, 4 characterscall{"name": "add"}result3', "It is 3."]
    expect(page.locator(".group").first.locator(".text")).to_have_text(texts)


def test_what_a_model_or_a_user_wrote_stays_text(page, root):
    chat = [folders.said("user", MARKUP)]
    parts = {"reasoning_content": MARKUP, "tool_calls": [{"name": MARKUP}], "info": {MARKUP: 1}, "error": MARKUP}
    everywhere = turn(1, 0, 0, response=MARKUP, messages=chat, final_observation=chat, **parts)
    folders.add_step(folders.make(root / "markup", steps=0), 1, [everywhere])
    page.goto("/#run=markup&tab=Rollouts&search=<img")
    expect(page.locator("mark")).to_have_text(["<img"] * 7)
    assert page.locator(".group").inner_text().count(MARKUP) == 7
    assert (page.locator("main img, main script, aside i").count(), page.title()) == (0, "markup · Tidemill")
