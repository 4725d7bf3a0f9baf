"""The puzzles and the reward of the recipe `qwen3-4b-lora`."""

from itertools import islice

import pytest

from tests.chat import families
from tests.workflows.local import Parrot, play
from tidemill import recipes
from tidemill.core.user_code import load_object

FOLDER = recipes.folder("qwen3-4b-lora")
score, puzzles = load_object(f"{FOLDER}/countdown.py:score"), load_object(f"{FOLDER}/make_puzzles.py:puzzles")


def reward(content, numbers=(2, 3, 3, 8), target=24):
    return score(content, {"content": content}, list(numbers), target)["reward"]


@pytest.mark.parametrize(
    "expression",
    [
        "8 * 3 * (3 - 2)",
        "\n8*3/(3-2)\n",
        "(-2 + 3) * 3 * 8 = 24",
        "8*3*(3-2)=24",
        "8 \N{MULTIPLICATION SIGN} 3 \N{DIVISION SIGN} (3 \N{MINUS SIGN} 2)",
        "8 / ((3 - 2) / 3)",
    ],
)
def test_any_right_expression_scores_1(expression):
    assert reward(f"So: <answer>{expression}</answer>") == 1


def test_arithmetic_is_exact():
    assert 8 / (3 - 8 / 3) != 24 and reward("<answer>8 / (3 - 8 / 3)</answer>", numbers=[3, 3, 8, 8]) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "8 + 3 + 3 + 2",
        "8 + 3 + 3 + 2 = 24",
        "24",
        "8 * 3",
        "8 * 3 * (3 - 2) * (3 - 2)",
        "32 - 8 + 0 * 3",
        "8 * 3 // (3 - 2)",
        "8 * 3 ** (3 - 2)",
        "8 ** 3 ** 3 ** 2",
        "8 * 2 / (3 - 3)",
        "8 * 3 (3 - 2)",
        "8 * 3 * (3 - 2",
        "8 * 3 * (3 - 2) or 1",
        "__import__('os').abort()",
        "(" * 90 + "8 3 3 2" + ")" * 90,
        "9" * 5000,
        "",
    ],
    ids=lambda expression: expression[:24],
)
def test_anything_else_scores_0(expression):
    assert reward(f"<answer>{expression}</answer>") == 0


def test_only_the_last_answer_counts():
    right, wrong = "<answer>8 * 3 * (3 - 2)</answer>", "<answer>8 + 3 + 3 + 2</answer>"
    assert (reward(wrong + right), reward(right + wrong), reward("8 * 3 * (3 - 2)")) == (1, 0, 0)


@pytest.mark.parametrize(
    ("reply", "expected"), [("<think>Hm.</think>{}", 1), ("<think>{}</think>", 0), ("<think>{}", 0)]
)
async def test_an_answer_within_the_thinking_does_not_count(tmp_path, reply, expected):
    row = next(puzzles(0))
    model = Parrot(families.save(tmp_path, "qwen3"), reply.format(f"<answer>{row['solution']}</answer>"))
    (turn,) = await play(model, row, reward=f"{FOLDER}/countdown.py:score")
    assert turn.reward == expected


def test_each_puzzle_is_new_and_has_a_solution():
    rows = list(islice(puzzles(0), 500))
    assert len({tuple(row["numbers"]) for row in rows}) == 500 and {len(row["numbers"]) for row in rows} == {4, 5, 6}
    for row in rows:
        assert f"Make {row['target']} from the numbers {str(row['numbers'])[1:-1]}." in row["prompt"]
        assert eval(row["solution"]) == row["target"]
        assert reward(f"<answer>{row['solution']}</answer>", row["numbers"], row["target"]) == 1
