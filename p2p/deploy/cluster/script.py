"""Job scripts. What a user typed reaches the job as text, with only `env_vars` expanded."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from p2p.deploy.cluster import variables
from p2p.deploy.cluster.resources import Resources
from p2p.errors import P2PError


def render(
    resources: Resources,
    nodes: int,
    command: Sequence[str],
    options: Mapping[str, str | None],
    activation: str | None = None,
) -> str:
    """A job with one task on each node. `command` replaces the shell, and so gets its signals.

    `activation` is shell code, which runs before the variables are set.
    """
    shape = {"nodes": str(nodes), "ntasks-per-node": "1", "open-mode": "append", "export": "ALL"}
    if cpus := resources.least_cpus(nodes):
        shape["cpus-per-task"] = str(cpus)
    lines = ["#!/bin/bash"]
    for name, value in (resources.options | shape | dict(options)).items():
        lines.append(f"#SBATCH --{name}" + ("" if value is None else f"={_quoted(value)}"))
    lines.append("")
    if activation:
        # Such scripts read unset variables, and would take the job's arguments for their own.
        lines += ['p2p_arguments=("$@")', "set -e --", f"eval {shlex.quote(activation)}"]
        lines.append('set -- "${p2p_arguments[@]}"')
    lines.append("set -euo pipefail")
    exported = resources.env_vars.items()
    lines += [f"export {name}={variables.for_shell(text)}" for name, text in exported if text]
    return "\n".join([*lines, f'exec {shlex.join(command)} "$@"', ""])


def log_path(folder: Path, pattern: str) -> str:
    """For --output. Only `pattern` may hold SLURM's fields, such as %j."""
    if "\\" in str(folder):
        raise P2PError(f"SLURM cannot write logs in {folder}: rename it without the backslash.")
    return f"{str(folder).replace('%', '%%')}/{pattern}"


def _quoted(value: str) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    if not value.isprintable():
        raise P2PError(f"{value!r} cannot be given to sbatch: it must be one line of text.")
    if shlex.quote(value) == value:
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
