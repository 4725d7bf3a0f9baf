"""The store beside TransferQueue 0.1.11, each with two units, and Ray's object store and one copy as the limits.

    make bench-env
    .venv/bin/python benchmarks/store.py [--cases batch bulk ...] [--runs 3] [--no-scaling] [--json]

    batch     milliseconds to put, get and clear 1,024 ragged rows of about 1,000 tokens: 4 tensor fields and a string
    bulk      the same for 512 MiB of dense rows
    *_tcp     those two without shared memory. TransferQueue has only TCP, so its figure is the same
    stream    puts of one such row, a second
    latency   milliseconds from a put until a consumer that was waiting, in another process, has the data
    resident  milliseconds for a get_meta of 64 rows among 100,000
    peak_gb   the peak memory of all of a side's processes, Ray's too, over those cases. `--cases` gives that of one

Each run is a fresh process on a fresh Ray. The sides alternate, and a figure is the median over the runs. TransferQueue
is run with each of its settings below, and its best counts, case by case. Every byte that is read back is compared,
outside the timing. Tidemill is also run at another size, to show what ten times the work costs.
"""

import json

from parts.harness import KEEP_PAGES, Figures, comparison, measure_part, medians, new_parser, require_peers, show

CASES = ["batch", "batch_tcp", "bulk", "bulk_tcp", "stream", "latency", "resident"]
OTHER_SIZE = {"batch": 10, "batch_tcp": 10, "bulk": 0.1, "stream": 10, "resident": 0.1}

TUNED = {"TQ_NUM_THREADS": "2", "TQ_CLIENT_ZMQ_IO_THREADS": "2", "TQ_PRE_ALLOC_SAMPLE_NUM": "1024", "POLL_S": "0.0003"}
# The settings that were best at some case. Its default of blocking in get_meta is far slower than either.
PEER_SETTINGS = {"tuned": TUNED, "tuned, keeping pages": TUNED | {"GLIBC_TUNABLES": KEEP_PAGES}}
PARTS = {"tidemill": "ours", "transferqueue": "peer", "limits": "limits"}


def run(side: str, cases: list[str], setting: str = "") -> Figures:
    if not cases:
        return {}
    module = f"parts.store.{PARTS[side]}"
    figures, memory = measure_part(module, *cases, is_peer=bool(setting), env=PEER_SETTINGS.get(setting))
    figures["peak_gb"] = memory["peak_gb"]
    show(f"{side} {setting}".strip(), figures)
    return figures


def cost_of_ten_times(case: str, ours: Figures) -> float:
    """As a multiple: 10 is in proportion, and 1 is flat."""
    scale = OTHER_SIZE[case]
    small, large = (ours[case], ours[f"{case}*{scale}"])[:: 1 if scale > 1 else -1]
    return 10 * small / large if case == "stream" else large / small


def main() -> None:
    parser = new_parser(__doc__, cases=CASES, runs=3)
    parser.add_argument("--no-scaling", action="store_true", help="leave out the other sizes")
    arguments = parser.parse_args()
    require_peers()

    cases, plain = arguments.cases, list(dict.fromkeys(case.removesuffix("_tcp") for case in arguments.cases))
    scaled = [] if arguments.no_scaling else [case for case in cases if case in OTHER_SIZE]
    sides = [
        # In separate processes, so that no peak includes the other transport, or sizes that the peer is not given.
        ("tidemill", [case for case in cases if not case.endswith("_tcp")], ""),
        ("tidemill", [case for case in cases if case.endswith("_tcp")], ""),
        ("tidemill", [f"{case}*{OTHER_SIZE[case]}" for case in scaled], ""),
        *(("transferqueue", plain, setting) for setting in PEER_SETTINGS),
        ("limits", plain, ""),
    ]
    rounds = [[run(*side) for side in sides] for _ in range(arguments.runs)]
    shared, tcp, other_sizes, *peers, limits = map(medians, zip(*rounds, strict=True))
    ours = shared | tcp | other_sizes

    results = {}
    for case in cases:
        is_rate = case == "stream"
        results[case] = comparison(ours[case], *(each[case.removesuffix("_tcp")] for each in peers), is_rate=is_rate)
        results[case] |= {name.partition("/")[2]: limits[name] for name in limits if name.startswith(f"{case}/")}
        if case in scaled:
            results[case]["cost_of_ten_times"] = cost_of_ten_times(case, ours)
        show(f"{case} ({'puts/s' if is_rate else 'ms'})", results[case])
    for name, figures in {"peak_gb": shared, "peak_gb_tcp": tcp}.items():
        if figures:
            results[name] = comparison(figures["peak_gb"], *(each["peak_gb"] for each in peers))
            show(name, results[name])
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
