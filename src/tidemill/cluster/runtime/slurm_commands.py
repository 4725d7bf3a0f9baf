"""Running Slurm's commands, unaffected by the variables of a job that this process may itself be in."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from tidemill.core.errors import InputError

TIMEOUT_S = 60.0

_UNREACHABLE = re.compile("Unable to contact slurm controller|timed out|Zero Bytes were transmitted|try again", re.I)
# The first would filter our jobs, or change what a submission is. The rest describe the enclosing job and its step.
_NOT_INHERITED = re.compile(
    r"(SQUEUE|SCANCEL|SCONTROL)_|SBATCH_(WAIT|ARRAY_INX)$"
    r"|SLURMD?_(?!CONF|JWT|CLUSTERS)|SRUN_|CUDA_VISIBLE_DEVICES$|TMPDIR$"
)


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}


def run_command(
    command: Sequence[str],
    script: str = "",
    environment: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    timeout_s: float = TIMEOUT_S,
) -> str:
    """Returns stdout. Raises `OSError` if the controller doesn't answer, and `InputError` for a refusal."""
    try:
        finished = subprocess.run(
            command,
            input=script,
            env=clean_environment() if environment is None else environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C must not cut a submission short
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]} has not answered for {timeout_s:g} s.") from None
    if finished.returncode == 0:
        return finished.stdout
    message = finished.stderr.strip()[-2000:] or f"{command[0]} has exited with status {finished.returncode}."
    raise ConnectionError(message) if _UNREACHABLE.search(message) else InputError(message)
