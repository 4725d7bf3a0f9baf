"""Rows, functions and a callback from a program or a notebook."""

import re
import threading
from argparse import Namespace
from collections import deque
from copy import deepcopy
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from string import Template
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest

import tidemill
from tests import project
from tidemill import evaluate
from tidemill.core.errors import InputError, UserCodeError
from tidemill.run.config.file import load_config
from tidemill.run.folder.code_digest import digest_code
from tidemill.run.inputs.read import read_inputs

ROWS = [{"prompt": f"task {row}", "answer": str(row)} for row in range(6)]
HELD_OUT = [{"prompt": f"held out {row}", "answer": f"e{row}"} for row in range(2)]


def sections(model, train=ROWS, held_out=HELD_OUT, reward=None, most=6):
    """As the usual project."""
    return {
        "model": {"name": model, "device": "cpu", "threads": 1},
        "data": {"train": train, "eval": held_out},
        "reward": {"name": reward or (lambda response: {"letters": sum(map(str.isalpha, response)) / most})},
        "rollout": {"group_size": 4, "max_new_tokens": 6},
        "train": {"steps": 4, "tasks_per_step": 2, "learning_rate": 1e-3, "eval_every": 2},
    }


def rows_read(rows):
    return read_inputs(sections("any", rows, None, "exact_match")).sources[0].train


def test_a_list_and_a_dataset_are_read_as_a_file_of_the_same_rows_is(tmp_path):
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "!", "name": "a"},
        {"role": "user", "content": "?"},
    ]
    rows = [{"Question": chat, "solution": "007", "n": n} for n in range(3)]
    project.write_lines(tmp_path / "rows.jsonl", rows)
    shuffled = datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]).with_format("numpy")
    files = [*map(rows_read, [tmp_path / "rows.jsonl", rows, shuffled])]
    assert files[0].rows == files[1].rows == files[2].rows and len({file.digest for file in files}) == 1
    assert files[1].place(2) == "data.train, row 3" and rows[0].keys() == {"Question", "solution", "n"}


def test_a_lists_values_stay_as_they_are_and_all_of_each_counts():
    row = {"prompt": "?", "answer": "", "pair": (1, 2), "tags": {"a", "b"}, "grid": np.zeros(5000)}
    assert rows_read([row]).rows[0]["pair"] == (1, 2)
    digest = rows_read([row]).digest
    row["grid"][2500] = 1
    assert rows_read([row]).digest != digest


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "data.train has no tasks"),
        ([ROWS[0], "2 + 2?"], "data.train, row 2: it is '2 + 2?'"),
        ([ROWS[0], {"answer": "4"}], 'data.train, row 2: "prompt" is missing'),
        ([{"prompt": "?", "lock": threading.Lock()}], "row 1: it can't be copied"),
        ({"prompt": ["?"]}, 'has the keys "prompt". Give one split, or a list of rows'),
        (iter(ROWS), "list(rows) makes a list"),
        (pd.DataFrame(ROWS), 'frame.to_dict("records")'),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "Give one split"),
        (datasets.Dataset.from_list(ROWS).with_transform(dict), "has a transform"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "list(rows) makes a list"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rows_that_cannot_be_used_get_one_message(rows, message):
    with pytest.raises(InputError, match=re.escape(message)):
        rows_read(rows)


@dataclass(slots=True)
class Slotted:
    weight: int


@pytest.mark.parametrize(
    "values",
    [
        (np.float32(1), np.float32(2)),
        (np.zeros(5000), np.eye(5000, 1, -2500).ravel()),
        (pd.DataFrame({"a": ["x"]}), pd.DataFrame({"a": ["y"]})),
        (dict.fromkeys(range(20_000), 0), dict.fromkeys(range(20_000), 1)),
        ({*range(20_000)}, {*range(1, 20_001)}),
        *([kind(weight=each) for each in (1, -1)] for kind in (Namespace, SimpleNamespace, Slotted)),
        *([kind(each) for each in ("a.db", "b.db")] for kind in (Path, Template, deque, itemgetter)),
        (min, max),
        (np.minimum, np.maximum),
        (re.compile("a").search, re.compile("b").search),
        ({"a": 1}.get, {"a": 2}.get),
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_a_function_that_refers_to_other_data_is_another_function(values):
    def digest(value):
        return digest_code(load_config(sections("any", reward=lambda response: response in value)))

    assert digest(values[0]) == digest(deepcopy(values[0])) != digest(values[1])


@pytest.mark.slow
def test_a_notebooks_run_is_that_of_the_files_and_is_never_taken_for_another(ray_cluster, unbroken, tmp_path):
    model, out, seen = unbroken.folder.parents[1] / "model", tmp_path / "run", []
    config = sections(model, datasets.Dataset.from_list(ROWS))

    def watch(metrics):
        seen.append((threading.current_thread(), metrics))
        return [metrics]  # as a plot would

    run = tidemill.train(config, out=out, callback=watch)
    project.assert_equal_runs(run, unbroken)
    assert seen == [(threading.current_thread(), line) for line in run.metrics[1:]]
    assert tidemill.train(sections(model), out=out) == run
    for other, message in [
        (sections(model, most=7), "since then the code of reward.name has changed"),
        (sections(model, ROWS[1:]), "data.train had other rows"),
        (sections(model, held_out=HELD_OUT[::-1]), "data.eval had other rows"),
    ]:
        with pytest.raises(InputError, match=message):
            tidemill.train(other, out=out)

    assert evaluate(run).metrics["reward"] == pytest.approx(run.metrics[-1]["eval/reward"])
    with pytest.raises(InputError, match=r"was given reward\.name from Python"):
        evaluate(out)
    assert [task["task"] for task in evaluate(out, reward="exact_match").tasks] == HELD_OUT


@pytest.mark.slow
def test_a_callback_ends_the_run_with_a_model_and_its_error_loses_nothing(ray_cluster, unbroken, tmp_path):
    config, out = sections(unbroken.folder.parents[1] / "model"), tmp_path / "run"
    run = tidemill.train(config, out=out, callback=lambda metrics: np.float32(metrics["step"]) >= 1)
    assert [line["step"] for line in run.metrics] == [0, 1] and "eval/reward" in run.metrics[1]
    assert (run.model / "model.safetensors").exists()
    with pytest.raises(InputError, match="holds a finished run, and since then the code"):
        tidemill.train(sections(config["model"]["name"], most=7), out=out)
    with pytest.raises(UserCodeError, match=r"(?s)callback failed at step 3:.*test_from_python\.py.*ZeroDivisionError"):
        tidemill.train(config, out=out, callback=lambda metrics: 1 / (3 - metrics["step"]))
    assert (out / "checkpoints/step-000003").is_dir()
    run = tidemill.train(config, out=out)
    assert project.weights(run.model).allclose(project.weights(unbroken.model), atol=1e-4)
