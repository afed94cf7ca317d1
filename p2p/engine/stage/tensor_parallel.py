"""A stage on several devices: a vLLM worker for each, the first in the stage's own process.

The first worker alone meets the ring, so a step leaves as it does from one device, with no
further process on its way. It tells the others each call and step, and all run it together.
"""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import msgspec
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import configure_logging
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.multiproc_executor import set_multiprocessing_worker_envs

from p2p import logs
from p2p.engine import environment, failures, steps
from p2p.engine.compat import patches
from p2p.engine.stage import loader
from p2p.engine.stage.worker import StageWorker
from p2p.engine.stage.worker_processes import WorkerProcesses, end_this_process
from p2p.errors import P2PError
from p2p.protocol.messages import Method, Result, Step
from p2p.shards.locate import StageWeights

# A lost worker breaks the first one's collective a moment before its own reason arrives.
_REASON_WAIT_S = 0.5


def stage_worker(
    config: VllmConfig,
    rank: int,
    shares_device: bool = False,
    on_lost: Callable[[P2PError], None] = end_this_process,
) -> StageWorker:
    """`on_lost` is told, on any thread, why a further worker ended. It must end this process: a
    GPU waits for a lost peer forever, and so does whatever waits for that GPU."""
    if rank == 0:
        patches.allow_stages_of_different_sizes()
    if config.parallel_config.tensor_parallel_size == 1:
        return StageWorker(config, rank, shares_device)
    return FirstWorker(config, rank, on_lost)


class FirstWorker(StageWorker):
    def __init__(self, config: VllmConfig, rank: int, on_lost: Callable[[P2PError], None]) -> None:
        super().__init__(config, rank)
        self._others = WorkerProcesses(rank, on_lost)

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        try:
            if method == "load":
                self._start_others()
            self._others.tell(method, args)
            answers = [super().call(method, args), *self._others.answers()]
        except Exception as error:
            raise self._give_up(error) from None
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
            raise self._give_up(error) from None

    def close(self) -> None:
        self._others.expect_end()
        try:
            self._others.tell("close", ())
            super().close()
            self._others.wait()
        except BrokenPipeError:
            pass  # A group that has lost a worker can only go with the process.
        finally:
            self._others.kill()

    def _start_others(self) -> None:
        size = self.config.parallel_config.tensor_parallel_size
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        set_multiprocessing_worker_envs(size)
        for index in range(1, size):
            setup = self.config, loader.registered(), self.rank, index, self.meeting
            # vLLM has taught this pickler to carry a model's own config class.
            self._others.add(bytes(ForkingPickler.dumps(setup)))

    def _give_up(self, error: Exception) -> Exception:
        """The workers are out of step now. Returns the failure that came first."""
        cause = self._others.loss(_REASON_WAIT_S) or error
        self._others.kill()
        return cause


def follow_first_worker(
    first: Connection,
    config: VllmConfig,
    weights: StageWeights,
    rank: int,
    index: int,
    meeting: str,
) -> None:
    """Be a further worker, until the first closes or this one fails."""
    logs.configure("debug" if environment.is_debug() else None, rank)
    configure_logging(config.logging_config)
    patches.allow_many_steps_in_flight()  # it sizes the runner's staging buffers
    loader.register(weights)
    worker = StageWorker(config, rank, index=index, meeting=meeting)
    try:
        while True:
            method, given = first.recv()
            if method == "close":
                return worker.close()
            with failures.explained(rank, "running a step" if method == "start" else "starting"):
                if method == "start":
                    worker.start(given, steps.to_scheduler_output(given))
                else:
                    first.send(worker.call(method, given))
            if method == "compile_or_warm_up_model":
                envs.enable_envs_cache()
    except P2PError as error:
        first.send(error)
    except (EOFError, ConnectionError):
        pass  # The stage has ended.
