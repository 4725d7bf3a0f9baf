"""Rows from Parquet files and Hugging Face datasets, both of which are Arrow tables."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.core.errors import InputError, first_line, listing, quote
from tidemill.data.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError

_BATCH_ROWS = 4096
_DATASET = re.compile(r"hf:(?P<path>[^:]+)(?:(?::(?P<name>[^:\[]+))?:(?P<split>[^:\[]+(?:\[.*)?))?")


def parquet_rows(path: Path, stream: BinaryIO) -> Iterator[Row]:
    try:
        file, first = pq.ParquetFile(stream), 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            # Checked from the metadata, so that a huge row is never decompressed.
            if group.num_rows and group.total_byte_size > group.num_rows * MAX_ROW_CHARACTERS:
                raise RowError(f"rows from {first}", TOO_LARGE)
            first += group.num_rows
        yield from _rows(file.schema_arrow, file.iter_batches(_BATCH_ROWS))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} can't be read as Parquet. Was it cut short? {first_line(error)}") from None


def dataset_rows(path: Path) -> Iterator[Row]:
    """The rows of `hf:NAME[:SUBSET][:SPLIT]`, or of a dataset's folder."""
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
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(path))
    except Exception as error:  # the library raises many kinds, for the network and for the files
        raise InputError(f"{path} can't be loaded as a dataset: {' '.join(str(error).split())[:500]}") from None
    if isinstance(dataset, dict):
        if len(dataset) > 1:
            raise InputError(f"{path} has the splits {listing(map(str, dataset))}. Name the folder or file of one.")
        (dataset,) = dataset.values()
    return _rows(dataset.data.schema, dataset.with_format("arrow").iter(_BATCH_ROWS))


def _rows(schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    for column in schema:
        if _is_too_deep(column.type, 2):
            raise RowError(f"column {quote(column.name)}", TOO_DEEP)
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise RowError(f"column {quote(twice[0])}", "it is there twice. Rename one.")
    names = [name for name in schema.names if not name.startswith("__index_level_")]  # which pandas adds
    chats, done = [name for name in names if _is_chat(schema.field(name).type)], 0
    for batch in batches:
        for index in range(len(batch) if batch.nbytes > MAX_ROW_CHARACTERS else 0):
            if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise RowError(f"row {done + index + 1}", TOO_LARGE)
        done += len(batch)
        for row in batch.select(names).to_pylist():
            # Arrow gives every message every key, but a chat template treats a null key and a missing one differently.
            for name in chats:
                row[name] = row[name] and [{k: v for k, v in (m or {}).items() if v is not None} for m in row[name]]
            yield row


def _is_too_deep(arrow_type: Any, depth: int) -> bool:
    inner = [arrow_type.field(index).type for index in range(arrow_type.num_fields)]
    return bool(inner) and (depth > MAX_DEPTH or any(_is_too_deep(each, depth + 1) for each in inner))


def _is_chat(arrow_type: Any) -> bool:
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    return is_list and pa.types.is_struct(arrow_type.value_type) and arrow_type.value_type.get_field_index("role") >= 0
