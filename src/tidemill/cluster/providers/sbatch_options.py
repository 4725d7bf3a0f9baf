"""The options of a block's `sbatch`: ours, merged with the user's options and `SBATCH_*` variables."""

import math
import re
from collections.abc import Mapping, Sequence

from tidemill.cluster.autoscale.block_table import SHUTDOWN_GRACE_S
from tidemill.cluster.config import FleetConfig
from tidemill.core.errors import InputError, quote

_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_RESOURCE_LISTS = ("gres", "tres-per-task")
# Shards and MPS are parts of a GPU. `--gres=none` is a choice about GPUs too.
_GPU_IN_LIST = re.compile(r"(^|,)(gres[:/])?(gpu|shard|mps|none)([:=,]|$)", re.I)
_SHORT = {"G": "gpus", "M": "clusters", "a": "array", "W": "wait"}
_OTHER_CLUSTER = "Set SLURM_CLUSTERS to one cluster instead, which squeue and scancel heed too."
_ONE_JOB = "Remove it: a block is one job, which runs our script while the run goes on."
_REFUSED = {"clusters": _OTHER_CLUSTER, "cluster": _OTHER_CLUSTER}
_REFUSED |= dict.fromkeys(["array", "wait", "wrap", "test-only"], _ONE_JOB)


def sbatch_options(config: FleetConfig, name: str, environment: Mapping[str, str]) -> list[str]:
    given = _given(config, environment)
    _check_cluster(environment)
    ours = {
        "partition": config.partition,
        "account": config.account,
        "time": config.walltime,
        "cpus-per-task": config.cpus,
    }
    # Clusters differ in how GPUs are requested, so the user's own request replaces ours.
    has_gpus = any(map(given.get, _GPU_COUNTS)) or any(_GPU_IN_LIST.search(given.get(e, "")) for e in _RESOURCE_LISTS)
    gres = ",".join(filter(None, [f"gpu:{config.gpus}", given.get("gres")]))  # only the last --gres counts
    return [
        *(f"--{option}={value}" for option, value in ours.items() if value is not None),
        *(argument for option in config.sbatch_options for argument in _arguments(option)),
        # Last, so that nothing overrides them.
        *([f"--gres={gres}"] if config.gpus and not has_gpus else []),
        f"--job-name={name}",
        f"--nodes={config.nodes_per_block}",
        "--ntasks-per-node=1",
        f"--signal=B:TERM@{min(math.ceil(config.drain_seconds() + SHUTDOWN_GRACE_S), 2**16 - 1)}",
        "--no-requeue",
        "--export=ALL",
    ]


def counts_gpus_per_job(config: FleetConfig, environment: Mapping[str, str]) -> bool:
    return bool(_given(config, environment).get("gpus"))


def _given(config: FleetConfig, environment: Mapping[str, str]) -> dict[str, str]:
    """The user's values by long option. As for sbatch, an option overrides its variable."""
    variables = {each: f"SBATCH_{each.upper().replace('-', '_')}" for each in (*_GPU_COUNTS, *_RESOURCE_LISTS)}
    given = {option: environment[variable] for option, variable in variables.items() if variable in environment}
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
