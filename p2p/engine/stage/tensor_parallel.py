"""A stage on several devices: a vLLM worker for each.

The first alone meets the node, so a step leaves as it does from one device. It tells the others
each call and step, and all run it together.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.multiproc_executor import set_multiprocessing_worker_envs

from p2p.engine import failures, steps
from p2p.engine.config import adopted_config
from p2p.engine.stage.siblings import Siblings
from p2p.engine.stage.worker import StageWorker
from p2p.errors import P2PError
from p2p.node.holding import Seat
from p2p.protocol.messages import Assignment, Method, Result, Setup, Step

# A lost worker breaks the first one's collective a moment before its own reason arrives.
_REASON_WAIT_S = 0.5


def stage_worker(
    seat: Seat, assignment: Assignment, setup: Setup, siblings: Siblings, index: int = 0
) -> StageWorker:
    if siblings.size > 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        set_multiprocessing_worker_envs(siblings.size)
    leads = siblings.size > 1 and index == 0
    if leads:
        siblings.tell("configure", setup)
    config = adopted_config(seat, assignment, setup)
    place = config, seat.settings.rank, siblings.meeting, seat.share.stages_on_gpu > 1, index
    return FirstWorker(siblings, *place) if leads else StageWorker(*place)


class FirstWorker(StageWorker):
    def __init__(self, others: Siblings, *place: Any) -> None:
        super().__init__(*place)
        self._others = others

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        try:
            self._others.tell(method, args)
            answers = [super().call(method, args), *self._others.answers()]
        except Exception as error:
            raise self._others.loss(_REASON_WAIT_S) or error from None
        # Workers hold like parts of the same layers, so only their free memory can differ.
        return min(answers) if method == "determine_available_memory" else answers[0]

    def load(self) -> dict[str, int | None] | None:
        sizes = super().load()
        # Every worker has mapped the group's shared memory. Its name would outlive a killed stage.
        shared = get_tp_group().mq_broadcaster.buffer
        shared.shared_memory.unlink()
        shared.is_creator = False
        return sizes

    def start(self, step: Step, scheduled: SchedulerOutput) -> Callable[[], Step | Result | None]:
        # Activations reach the others from device to device.
        grammar = step.grammar if self.rank == self.stages - 1 else None
        bare = msgspec.structs.replace(step, activations={}, times=[], grammar=grammar)
        try:
            self._others.tell("start", bare)
            return super().start(step, scheduled)
        except Exception as error:
            raise self._others.loss(_REASON_WAIT_S) or error from None


def follow_first_worker(seat: Seat, assignment: Assignment, siblings: Siblings, index: int) -> None:
    first, rank = siblings.first, seat.settings.rank
    with suppress(EOFError, ConnectionError):  # The stage has ended.
        try:
            while True:
                method, given = first.recv()
                with failures.explained(
                    rank, "running a step" if method == "start" else "starting"
                ):
                    if method == "configure":
                        worker = stage_worker(seat, assignment, given, siblings, index)
                    elif method == "start":
                        worker.start(given, steps.to_scheduler_output(given))
                    else:
                        first.send(worker.call(method, given))
                if method == "compile_or_warm_up_model":
                    envs.enable_envs_cache()
        except P2PError as error:
            first.send(error)
