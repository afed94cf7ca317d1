"""A whole pipeline on this machine: rank 0 in this process, and each other rank in a child."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from p2p.link.channel import Channel
from p2p.pipeline import devices, rank
from p2p.pipeline.child import Assignment
from p2p.pipeline.drafter import find_drafter
from p2p.ring import options
from p2p.settings import Settings

if TYPE_CHECKING:
    from p2p.engine.generator import Generator

_EXIT_WAIT_S = 5


@contextmanager
def lead_locally(settings: Settings, stages: int) -> Iterator["Generator"]:
    cores, workers = sorted(os.sched_getaffinity(0)), options.workers(settings.engine_options)
    shares = devices.share_out(stages, devices.visible_gpus(), cores, workers)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2p-")))
        # Variables left from a run between machines must not steer this one.
        together = dict.fromkeys(("iroh_peer_id", "iroh_seed", "key_file")) | {
            "world_size": stages,
            "rendezvous": folder,
            "iroh_relay": "off",
            "iroh_port": 0,
        }
        ranks = [settings.model_copy(update=together | {"rank": r}) for r in range(stages)]
        for each in ranks[1:]:
            rank.find_source(each, each.rank)
        find_drafter(settings, runs_here=True)
        children = {r: stack.enter_context(_child(ranks[r], shares[r])) for r in range(1, stages)}

        def watch(channel: Channel) -> None:
            for number, child in children.items():
                threading.Thread(target=_watch, args=(child, number, channel), daemon=True).start()

        shares[0].take()
        with rank.lead(ranks[0], shares[0], watch) as generator:
            yield generator


@contextmanager
def _child(settings: Settings, share: devices.Share) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own, Ctrl-C reaches it only as rank 0's word that the run is over.
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "p2p.pipeline.child"],
        stdin=subprocess.PIPE,
        stdout=sys.stderr.fileno(),
        start_new_session=True,
    )
    try:
        assert child.stdin is not None
        with child.stdin:
            values = settings.model_dump(mode="json")
            child.stdin.write(msgspec.json.encode(Assignment(values, share, os.getpid())))
        yield child
        child.wait(_EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        pass
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _watch(child: subprocess.Popen[bytes], number: int, channel: Channel) -> None:
    code = child.wait()
    if code == -signal.SIGKILL:
        channel.fail(
            f"rank {number} was killed. If the machine ran out of memory, lower --max-model-len "
            "or --max-num-seqs."
        )
    elif code != 0:
        channel.fail(f"rank {number} ended with exit code {code}.")
