"""The options of a block's `sbatch`: ours, merged with the user's options and `SBATCH_*` variables."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from tidemill.cluster.autoscale.block_table import SHUTDOWN_GRACE_S
from tidemill.cluster.config import FleetConfig, walltime_seconds
from tidemill.core.errors import InputError, quote

_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_RESOURCE_LISTS = ("gres", "tres-per-task")
# Shards and MPS are parts of a GPU. `--gres=none` is a choice about GPUs too.
_GPU_ENTRY = re.compile(r"(gres[:/])?(gpu|shard|mps|none)([:=]|$)", re.I)
# Slurm may send its warning this much earlier than it was asked to.
_EARLY_S = 60.0
_SHORT = {"G": "gpus", "M": "clusters", "a": "array", "W": "wait"}
_OTHER_CLUSTER = "Set SLURM_CLUSTERS to one cluster instead, which squeue and scancel heed too."
_ONE_JOB = "Remove it: a block is one job, which runs our script while the run goes on."
_REFUSED = {"clusters": _OTHER_CLUSTER, "cluster": _OTHER_CLUSTER}
_REFUSED |= dict.fromkeys(["array", "wait", "wrap", "test-only"], _ONE_JOB)


def sbatch_options(config: FleetConfig, name: str, environment: Mapping[str, str]) -> list[str]:
    given = _given(config)
    _check_cluster(environment)
    ours = {
        "partition": config.partition,
        "account": config.account,
        "time": config.walltime,
        "cpus-per-task": config.cpus,
    }
    # Clusters differ in how GPUs are requested, so the user's own option replaces ours.
    has_gpus = any(_gpu_entries(option, value) for option, value in given.items())
    others = given.get("gres", sbatch_environment(config, environment).get("SBATCH_GRES"))
    gres = ",".join(filter(None, [f"gpu:{config.gpus}", others]))  # only the last --gres counts
    return [
        *(f"--{option}={value}" for option, value in ours.items() if value is not None),
        *(argument for option in config.sbatch_options for argument in _arguments(option)),
        # Last, so that nothing overrides them.
        *([f"--gres={gres}"] if config.gpus and not has_gpus else []),
        f"--job-name={name}",
        f"--nodes={config.nodes_per_block}",
        "--ntasks-per-node=1",
        f"--signal=B:TERM@{min(math.ceil(_notice_s(config)), 2**16 - 1)}",
        "--no-requeue",
        "--export=ALL",
    ]


def sbatch_environment(config: FleetConfig, environment: Mapping[str, str]) -> dict[str, str]:
    """Ray is told of `fleet.gpus`, so no inherited variable may ask for other GPUs."""
    kept = dict(environment)
    for option in (*_GPU_COUNTS, *_RESOURCE_LISTS) if config.gpus else ():
        value = kept.pop(_variable(option), "")
        if others := [each for each in value.split(",") if each and each not in _gpu_entries(option, value)]:
            kept[_variable(option)] = ",".join(others)
    return kept


def sbatch_warnings(config: FleetConfig, environment: Mapping[str, str]) -> Iterator[str]:
    for option in (*_GPU_COUNTS, *_RESOURCE_LISTS) if config.gpus else ():
        if _gpu_entries(option, value := environment.get(_variable(option), "")):
            yield (
                f"{_variable(option)} is {quote(value)}, and the fleet ignores its GPUs. "
                "Only fleet.gpus and fleet.sbatch_options set those of a block."
            )
    for option, value in _given(config).items():
        if (count := _gpus_per_node(option, value, config.nodes_per_block)) not in (None, config.gpus):
            yield (
                f"fleet.sbatch_options has {quote(f'--{option}={value}')}, which gives a node {count:g} of GPU, "
                f"but Ray is told of fleet.gpus, which is {config.gpus}. Make them agree."
            )
    if _is_short(config):
        yield (
            f"fleet.walltime leaves little time beside a drain of {config.drain_seconds():g} s, and Slurm's warning "
            f"may come a minute early. So blocks will serve only briefly, and ask for just {_notice_s(config):g} s of "
            "notice. Raise fleet.walltime, or lower fleet.drain_s."
        )


def counts_gpus_per_job(config: FleetConfig, environment: Mapping[str, str]) -> bool:
    return bool(_given(config).get("gpus", sbatch_environment(config, environment).get("SBATCH_GPUS")))


def _walltime_s(config: FleetConfig) -> float:
    return math.inf if config.walltime is None else walltime_seconds(str(config.walltime))


def _is_short(config: FleetConfig) -> bool:
    """Whether a block that asked for its whole drain might be warned as it starts."""
    return config.drain_seconds() + SHUTDOWN_GRACE_S + _EARLY_S >= _walltime_s(config)


def _notice_s(config: FleetConfig) -> float:
    """How long before the wall time a block asks to be warned."""
    if _is_short(config):
        return max(SHUTDOWN_GRACE_S, _walltime_s(config) - _EARLY_S - SHUTDOWN_GRACE_S)
    return config.drain_seconds() + SHUTDOWN_GRACE_S


def _variable(option: str) -> str:
    return f"SBATCH_{option.upper().replace('-', '_')}"


def _gpu_entries(option: str, value: str) -> list[str]:
    entries = [each for each in value.split(",") if each]
    if option in _RESOURCE_LISTS:
        return [each for each in entries if _GPU_ENTRY.match(each)]
    return entries if option in _GPU_COUNTS else []


def _gpus_per_node(option: str, value: str, nodes: int) -> float | None:
    """None if the option asks for no GPUs, or if their number depends on the node. A node has one task."""
    entries = [re.split("[:=]", each.lower().removeprefix("gres")) for each in _gpu_entries(option, value)]
    kinds = {part.removeprefix("/") for parts in entries for part in parts}
    if not entries or option == "gpus-per-socket" or kinds & {"shard", "mps"}:
        return None
    count = sum(int(parts[-1]) if parts[-1].isdecimal() else parts != ["none"] for parts in entries)
    return count / nodes if option == "gpus" else count


def _given(config: FleetConfig) -> dict[str, str]:
    """The values in `fleet.sbatch_options`, by long option."""
    given = {}
    for option in config.sbatch_options:
        name, value = _name_and_value(_arguments(option))
        if name in _REFUSED:
            raise InputError(
                f"fleet.sbatch_options has {quote(option)}, whose jobs could not be followed. {_REFUSED[name]}"
            )
        given[name] = value
    return given


def _check_cluster(environment: Mapping[str, str]) -> None:
    """sbatch prefers SLURM_CLUSTERS to SBATCH_CLUSTERS. Among several clusters, an id doesn't name one job."""
    followed = environment.get("SLURM_CLUSTERS", "")
    name = "SLURM_CLUSTERS" if followed else "SBATCH_CLUSTERS"
    if (value := environment.get(name)) and (value != followed or "," in value or value.lower() == "all"):
        raise InputError(f"fleet: {name} is {quote(value)}, so its jobs could not be followed. {_OTHER_CLUSTER}")


def _arguments(option: str) -> Sequence[str]:
    """An option may be written as on an #SBATCH line, with a space before its value."""
    if not option.strip().startswith("-"):  # sbatch would take it for the script
        raise InputError(f'fleet.sbatch_options has {quote(option)}. Each must be one whole option, as "--mem=32G".')
    spaced = re.fullmatch(r"(--?[\w-]+)\s+(.+)", option.strip(), re.S)
    if spaced is None:
        return [option.strip()]
    return [f"{spaced[1]}={spaced[2]}"] if spaced[1].startswith("--") else spaced.groups()


def _name_and_value(arguments: Sequence[str]) -> tuple[str, str]:
    """As getopt reads them: a short option may follow others that take no value, and a long one may be cut short."""
    text = "".join(arguments)
    if short := re.fullmatch(r"-[HOQsv]*(\w)(.*)", text, re.S):
        return _SHORT.get(short[1], short[1]), short[2]
    name, _, value = text.removeprefix("--").partition("=")
    known = [each for each in (*_GPU_COUNTS, *_RESOURCE_LISTS, *_REFUSED) if each.startswith(name)]
    return known[0] if len(known) == 1 else name, value
