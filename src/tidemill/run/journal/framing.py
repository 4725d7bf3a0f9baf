"""The journal's bytes: frames, each with a checksum, so that damage costs only the frames that it touches."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

_MAGIC = b"\xffTMJ"  # which no UTF-8 text contains
_LENGTHS = struct.Struct("<4sQQ")
_CHECKSUM = struct.Struct("<I")


class Frame(NamedTuple):
    head: bytes
    body: bytes
    size: int
    """Of the whole frame."""


def encode(head: bytes, body: Sequence[memoryview]) -> list[bytes | memoryview]:
    """The parts of a frame, to be written one after another."""
    parts: list[bytes | memoryview] = [_LENGTHS.pack(_MAGIC, len(head), sum(each.nbytes for each in body)), head, *body]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [*parts, _CHECKSUM.pack(checksum)]


def decode(data: bytes | mmap, start: int = 0) -> Frame | None:
    """None unless a whole frame starts there."""
    head_start = start + _LENGTHS.size
    if head_start > len(data):
        return None
    magic, head_size, body_size = _LENGTHS.unpack_from(data, start)
    body_start, end = head_start + head_size, head_start + head_size + body_size
    if magic != _MAGIC or end + _CHECKSUM.size > len(data):
        return None
    with memoryview(data) as view:
        if (zlib.crc32(view[start:end]),) != _CHECKSUM.unpack_from(data, end):
            return None
    return Frame(data[head_start:body_start], data[body_start:end], end + _CHECKSUM.size - start)


def scan(data: bytes | mmap) -> Iterator[tuple[int, Frame]]:
    """Every whole frame, with its offset."""
    start = 0
    while (start := data.find(_MAGIC, start)) >= 0:
        if frame := decode(data, start):
            yield start, frame
        start += frame.size if frame else 1
