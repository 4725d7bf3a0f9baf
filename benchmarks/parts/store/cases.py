"""The work of `store.py`, the same for both stores. Everything read back is compared, outside the timing."""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

import torch
from parts.harness import send_result
from tensordict import NonTensorStack, TensorDict

BATCH_ROWS = 1024
BULK_BYTES = 512 * 2**20
STREAM_PUTS = 1000
LATENCY_PUTS = 100
RESIDENT_ROWS = 100_000
RESIDENT_BATCH = 64

_steps = count()


class Store(Protocol):
    """A client. It can be sent to another process."""

    def put(self, rows: TensorDict, step: int) -> None: ...
    def get_meta(self, fields: list[str], size: int, step: int) -> Any:
        """Waits for the rows."""

    def get_data(self, meta: Any) -> TensorDict: ...
    def ack(self, meta: Any) -> None: ...
    def clear(self, step: int) -> None: ...


def rollouts(rows: int, seed: int = 0) -> TensorDict:
    """From 500 to 1,500 tokens a row, at 17 bytes a token, and a string."""
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(500, 1501, [rows], generator=generator).cumsum(0)])
    numbers = torch.randint(150_000, [int(offsets[-1])], generator=generator)
    flat = {"tokens": numbers, "logprobs": -numbers / 1e4, "rewards": numbers / 7, "mask": numbers % 3 > 0}
    fields = {name: torch.nested.nested_tensor_from_jagged(values, offsets) for name, values in flat.items()}
    return TensorDict(fields | {"text": NonTensorStack(*(f"answer {seed}/{row} " * 12 for row in range(rows)))}, [rows])


def check(got: TensorDict, *sent: TensorDict) -> None:
    for name in list(sent[0].keys()):
        rows = [row for part in sent for row in _rows(part, name)]
        for ours, theirs in zip(_rows(got, name), rows, strict=True):
            same = ours == theirs if isinstance(theirs, str) else ours.dtype == theirs.dtype and ours.equal(theirs)
            assert same, f"{name} came back changed"


def _rows(data: TensorDict, name: str) -> list[Any]:
    column = data.get(name)
    return list(column.unbind()) if isinstance(column, torch.Tensor) else column.tolist()


@contextmanager
def timed(times: list[float]) -> Iterator[None]:
    started = time.perf_counter()
    yield
    times.append(time.perf_counter() - started)


def round_trip(store: Store, rows: TensorDict, rounds: int) -> float:
    """Milliseconds to put, get, acknowledge and clear. Two more rounds come first, to warm up."""
    times: list[float] = []
    for _ in range(2 + rounds):
        step = next(_steps)
        with timed(times):
            store.put(rows, step)
            meta = store.get_meta(list(rows.keys()), len(rows), step)
            got = store.get_data(meta)
            store.ack(meta)
            store.clear(step)
        check(got, rows)
        del got
        gc.collect()
    return 1000 * statistics.median(times[2:])


def batch(store: Store, scale: float) -> float:
    return round_trip(store, rollouts(int(BATCH_ROWS * scale)), rounds=9 if scale <= 1 else 3)


def bulk(store: Store, scale: float) -> float:
    rows = int(1024 * scale)
    return round_trip(store, TensorDict({"hidden": torch.rand(rows, BULK_BYTES // 1024 // 4)}, [rows]), rounds=5)


def stream(store: Store, scale: float) -> float:
    """Puts a second, each awaited before the next."""
    kinds = [rollouts(1, seed) for seed in range(100)]
    rows, step, times = [kinds[put % 100] for put in range(int(STREAM_PUTS * scale))], next(_steps), []
    for row in kinds[:20]:
        store.put(row, warm_up := -1)
    store.clear(warm_up)
    with timed(times):
        for row in rows:
            store.put(row, step)
    check(store.get_data(store.get_meta(list(rows[0].keys()), len(rows), step)), *rows)
    store.clear(step)
    return len(rows) / times[0]


class Consumer:
    def __init__(self, store: Store) -> None:
        self._store = store

    def wait(self, fields: list[str], step: int, seed: int) -> float:
        meta = self._store.get_meta(fields, 1, step)
        got = self._store.get_data(meta)
        arrived = time.monotonic()
        self._store.ack(meta)
        check(got, rollouts(1, seed))
        return arrived


def latency(store: Store, scale: float) -> float:
    """Milliseconds from the start of a put until a consumer that was waiting, in another process, has the data."""
    import ray

    consumer, step, times = ray.remote(num_cpus=0)(Consumer).remote(store), next(_steps), []
    for seed in range(10 + LATENCY_PUTS):
        row = rollouts(1, seed)
        arrival = consumer.wait.remote(list(row.keys()), step, seed)
        time.sleep(0.02)  # for the consumer to begin waiting
        started = time.monotonic()
        store.put(row, step)
        times.append(ray.get(arrival) - started)
    ray.kill(consumer)
    store.clear(step)
    return 1000 * statistics.median(times[10:])


def resident(store: Store, scale: float) -> float:
    """Milliseconds for one `get_meta`."""
    step, times, seen = next(_steps), [], []
    for first in range(0, int(RESIDENT_ROWS * scale), 1000):
        store.put(TensorDict({"n": torch.arange(first, first + 1000)[:, None]}, [1000]), step)
    for _ in range(100):
        with timed(times):
            meta = store.get_meta(["n"], RESIDENT_BATCH, step)
        seen += [int(row) for row in _rows(store.get_data(meta), "n")]
        store.ack(meta)
    assert len(set(seen) & set(range(int(RESIDENT_ROWS * scale)))) == 100 * RESIDENT_BATCH, "rows were repeated"
    store.clear(step)
    return 1000 * statistics.median(times)


CASES: dict[str, Callable[[Store, float], float]] = {
    case.__name__: case for case in (batch, bulk, stream, latency, resident)
}


def report(store_for: Callable[[str], Store]) -> None:
    """Run the cases on the command line, each `NAME`, `NAME_tcp` or `NAME*SCALE`, and send their figures."""
    import ray

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    figures = {}
    for argument in sys.argv[1:]:
        name, _, scale = argument.partition("*")
        figures[argument] = CASES[name.removesuffix("_tcp")](store_for(name), float(scale or 1))
    send_result(figures)
