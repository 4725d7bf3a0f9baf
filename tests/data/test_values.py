"""A value in a task file reaches the reward as it was written."""

import datetime
import json
import math
from csv import QUOTE_ALL
from decimal import Decimal
from pathlib import Path

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.files import read
from tests.data.test_formats import parquet, table
from tidemill.data.config import DataConfig
from tidemill.data.formats import read_rows
from tidemill.data.task_file import read_tasks
from tidemill.rewards.builtin import exact_match, number, regex
from tidemill.rewards.builtin import math as math_reward
from tidemill.rewards.config import RewardConfig
from tidemill.rewards.reward import Reward
from tidemill.rollout.payload import pack, unpack

TEXTS = ["007", "1.10", "1e3", "9" * 30, "true", "null", "NaN", "NA", "2020-01-01", "[1, 2]", '{"a": 1}', "", "a\nb"]
SPACED = [" a ", "a\xa0", "\na\n", "a\r\nb", "a\rb", 'a" ', " "]


def rows_of(values):
    return [{"prompt": "?", "value": value} for value in values]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def tool(**properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


def called(**arguments):
    return {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


ASKED = {"role": "user", "content": "?"}
AGENT_ROWS = [
    {"prompt": "?", "tools": [tool(port={"type": "string"})], "log": [ASKED, called(port="Brest")], "x": {"a": [1]}},
    {"prompt": "?", "tools": [tool(at={"enum": [1]}), tool()], "log": [called(at={"day": 1}), called()], "x": {"b": 2}},
]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lines),
        ("a.json", json.dumps),
        ("a.csv", lambda rows: table(rows, quoting=QUOTE_ALL)),
        ("windows.csv", lambda rows: table(rows, quoting=QUOTE_ALL, lineterminator="\r\n")),
        ("a.tsv", lambda rows: table(rows, quoting=QUOTE_ALL, delimiter="\t")),
        ("a.parquet", parquet),
    ],
)
def test_text_stays_as_it_was_in_every_format(tmp_path, name, write):
    rows = rows_of(TEXTS + SPACED)
    assert read(tmp_path, write(rows), name).rows == rows


@given(st.lists(st.tuples(st.text('a," \n'), st.booleans()), min_size=3, max_size=3))
def test_a_cell_is_stripped_unless_it_is_quoted(tmp_path_factory, cells):
    cells = [(text, is_quoted or bool({*text} & {*',"\n'})) for text, is_quoted in cells]
    written = [' "' + text.replace('"', '""') + '"' if is_quoted else text for text, is_quoted in cells]
    (row,) = read(tmp_path_factory.getbasetemp(), f"prompt,a,b,c\n?,{','.join(written)}\n", "any.csv").rows
    assert [row[name] for name in "abc"] == [text if is_quoted else text.strip() for text, is_quoted in cells]


def test_json_keeps_its_types(tmp_path):
    values = [10**30, True, None, math.nan, 1, 1.0, [1, "1", None], {"a": None}]
    assert repr(read(tmp_path, lines(rows_of(values))).rows) == repr(rows_of(values))


def test_objects_in_parquet_do_not_gain_each_others_keys(tmp_path):
    file = read(tmp_path, parquet(AGENT_ROWS))
    assert (file.rows, file.digest) == (AGENT_ROWS, read(tmp_path, lines(AGENT_ROWS)).digest)
    template = jinja2.Template("{{ tools[0].function.parameters.properties.at is defined }}")
    assert [template.render(row) for row in file.rows] == ["False", "True"]


def test_arguments_named_role_and_content_make_no_message(tmp_path):
    rows = [{"prompt": "?", "log": [called(role="admin"), called(content="x")]}]
    assert read(tmp_path, parquet(rows)).rows == rows


def test_a_key_that_was_written_as_null_can_still_be_read(tmp_path):
    rows = rows_of([{"hint": None, "never": None}, {"hint": "h", "never": None}])
    value = read(tmp_path, parquet(rows)).rows[0]["value"]
    assert (value, value["hint"]) == ({"never": None}, None)
    with pytest.raises(KeyError):
        value["other"]


async def test_arrows_own_types_reach_a_grader_process(tmp_path):
    row = {
        "prompt": "?",
        "price": Decimal("1.10"),
        "day": datetime.date(2020, 1, 2),
        "raw": b"\xff\x00",
        "big": 2**64 - 1,
        "ratios": [0.1, None],
        "tests": {"a": {"in": "007"}, "b": {"out": 7}},
    }
    case = pa.struct({"in": pa.string(), "out": pa.int8()})
    kinds = {"big": pa.uint64(), "ratios": pa.list_(pa.float32()), "tests": pa.map_(pa.string(), case)}
    pq.write_table(pa.table({name: pa.array([row[name]], kinds.get(name)) for name in row}), tmp_path / "a.parquet")
    file, written = read_tasks(tmp_path / "a.parquet", DataConfig()), repr(row)

    def is_as_written(response, **row):
        return repr(row) == written and row["tests"].pop("a")["out"] is None

    reward, sent = unpack(pack((Reward(RewardConfig(name=is_as_written, processes=1)), file.rows[0])))
    assert [(await reward("", sent)).reward for _ in range(2)] == [1, 1]


def test_what_datasets_holds_as_json_is_parsed(tmp_path, datasets):
    rows = [row | {"any": value} for row, value in zip(AGENT_ROWS, [{"a": None}, [1, "a"]], strict=True)]
    json_ = datasets.Json()
    kinds = {"prompt": datasets.Value("string"), "tools": datasets.List(json_), "log": json_, "x": json_, "any": json_}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(kinds))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert [read_tasks(tmp_path / name, DataConfig()).rows for name in ("saved", "a.parquet")] == [rows, rows]


@pytest.mark.parametrize(
    ("suffix", "write", "values"), [("csv", table, ["007", "010"]), ("jsonl", lines, ["2020-01-01", "2020-01-02"])]
)
def test_a_folders_text_files_are_read_as_each_would_be_alone(tmp_path, monkeypatch, datasets, suffix, write, values):
    (folder := tmp_path / "owner/name").mkdir(parents=True)
    for index, value in enumerate(values):
        (folder / f"part{index}.{suffix}").write_text(write(rows_of([value])))
    assert read_tasks(folder, DataConfig()).rows == rows_of(values)
    monkeypatch.chdir(tmp_path)
    (warning,) = read_tasks(Path("hf:owner/name"), DataConfig()).warnings
    assert 'numbers or dates of "value"' in warning


@pytest.mark.parametrize(
    ("card", "row"),
    [
        (
            "dataset_info:\n  features:\n  - {name: prompt, dtype: string}\n  - {name: value, dtype: int64}",
            {"value": 7},
        ),
        ("configs:\n- {config_name: default, data_files: a.csv, na_values: ['07']}", {"value": None}),
    ],
)
def test_a_dataset_card_says_how_its_files_are_read(tmp_path, datasets, card, row):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.csv").write_text("prompt,value\n?,07\n")
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    assert read_tasks(folder, DataConfig()).rows == [{"prompt": "?"} | row]


def test_the_rows_by_which_stored_runs_know_a_file_can_still_be_had(tmp_path):
    def stored(content):
        (tmp_path / "a").write_bytes(content)
        return read_rows(tmp_path / "a", None, {"prompt"}.__contains__, as_written=False).rows

    assert stored(table(rows_of([" a ", "a\r\nb"]), quoting=QUOTE_ALL).encode()) == rows_of([" a", "a\nb"])
    rows = [{"log": [ASKED, called(a=1), called(b=2)], "x": {"a": 1}}, {"log": None, "x": {"b": 2}}]
    calls = [called(a=1, b=None), called(a=None, b=2)]
    log = [ASKED, *({"role": "assistant", "tool_calls": each["tool_calls"]} for each in calls)]
    assert stored(parquet(rows)) == [{"log": log, "x": {"a": 1, "b": None}}, {"log": None, "x": {"a": None, "b": 2}}]


@pytest.mark.parametrize(("written", "other"), [("1.10", "1.11"), ("1e3", "1_000"), ("7.0", "007")])
def test_a_json_number_matches_the_way_that_it_was_written(written, other):
    answer = json.loads(written)
    assert exact_match(written, answer) == regex(written, "(?P<answer>.+)", answer) == 1
    assert exact_match(other, answer) == exact_match(str(answer), written + "0") == 0


def test_the_built_in_rewards_take_decimals_and_small_floats_and_refuse_nan():
    assert exact_match("1.10", Decimal("1.10")) == number("1.1", Decimal("1.10")) == 1
    assert math_reward(r"\boxed{0.00001}", 1e-05) == 1
    with pytest.raises(ValueError, match="not NaN"):
        exact_match("nan", math.nan)
