import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill import TidemillError
from tidemill.data import jsonl
from tidemill.data.config import DataConfig
from tidemill.data.order import row_at
from tidemill.data.task_file import read_tasks

ROWS = [{"prompt": "Café\u2028?", "answer": "007"}, {"prompt": [{"role": "user", "content": "b"}], "answer": 2}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, content, **options):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tasks(path, DataConfig(train=path, **options))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\ufeff"),
        "\n" + CLEAN.replace("\n", " \n\n\t\n"),
        CLEAN.rstrip(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "joined", "blank lines", "no last newline"],
)
def test_however_a_file_is_saved_it_has_the_same_rows(tmp_path, saved):
    tasks = read(tmp_path, saved)
    assert tasks.rows == ROWS
    assert tasks.digest == read(tmp_path, CLEAN).digest


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", }', "not JSON at column"),
        ("{'prompt': 'a'}", "double quotes"),
        ('["a"]', "not an object"),
        ('{"prompt": 5}', "must be text"),
        ('{"prompt": " "}', "is empty"),
        ('{"prompt": [{"role": "user"}]}', '"role" and "content"'),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        (r'{"prompt": "\ud83d"}', "half of a character"),
        ('{"x": ' + "[" * 64 + "]" * 64 + "}", "nested more than 64"),
        ("[" * 200_000, "nested more than 64"),
        ("x" * (jsonl.MAX_ROW_CHARACTERS + 1), "at most 16,777,216"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, line, cause):
    with pytest.raises(TidemillError, match=f"tasks.jsonl, line 4: .*{cause}"):
        read(tmp_path, f"{CLEAN}\n{line}\n")


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "has no tasks"), ('{"prompt": "é"}'.encode("cp1252"), "UTF-8")])
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, cause):
    with pytest.raises(TidemillError, match=cause):
        read(tmp_path, content)


def test_a_wrong_column_is_refused_with_the_mend(tmp_path):
    content = '{"question": "q", "answer": "a"}'
    with pytest.raises(TidemillError) as refusal:
        read(tmp_path, content).require("prompt")
    assert str(refusal.value).endswith(
        'line 1: no column "prompt". The columns are "question" and "answer": set data.prompt_column = "question".'
    )
    system = {"role": "system", "content": "s"}
    mended = read(tmp_path, content, prompt_column="question", messages=[system])
    assert mended.chat(0) == [system, {"role": "user", "content": "q"}]


@given(st.integers(1, 30), st.integers(0, 2**70))
def test_every_epoch_has_every_row_once(rows, seed):
    places = [row_at(position, rows, seed) for position in range(3 * rows)]
    assert sorted(places) == [(epoch, row) for epoch in range(3) for row in range(rows)]
    assert places == sorted(places, key=lambda place: place[0])


def test_the_order_changes_with_epoch_and_seed():
    orders = {tuple(row_at(20 * epoch + i, 20, seed)[1] for i in range(20)) for epoch in (0, 1) for seed in (0, 1)}
    assert len(orders) == 4
