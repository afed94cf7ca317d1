"""The command that starts one replica, on this machine or across the nodes of this job."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from p2p.errors import P2PError

# -P: a folder called p2p in the job's working folder must not stand in for the package.
P2P = (sys.executable, "-P", "-m", "p2p")

_URL_FILE = "url"
# Left to itself, srun inherits neither the job's CPUs nor the GPUs that --exclusive brought.
_SRUN = (
    "exec srun --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=1 --cpu-bind=none"
    " ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}"
    ' ${SLURM_GPUS_ON_NODE:+--gres=gpu:$SLURM_GPUS_ON_NODE} "$@"'
)
_SET_HERE = ("model", "host", "port", "url-file", "rendezvous", "rank", "world-size")


def on_every_node(command: Sequence[str], nodes: int) -> list[str]:
    """One task on each node of the job that runs it, with all that the job has there.

    Task 0 runs on the first node, as the job's script does.
    """
    if nodes == 1:
        return list(command)
    return ["sh", "-c", _SRUN, "sh", f"--nodes={nodes}", f"--ntasks={nodes}", "--", *command]


def serve_flags(options: Mapping[str, Any]) -> list[str]:
    """A config's `engine_args`, as flags of `p2p serve`."""
    flags = []
    for key, value in options.items():
        name = str(key).strip().lstrip("-").replace("_", "-")
        if name in ("api-key", "hf-token"):
            raise P2PError(
                f"engine_args: {key} would show in the process list. Set VLLM_API_KEY or HF_TOKEN."
            )
        if name in _SET_HERE:
            raise P2PError(f"engine_args: {key} is set for each replica as it starts. Remove it.")
        if name == "tp":
            name = "tensor-parallel-size"
        if value is True:
            flags.append(f"--{name}")
        elif value is False and name == "speculate":  # YAML reads a bare `off` as false
            flags.append("--speculate=off")
        elif value is False:
            flags.append(f"--no-{name}")
        elif isinstance(value, list) and name == "layers":
            flags.append("--layers=" + ",".join(map(str, value)))
        elif isinstance(value, list):
            flags += [f"--{name}", *map(_as_word, value)]
        elif value not in (None, ""):
            flags.append(f"--{name}={_as_word(value)}")
    return flags


def _as_word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def serve_command(
    model: str, flags: Sequence[str], folder: Path, nodes: int = 1, host: str = "127.0.0.1"
) -> list[str]:
    """`p2p serve` on a free port, with a stage on each node. All nodes must see `folder`.

    The key is the caller's to set, as VLLM_API_KEY. Call `forget_url` before each start.
    """
    own = [f"--host={host}", "--port=0", f"--url-file={folder / _URL_FILE}"]
    if nodes > 1:
        own += [f"--rendezvous={folder}", f"--world-size={nodes}"]
    return on_every_node([*P2P, "serve", f"--model={model}", *flags, *own], nodes)


def forget_url(folder: Path) -> None:
    (folder / _URL_FILE).unlink(missing_ok=True)


def url(folder: Path) -> str | None:
    """`http://HOST:PORT` once the replica listens. Its /health says whether it is ready."""
    try:
        return (folder / _URL_FILE).read_text().strip()
    except OSError:
        return None
