"""From rows to turns, where the rows leave something to be worked out."""

import pytest

from tests.dashboard.folders import said, template, turn
from tidemill.dashboard.transcripts import group_of


def turns_of(*rows):
    return group_of([turn(1, 0, 0, turn=number, **row) for number, row in enumerate(rows)]).runs[0].turns


def contents(messages):
    return [message.content for message in messages]


@pytest.mark.parametrize(("ids", "results"), [("ba", ["2", "1"]), ("xy", ["1", "2"]), ("b", [None, "1"])])
def test_a_result_goes_to_the_call_with_its_id_or_else_in_order(ids, results):
    calls = [{"id": name, "name": name, "arguments": {"n": 2**70}} for name in "ab"]
    answers = [said("tool", str(number), tool_call_id=name) for number, name in enumerate(ids, 1)]
    first, _ = turns_of({"tool_calls": calls}, {"messages": answers})
    assert [(call.text, call.result) for call in first.reply.calls] == [
        (f"{name}(n={2**70})", result) for name, result in zip("ab", results, strict=True)
    ]
    assert first.observations == []


@pytest.mark.parametrize(
    ("added", "prompt", "is_new"),
    [
        ("Colder.", "Question 0 Answer Colder.", False),
        ("Question 0", "Question 0 Answer Question 0", False),
        ("Sum it up.", "Sum it up.", True),
        ("Question 0", "Question 0", True),
    ],
)
def test_a_new_chat_is_told_from_one_that_its_template_has_rewritten(added, prompt, is_new):
    first, second = turns_of({}, {"messages": [said("user", added)], "prompt": template(prompt)})
    assert [contents(first.observations), contents(second.prompt)] == ([[], [added]] if is_new else [[added], []])


def test_without_its_messages_a_rewritten_chat_still_shows_only_what_is_new():
    prompt = template("Question 0") + "Answer<|im_end|>\n<|im_start|>user\nColder.<|im_end|>\n<|im_start|>assistant\n"
    first, second = turns_of({"messages": None}, {"messages": None, "prompt": prompt})
    assert (contents(first.prompt), contents(first.observations)) == (["Be brief.", "Question 0"], ["Colder."])
    assert second.prompt == []


@pytest.mark.parametrize(("given", "shown"), [([None, 1.0], [None, None]), ([0.5, 1.0], [0.5, 1.0])])
def test_a_workflow_s_own_rewards_are_its_turns_but_a_total_is_no_turn_s(given, shown):
    assert [each.reward for each in turns_of(*({"reward": reward} for reward in given))] == shown
