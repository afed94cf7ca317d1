"""Runs steps on this machine's worker, and passes each on round the ring."""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from p2p.engine import failures, steps, values
from p2p.engine.tensor_parallel import stage_worker as StageWorker
from p2p.link.channel import Channel
from p2p.ring.messages import Call, Finish, Reply, Result, Step
from p2p.ring.stamps import StageTime

log = logging.getLogger(__name__)

_MEMORY_EVERY_S = 0.25


def _peak_memory() -> tuple[int, int]:
    """Of this process, and of its GPU. getrusage would count what its parent had used too."""
    resident = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    on_gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    return 1024 * int(resident[1]) if resident else 0, on_gpu


class Stage:
    def __init__(self, config: VllmConfig, channel: Channel, shares_device: bool) -> None:
        self.worker = StageWorker(config, channel.rank, shares_device, lambda e: channel.fail(str(e)))
        self._channel = channel
        self._last_done = self._memory_read = 0.0
        self._memory = _peak_memory()
        # A GPU works on its own, so the next step is launched while this thread waits for it.
        self._sender = ThreadPoolExecutor(1, "p2p-sender") if self.worker.asynchronous else None

    def run(self, step: Step, scheduled: SchedulerOutput, arrived: float, size: int = 0) -> None:
        started = time.perf_counter()
        output = self.worker.start(step, scheduled)
        if self._sender is None:
            self._pass_on(output, arrived, size, started)
        else:
            self._sender.submit(self._pass_on, output, arrived, size, started)

    def _pass_on(
        self, output: Callable[[], Step | Result | None], arrived: float, size: int, started: float
    ) -> None:
        channel = self._channel
        try:
            if (message := output()) is None:
                return
            done = time.perf_counter()
            busy_s = done - max(started, self._last_done)
            message.times.append(StageTime(busy_s, done - arrived, arrived, size, *self._memory))
            self._last_done = done
            channel.send((channel.rank + 1) % channel.stages, message)
            if done - self._memory_read > _MEMORY_EVERY_S:
                self._memory, self._memory_read = _peak_memory(), done
        except Exception as error:
            channel.fail(str(failures.explain(channel.rank, "running a step", error)))

    def follow(self) -> None:
        """Do what rank 0 says until it ends the run."""
        channel = self._channel
        while True:
            received = channel.receive(Step, Call, Finish)
            match received.message:
                case Step() as step:
                    with failures.explained(channel.rank, "running a step"):
                        scheduled = steps.to_scheduler_output(step)
                        self.run(step, scheduled, received.at, received.size)
                case Call(method, args):
                    with failures.explained(channel.rank, "starting"):
                        answer = self.worker.call(method, values.unpack(args))
                        channel.send(0, Reply(values.pack(answer)))
                    if method == "compile_or_warm_up_model":
                        envs.enable_envs_cache()  # as rank 0's engine does: steps read many
                        log.info("ready")
                case Finish():
                    self.close()
                    return

    def close(self) -> None:
        """After a good run. After a failure the device may never answer, so do not wait for it."""
        if self._sender is not None:
            self._sender.shutdown()
        self.worker.close()
