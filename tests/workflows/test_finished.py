import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tidemill import EID, Experience
from tidemill.core.scores import Completion
from tidemill.rollout.runner.rows import to_columns
from tidemill.workflows.finished import FinishedEpisodes, decode, encode

ids = st.lists(st.integers(0, 2**20), min_size=1, max_size=4)


def turn(prompt, reply, number=0, **more):
    texts = {"prompt_text": "".join(f"<{each}é>" for each in prompt), "response_text": str(reply)}
    sampled = {"logprobs": torch.rand(len(reply)), "versions": torch.arange(len(reply), dtype=torch.int32) - 1}
    return Experience(
        tokens=torch.tensor(prompt + reply),
        prompt_length=len(prompt),
        eid=EID(run=3, step=number),
        **texts | sampled | more,
    )


@given(st.lists(st.tuples(st.booleans(), ids, ids), min_size=1, max_size=4), st.none() | st.floats(-1e9, 1e9))
def test_an_episode_comes_back_with_the_same_rows_and_answer(steps, reward):
    turns, before = [], []
    for number, (continues, observation, reply) in enumerate(steps):
        prompt = before * continues + observation
        extras = {"info": {"step_info": {"a": [1.5]}}, "metrics": {"m": 2.0}, "_allowed": [(b"\0", [len(prompt)])]}
        turns.append(turn(prompt, reply, number, reward=reward, temperature=0.7, **extras))
        before = prompt + reply
    answer = Completion("text", None, {"role": "assistant", "content": "text", "tool_calls": []})

    again, its_answer = decode(encode((turns, answer)), 3)

    def plain(experiences):
        columns = to_columns(experiences)
        columns["allowed"] = [[*map(list, its)] for its in columns["allowed"]]
        return {
            name: [each.tolist() if torch.is_tensor(each) else each for each in its] for name, its in columns.items()
        }

    assert plain(again) == plain(turns) and its_answer == answer


def test_its_size_is_linear_in_its_tokens():
    turns = [
        turn(list(range(100 * number + 90)), list(range(100 * number + 90, 100 * number + 100))) for number in range(50)
    ]
    assert len(encode((turns, None))) < 30 * 5000


@pytest.mark.parametrize(
    ("info", "answer", "seconds", "is_kept"),
    [
        ({}, Completion("a"), 10, True),
        ({}, None, 0.1, False),
        ({"error": "Traceback"}, None, 10, False),
        ({"thing": object()}, None, 10, False),
        ({}, Completion("a", folder="work"), 10, False),
        ({}, Completion("a", environment=object()), 10, False),
    ],
)
def test_only_a_slow_and_sound_episode_of_plain_values_is_kept(info, answer, seconds, is_kept):
    sent = []
    FinishedEpisodes({}, sent.append).keep(3, ([turn([1], [2, 3, 4], info=info)], answer), seconds)
    assert [(each.rollout, each.versions) for each in sent] == [(3, (0, 1))] * is_kept
