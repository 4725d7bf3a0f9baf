"""The limits for `store.py`: the same bytes as plain arrays, through Ray's object store, and copied once."""

import statistics
import sys
from collections.abc import Callable

import numpy as np
from parts.harness import Figures, send_result
from parts.store.cases import BATCH_ROWS, BULK_BYTES, rollouts, timed

from tidemill.cluster.runtime.private import private_ray


def milliseconds(work: Callable[[], object], rounds: int) -> float:
    times: list[float] = []
    for _ in range(2 + rounds):
        with timed(times):
            work()
    return 1000 * statistics.median(times[2:])


def limits(case: str, arrays: list[np.ndarray], rounds: int) -> Figures:
    import ray

    copies = [each.copy() for each in arrays]
    assert all(map(np.array_equal, ray.get(ray.put(arrays)), arrays))
    return {
        f"{case}/ray_put_get": milliseconds(lambda: ray.get(ray.put(arrays)), rounds),  # which gives a read-only view
        f"{case}/one_copy": milliseconds(lambda: list(map(np.copyto, copies, arrays)), rounds),
    }


def main(cases: list[str]) -> Figures:
    figures = {}
    if "batch" in cases:
        rows = rollouts(BATCH_ROWS).exclude("text")
        figures |= limits("batch", [column.values().numpy() for column in rows.values()], rounds=9)
    if "bulk" in cases:
        # In quarters: the object store of a private Ray has 512 MiB in all, and would spill the whole to disk.
        quarter = limits("bulk", [np.ones(BULK_BYTES // 4, np.uint8)], rounds=20)
        figures |= {name: 4 * value for name, value in quarter.items()}
    return figures


if __name__ == "__main__":
    with private_ray():
        send_result(main(sys.argv[1:]))
