"""Which columns are a row's prompt and answer, and what is said when that can't be told."""

import json

import pytest

from tests.data.files import read
from tidemill import TidemillError

ASKED, SAID = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
VERL = {
    "data_source": "sums",
    "prompt": [ASKED],
    "reward_model": {"style": "rule", "ground_truth": "007"},
    "extra_info": {"answer": "At length.", "index": 0},
}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "q", "answer": "007"}, "q", "007"),
        ({" Problem": "q", "SOLUTION ": "a"}, "q", "a"),
        ({"problem": "q", "solution": "At length.", "answer": 4}, "q", 4),
        ({"prompt": "p", "question": "q", "Ground Truth": "a"}, "p", "a"),
        ({"messages": [ASKED, SAID]}, [ASKED], "a"),
        (VERL, [ASKED], "007"),
    ],
)
def test_the_usual_layouts_need_no_option(tmp_path, row, prompt, answer):
    (read_row,) = read(tmp_path, lines(row)).rows
    assert (read_row["prompt"], read_row["answer"]) == (prompt, answer)


def test_a_column_that_stands_in_is_still_there_under_its_own_name(tmp_path):
    assert read(tmp_path, lines(VERL)).rows == [VERL | {"answer": "007"}]
    assert read(tmp_path, lines(VERL), answer_column="extra_info.answer").rows[0]["answer"] == "At length."


def test_a_typed_name_is_one_that_a_function_can_take(tmp_path):
    row = {"Prompt": "q", "Order Number": 1, "testCases": 2, "N": 3, "user id": 4}
    tasks = read(tmp_path, lines(row), wanted=["prompt", "User_ID"])
    assert tasks.rows == [{"prompt": "q", "order_number": 1, "testCases": 2, "N": 3, "User_ID": 4}]


def test_an_environment_is_given_no_prompt_that_it_has_not_asked_for(tmp_path):
    assert read(tmp_path, lines({"question": "q"}), wanted=[]).rows == [{"question": "q"}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": 5}, "must be text"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": [{"role": "user"}]}, '"role" and "content"'),
        ({"question": "a", "problem": "b"}, '"question" and "problem" may each be the prompt: set data.prompt_column'),
        ({"prompt": "a", "Answer": 1, "ANSWER": 2}, '"Answer" and "ANSWER" may each be the answer'),
    ],
)
def test_a_row_that_cannot_be_asked_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(TidemillError, match=f"tasks.jsonl, line 3: .*{cause}"):
        read(tmp_path, lines({"prompt": "fine"}) + "\n" + lines(row))


def test_a_wrong_column_is_refused_with_the_fix(tmp_path):
    content = lines({"request": "q", "answer": "a"})
    with pytest.raises(TidemillError) as refusal:
        read(tmp_path, content).require("prompt")
    assert str(refusal.value).endswith(
        'line 1: no column "prompt". The columns are "request" and "answer": set data.prompt_column = "request".'
    )
    system = {"role": "system", "content": "s"}
    assert read(tmp_path, content, prompt_column="request", messages=[system]).chat(0) == [system, ASKED]


def test_a_note_under_a_table_is_not_taken_for_a_task(tmp_path):
    with pytest.raises(TidemillError, match='line 4: "answer" is missing'):
        read(tmp_path, "prompt,answer\nq,a\n\nExported on Monday\n", "a.csv").require("answer")


def test_rows_are_shared_if_their_prompts_are(tmp_path):
    train = read(tmp_path, lines({"prompt": "q", "answer": 1}, {"prompt": "other"}))
    held_out = read(tmp_path, lines({"prompt": "new"}, {"prompt": [ASKED]}, {"prompt": "q ", "answer": 2}))
    assert held_out.shared_with(train) == [1, 2]
