"""Rows from Parquet files and Hugging Face datasets, both of which are Arrow tables."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.core.errors import InputError, first_line, listing, quote
from tidemill.data.arrow_values import restorer
from tidemill.data.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError

_BATCH_ROWS = 4096
_TEXT_FILE = re.compile(r"^(?!.*://).*\.(csv|tsv|json|jsonl|ndjson)(\.gz)?$")
_DATASET = re.compile(r"hf:(?P<path>[^:]+)(?:(?::(?P<name>[^:\[]+))?:(?P<split>[^:\[]+(?:\[.*)?))?")


def parquet_rows(path: Path, stream: BinaryIO, *, as_written: bool) -> Iterator[Row]:
    try:
        file, first = pq.ParquetFile(stream), 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            # Checked from the metadata, so that a huge row is never decompressed.
            if group.num_rows and group.total_byte_size > group.num_rows * MAX_ROW_CHARACTERS:
                raise RowError(f"rows from {first}", TOO_LARGE)
            first += group.num_rows
        yield from _rows(file.schema_arrow, file.iter_batches(_BATCH_ROWS), as_written=as_written)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} can't be read as Parquet. Was it cut short? {first_line(error)}") from None


def text_files(folder: Path) -> list[Path]:
    """The files of a folder's one split, if they are CSV, TSV or JSON whose types `datasets` would have to guess."""
    if _is_saved_dataset(folder):
        return []
    try:
        import datasets

        builder = datasets.load_dataset_builder(str(folder))
        (files,) = builder.config.data_files.values()
    except Exception:  # `dataset_rows` meets the same fault, and reports it
        return []
    # A dataset card may declare the types, or how to read the files.
    is_default = builder.config == type(builder.config)(name=builder.config.name, **_where(builder.config))
    is_text = all(_TEXT_FILE.search(str(file)) for file in files)
    return list(map(Path, files)) if is_text and is_default and not builder.info.features else []


def _where(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ("version", "data_dir", "data_files", "description")}


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def dataset_rows(path: Path, *, as_written: bool) -> tuple[list[Row], list[str]]:
    """The rows of `hf:NAME[:SUBSET][:SPLIT]`, or of a dataset's folder, and any warnings."""
    if not (named := _DATASET.fullmatch(str(path))) and not path.is_dir():
        raise InputError(f'{path}: write a dataset as "hf:OWNER/NAME:SPLIT" or "hf:OWNER/NAME:SUBSET:SPLIT".')
    try:
        import datasets
    except ImportError:
        what = "is a Hugging Face dataset" if named else "is a folder. Name a file in it, or if it is a dataset"
        raise InputError(f"{path} {what}: install the library for those, with pip install datasets") from None
    try:
        if named:
            dataset = datasets.load_dataset(named["path"], named["name"], split=named["split"] or "train")
        elif _is_saved_dataset(path):
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(path))
    except Exception as error:  # the library raises many kinds, for the network and for the files
        raise InputError(f"{path} can't be loaded as a dataset: {' '.join(str(error).split())[:500]}") from None
    if isinstance(dataset, dict):
        if len(dataset) > 1:
            raise InputError(f"{path} has the splits {listing(map(str, dataset))}. Name the folder or file of one.")
        (dataset,) = dataset.values()
    rows = loaded_rows(dataset, as_written=as_written)
    if named and (guessed := _guessed_columns(dataset.data.schema, dataset.info.builder_name)):
        return rows, [
            f"{path} is stored as text, and the datasets library has made numbers or dates of {listing(guessed)}, "
            "so that 007 would be 7. To keep the text, download the file and name it."
        ]
    return rows, []


def loaded_rows(dataset: Any, *, as_written: bool = True) -> list[Row]:
    if dataset.format["type"] == "custom":
        raise InputError("The dataset has a transform, which would be left out. Apply that with map() instead.")
    return list(_rows(dataset.data.schema, dataset.with_format("arrow").iter(_BATCH_ROWS), as_written=as_written))


def _guessed_columns(schema: Any, builder: str | None) -> list[str]:
    if builder == "csv":
        return [each.name for each in schema if not (pa.types.is_string(each.type) or each.type == pa.large_string())]
    return [each.name for each in schema if builder == "json" and "timestamp[" in str(each.type)]


def _rows(schema: Any, batches: Iterable[Any], *, as_written: bool) -> Iterator[Row]:
    for column in schema:
        if _is_too_deep(column.type, 2):
            raise RowError(f"column {quote(column.name)}", TOO_DEEP)
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise RowError(f"column {quote(twice[0])}", "it is there twice. Rename one.")
    names = [name for name in schema.names if not name.startswith("__index_level_")]  # which pandas adds
    chats = {name: _without_null_keys for name in names if _is_chat(schema.field(name).type)}
    restorers, done = {name: restorer(schema.field(name)) for name in names} if as_written else chats, 0
    for batch in batches:
        for index in range(len(batch) if batch.nbytes > MAX_ROW_CHARACTERS else 0):
            if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise RowError(f"row {done + index + 1}", TOO_LARGE)
        done += len(batch)
        for row in batch.select(names).to_pylist():
            yield row | {name: restore(row[name]) for name, restore in restorers.items()}


def _without_null_keys(chat: list[Any] | None) -> list[Any] | None:
    return chat and [{key: value for key, value in (each or {}).items() if value is not None} for each in chat]


def _is_too_deep(arrow_type: Any, depth: int) -> bool:
    inner = [arrow_type.field(index).type for index in range(arrow_type.num_fields)]
    return bool(inner) and (depth > MAX_DEPTH or any(_is_too_deep(each, depth + 1) for each in inner))


def _is_chat(arrow_type: Any) -> bool:
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    return is_list and pa.types.is_struct(arrow_type.value_type) and arrow_type.value_type.get_field_index("role") >= 0
