"""The bash script of a job. Every argument in it is quoted, and it never contains a token."""

import shlex
from collections.abc import Sequence

_TERM_AT_SIGNAL = "while read -r; do case $REPLY in *SIGTERM* | *SIGUSR1*) kill -TERM $$; break ;; esac; done"


def job_script(
    setup: Sequence[str], command: Sequence[str], others: Sequence[Sequence[str]] = (), listener: str | None = None
) -> str:
    """`command` starts the first node, and `others` start the rest. SIGTERM to the script drains the first.

    So does a signal's name from `listener`, which is bash that runs beside a single node. A prolog may print too.
    """
    lines = ["#!/usr/bin/env bash"]
    for line in setup:
        # Not `set -e`, which breaks the activation scripts of many environments.
        report = f"printf 'fleet.setup: this line failed with status %s: %s\\n' \"$?\" {shlex.quote(line)} >&2"
        lines.append(f"eval -- {shlex.quote(line)} || {{ {report}; exit 1; }}")
    if not others:
        if listener:  # its input is a pipe that it holds both ends of, and so never ends
            lines.append(f"{listener} <> <(:) | {_TERM_AT_SIGNAL} &")
        return "\n".join([*lines, f"exec {shlex.join(command)}", ""])
    lines += [f"{shlex.join(each)} &" for each in [*others, command]]
    # A signal ends `wait`, and the job must last until every node has left.
    lines += ["first=$!", "set +e", "trap 'kill -TERM \"$first\"' TERM", "until wait; do :; done", ""]
    return "\n".join(lines)
