"""Shares out the devices of this machine, or of this allocation's nodes, among replicas."""

import itertools
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from p2p.deploy.cluster.replica import on_node
from p2p.deploy.fleet.config import Config
from p2p.errors import P2PError
from p2p.machine import devices


class Place(msgspec.Struct, frozen=True):
    """A node's devices, or one replica's share of them."""

    node: str | None  # None: this machine, without srun
    gpus: tuple[str, ...]
    cores: tuple[int, ...]

    @property
    def devices(self) -> int:
        return len(self.gpus or self.cores)

    def __str__(self) -> str:
        listed = ",".join(map(str, self.gpus or self.cores))
        return f"{self.node or ''} {'GPU' if self.gpus else 'core'} {listed}".strip()

    def confine(self, command: Sequence[str]) -> list[str]:
        if self.gpus:
            command = ["env", f"CUDA_VISIBLE_DEVICES={','.join(self.gpus)}", *command]
        else:
            command = ["taskset", "--cpu-list", ",".join(map(str, self.cores)), *command]
        return on_node(self.node, command) if self.node else list(command)


def here(node: str | None = None) -> Place:
    return Place(node, tuple(devices.visible_gpus()), tuple(sorted(os.sched_getaffinity(0))))


def survey() -> list[Place]:
    """All the devices of each node."""
    count = int(os.environ.get("SLURM_JOB_NUM_NODES") or 0)
    # The shell of salloc may be on a login node, whose devices are not the allocation's.
    if count == 0 or (count == 1 and "SLURMD_NODENAME" in os.environ):
        return [here()]
    names = _printed(["scontrol", "show", "hostnames"]).split()
    ask = [sys.executable, "-P", "-m", __name__]
    return [msgspec.json.decode(_printed(on_node(n, [*ask, n])), type=Place) for n in names]


def _printed(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise P2PError(f"cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode != 0:
        raise P2PError(f"cannot list this allocation's devices: {' '.join(done.stderr.split())}")
    return done.stdout


def share_out(nodes: Sequence[Place], config: Config) -> list[Place]:
    """A place for each replica, or fewer if GPUs run out. A replica stays on one node."""
    size = config.tensor_parallel_size
    least = 1 if size in (1, "auto") else config.stages * int(size)
    most = None if size == "auto" else config.stages * int(size)
    counts = [0] * len(nodes)
    for _ in range(config.max_replicas):
        fits = [
            i for i, n in enumerate(nodes) if not n.gpus or len(n.gpus) >= (counts[i] + 1) * least
        ]
        if fits:
            counts[max(fits, key=lambda i: nodes[i].devices / (counts[i] + 1))] += 1
    if sum(counts) < max(config.min_replicas, min(1, config.max_replicas)):
        key = "min_replicas" if sum(counts) else "stages or tensor_parallel_size"
        raise P2PError(
            f"a replica needs {least} of one node's GPUs, so there is room for {sum(counts)}. "
            f"Lower {key}."
        )
    shares = [cut(node, count, most) for node, count in zip(nodes, counts, strict=True) if count]
    return [place for row in itertools.zip_longest(*shares) for place in row if place]


def cut(node: Place, count: int, max_gpus: int | None) -> list[Place]:
    if not node.gpus:
        return [Place(node.node, (), s.cores) for s in devices.share_out(count, [], node.cores)]
    each = min(len(node.gpus) // count, max_gpus or len(node.gpus))
    return [Place(node.node, node.gpus[i * each :][:each], ()) for i in range(count)]


if __name__ == "__main__":
    print(msgspec.json.encode(here(sys.argv[1])).decode())
