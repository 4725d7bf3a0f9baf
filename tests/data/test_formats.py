"""The same tasks in every format, saved in the ways that people save them."""

import csv
import gzip
import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.files import read
from tidemill import TidemillError
from tidemill.data import json_rows
from tidemill.data.config import DataConfig
from tidemill.data.limits import MAX_ROW_CHARACTERS
from tidemill.data.task_file import read_tasks

ROWS = [
    {"prompt": "Who serves café, and when?", "answer": "007"},
    {"prompt": 'Say "yes";\nthen stop.', "answer": "1.50"},
    {"prompt": "=1+1", "answer": "NA"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "It's brief."}, {"role": "user", "content": "b"}]


def table(rows=ROWS, header=None, **dialect):
    text, cells = io.StringIO(), [[row[name] for name in rows[0]] for row in rows]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header or rows[0], *cells])
    return text.getvalue()


def parquet(rows=ROWS, **options):
    pq.write_table(pa.Table.from_pylist(rows), written := io.BytesIO(), **options)
    return written.getvalue()


TEXTS = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": ROWS}, ensure_ascii=False),
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "a.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "no suffix": LINES,
}
ENCODERS = {
    "as it is": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank ends": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", TEXTS)
def test_however_text_is_saved_it_has_the_same_rows(tmp_path, name):
    digest = read(tmp_path, LINES).digest
    for way, save in ENCODERS.items():
        tasks = read(tmp_path, save(TEXTS[name]), name + ".gz" * (way == "gzip"))
        assert (tasks.rows, tasks.digest, bool(tasks.warnings)) == (ROWS, digest, way == "windows-1252"), way


@pytest.mark.parametrize(
    "content",
    [
        "My tasks\n\n" + table(),
        "Tasks, as of March,\n,\n" + table(),
        "Prompt\n" + table(),
        "sep=;\n" + table(delimiter=";"),
        table().replace("007\n", "007\n,\n\n"),
        table().replace("007\n", "007,,\n").replace("answer\n", "answer,,\n"),
        table().replace(",007", ", 007 "),
        table(header=[" Prompt ", "ANSWER"]),
        table(delimiter="|"),
        table([{"": number, **row} for number, row in enumerate(ROWS)]),
        table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    ],
    ids=lambda content: content[:22],
)
def test_a_table_from_a_spreadsheet_has_the_same_rows(tmp_path, content):
    assert read(tmp_path, content, "a.csv").rows == ROWS


def test_tabs_need_no_quotes(tmp_path):
    tasks = read(tmp_path, 'prompt\tanswer\n"Go," he said, twice\t2\n', "a.tsv")
    assert tasks.rows == [{"prompt": '"Go," he said, twice', "answer": "2"}]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_cell_may_hold_a_chat(tmp_path, write):
    rows = [{"prompt": write(CHAT)}, {"prompt": "[1, 2] and then?"}]
    assert read(tmp_path, table(rows), "a.csv").rows == [{"prompt": CHAT}, rows[1]]


def test_parquet_is_known_by_its_content_and_keeps_chats_as_they_were(tmp_path):
    assert read(tmp_path, parquet(), "misnamed.csv").rows == ROWS
    assert read(tmp_path, gzip.compress(parquet()), "a.parquet.gz").digest == read(tmp_path, LINES).digest
    rows = [{"prompt": CHAT}, {"prompt": [CHAT[1] | {"name": "me"}]}]
    assert read(tmp_path, parquet([row | {"__index_level_0__": 7} for row in rows])).rows == rows


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Сколько будет дважды два?"), ("shift_jis", "二たす二はいくつですか")]
)
def test_an_encoding_that_cannot_be_detected_is_asked_for(tmp_path, encoding, text):
    saved = f"prompt\n{text}\n".encode(encoding)
    with pytest.raises(TidemillError, match=r"not UTF-8.*data\.encoding"):
        read(tmp_path, saved, "a.csv")
    assert read(tmp_path, saved, "a.csv", encoding=encoding).rows == [{"prompt": text}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_short_text_that_a_detector_would_misread_is_read_as_written(tmp_path, encoding):
    text = "Price is £5 or €6"
    assert read(tmp_path, f'prompt,answer\n"{text}",4\n'.encode(encoding), "a.csv").rows[0]["prompt"] == text


def test_utf_8_with_a_stray_byte_is_not_read_as_something_else(tmp_path):
    with pytest.raises(TidemillError, match="not UTF-8"):
        read(tmp_path, LINES.encode() + LINES.encode("cp1252"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", }', "not JSON at column"),
        ("{'prompt': 'a'}", "double quotes"),
        ('["a"]', "not an object"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        (r'{"prompt": "\ud83d"}', "half of a character"),
        ('{"x": ' + "[" * 64 + "]" * 64 + "}", "nested more than 64"),
        ("[" * 200_000, "nested more than 64"),
        ('{"prompt": "' + "x" * MAX_ROW_CHARACTERS + '"}', "at most 16,777,216"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_of_json_is_refused_with_its_line(tmp_path, line, cause):
    with pytest.raises(TidemillError, match=f"tasks.jsonl, line 5: .*{cause}"):
        read(tmp_path, f"{LINES}\n{line}\n")


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "\n", "has no tasks"),
        ("a.csv", "prompt,answer\n", "has no tasks"),
        ("a.json", TEXTS["list.json"][:-1], "cut short"),
        ("a.csv", "prompt,answer\nOne, two,3\n", 'line 2: "3" is in a column that has no name'),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: its quotes don't pair up"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", '"answer" is there twice'),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': open('x')}]\"\n", "line 2: .* starts like chat messages"),
        ("a.csv", "prompt\na\n" + "x" * (MAX_ROW_CHARACTERS + 1), "line 3: a row may have at most"),
        ("a.csv", b"PK\x03\x04...", "is a spreadsheet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", parquet()[:-20], "can't be read as Parquet"),
        ("a.parquet", parquet([{"prompt": "a", "x": nested(65)}], store_schema=False), "nested more than 64"),
        ("a.parquet", parquet([{"prompt": "x" * (MAX_ROW_CHARACTERS + 1)}]), "a row may have at most"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cut short"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "') + gzip.compress(b"x" * 2**24) * 1000, "a row may have at most"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, cause):
    with pytest.raises(TidemillError, match=f"{name}.*{cause}"):
        read(tmp_path, content, name)


def test_datasets_are_read_by_name_and_from_their_folders(tmp_path, monkeypatch):
    import datasets

    def rows_of(path):
        return read_tasks(path, DataConfig()).rows

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "saved/train") == ROWS
    with pytest.raises(TidemillError, match='the splits "train" and "test"'):
        rows_of(tmp_path / "saved")

    for split, rows in splits.items():  # the library takes such a folder as it takes a repository of the hub
        rows.to_parquet(tmp_path / f"owner/name/{split}.parquet")
    assert [rows_of(type(tmp_path)(f"hf:owner/name{end}")) for end in ("", ":default:test", ":train[1:]")] == [
        ROWS,
        ROWS[:1],
        ROWS[1:],
    ]
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(TidemillError, match="pip install datasets"):
        rows_of(tmp_path / "saved/train")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.fixed_dictionaries({"a": VALUES, "b": VALUES}), min_size=1, max_size=5),
    st.booleans(),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_json_comes_back_equal_wherever_its_chunks_are_cut(rows, as_list, indent, chunk):
    text = json.dumps(rows, indent=indent) if as_list else "\n".join(json.dumps(row, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
        assert [row for _, row in json_rows.json_rows(io.StringIO(text))] == rows


CELLS = st.text('a1,;|\t"\n é', min_size=1).filter(lambda cell: cell == cell.strip())


@given(st.lists(st.fixed_dictionaries({"prompt": CELLS, "answer": CELLS}), min_size=1), st.sampled_from(",;\t|"))
def test_a_table_comes_back_equal_with_any_separator(tmp_path_factory, rows, separator):
    assert read(tmp_path_factory.getbasetemp(), table(rows, delimiter=separator), "any.csv").rows == rows


@given(st.sampled_from([*TEXTS, "a.parquet"]), st.integers(0, 500), st.binary(max_size=4), st.integers(0, 9))
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path_factory, name, place, noise, cut):
    whole = TEXTS[name].encode() if name in TEXTS else parquet()
    place %= len(whole)
    try:
        assert read(tmp_path_factory.getbasetemp(), whole[:place] + noise + whole[place + cut :], name).rows
    except TidemillError as error:
        assert name in str(error)
