"""The command that starts one replica, on this machine or across the nodes of this job."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

# -P: a folder called p2p in the job's working folder must not stand in for the package.
P2P = (sys.executable, "-P", "-m", "p2p")

_URL_FILE = "url"


def on_every_node(command: Sequence[str], nodes: int) -> list[str]:
    """One task on each of this job's nodes, with all that the job has there.

    Task 0 runs on the first node, as the job's script does.
    """
    if nodes == 1:
        return list(command)
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # srun does not inherit it from 22.05 on
        srun.append(f"--cpus-per-task={cpus}")
    return [*srun, "--export=ALL", "--kill-on-bad-exit=1", "--input=none", "--", *command]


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
