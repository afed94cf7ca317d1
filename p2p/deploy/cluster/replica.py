"""The command that starts one replica, on this machine or across the nodes of this job."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from p2p.deploy.cluster import slurm
from p2p.deploy.cluster.resources import Resources
from p2p.errors import P2PError

# -P: a folder called p2p in the job's working folder must not stand in for the package.
P2P = (sys.executable, "-P", "-m", "p2p")

_URL_FILE = "url"
_SETTINGS = ("P2P_", "VLLM_")
_SET_HERE = ("model", "host", "port", "url-file", "rendezvous", "rank", "world-size")


def on_every_node(command: Sequence[str], nodes: int) -> list[str]:
    """One task on each node of the job that runs it, with all that the job has there.

    Task 0 runs on the first node, as the job's script does.
    """
    return list(command) if nodes == 1 else [*P2P, "srun", "--", *command]


def on_node(node: str, command: Sequence[str]) -> list[str]:
    """With all that the job has there, whatever else runs on it."""
    return [*P2P, "srun", f"--node={node}", "--", *command]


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
        elif value is False and name == "speculate":  # YAML 1.1 reads a bare `off` as false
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


def check_start(
    model: str, flags: Sequence[str], nodes: int, gpus: int | None, resources: Resources
) -> None:
    """Refuses what `p2p serve` would on `nodes` nodes of `gpus` GPUs each, and starts nothing."""
    command = [sys.executable, "-P", "-m", "p2p.cli.serve_check", str(gpus or 0)]
    inherited = slurm.inherited()
    # Others, such as PATH, may be right only on a node.
    own = {k: v for k, v in resources.environment(inherited).items() if k.startswith(_SETTINGS)}
    done = subprocess.run(
        [*command, f"--model={model}", *flags, *[f"--world-size={nodes}"] * (nodes > 1)],
        env=inherited | own | {"HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}."
        raise P2PError(f"a replica could not start: {cause}")


def forget_url(folder: Path) -> None:
    (folder / _URL_FILE).unlink(missing_ok=True)


def url(folder: Path) -> str | None:
    """`http://HOST:PORT` once the replica listens. Its /health says whether it is ready."""
    try:
        return (folder / _URL_FILE).read_text().strip()
    except OSError:
        return None
