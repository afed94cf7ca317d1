"""Runs steps on this machine's worker, and passes each on round the ring."""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from p2p.engine import failures, steps, values
from p2p.engine.stage import usage
from p2p.engine.stage.kv_room import KVRoom
from p2p.engine.stage.tensor_parallel import stage_worker
from p2p.node import process
from p2p.protocol.messages import Call, Finish, Method, Reply, Report, Result, Step
from p2p.protocol.recovery import Progress, Recall
from p2p.protocol.stamps import StageTime
from p2p.transport.channel import Channel, StageLost

log = logging.getLogger(__name__)

_MEMORY_EVERY_S = 0.25
_CLOSE_S = 30


class Stage:
    def __init__(
        self,
        config: VllmConfig,
        channel: Channel,
        shares_device: bool,
        progress: Progress | None = None,
    ) -> None:
        self.worker = stage_worker(config, channel.rank, shares_device, channel.fail)
        self._channel = channel
        self._last_done = self._memory_read = 0.0
        self._memory = usage.peak_memory()
        self._config, self._device = config, ""
        self._progress = progress or Progress()
        self._recall, self._process = Recall(), secrets.randbits(31)
        self._room = KVRoom(config, channel.rank, self.call)
        self._requests: set[str] = set()  # whose state the worker holds
        # A GPU works on its own, so the next step is launched while this thread waits for it.
        self._sender = ThreadPoolExecutor(1, "p2p-sender") if self.worker.asynchronous else None

    def run(self, step: Step, scheduled: SchedulerOutput, arrived: float, size: int = 0) -> None:
        started = time.perf_counter()
        self._progress.begun += 1
        self._requests.difference_update(step.finished, step.preempted)
        self._requests.update(request.id for request in step.new)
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
            message = output()
            self._progress.ended += 1
            if message is None:
                return
            done = time.perf_counter()
            busy_s = done - max(started, self._last_done)
            message.times.append(StageTime(busy_s, done - arrived, arrived, size, *self._memory))
            self._last_done = done
            channel.send((channel.rank + 1) % channel.stages, message)
            if done - self._memory_read > _MEMORY_EVERY_S:
                self._memory, self._memory_read = usage.peak_memory(), done
        except Exception as error:
            channel.fail(failures.explain(channel.rank, "running a step", error))

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        progress = self._progress
        progress.is_loading = True
        progress.begun += 1
        answer = self.worker.call(method, args)
        progress.ended += 1
        progress.is_loading = False
        if method == "compile_or_warm_up_model":
            self._device, self._memory = usage.device_name(self._config), usage.peak_memory()
        return answer

    def describe(self) -> Report:
        """From any thread."""
        return Report("", self._device, len(self._requests), *self._memory)

    def drop_requests(self) -> None:
        """After a loss: let the steps under way end, and forget every request."""
        if self._sender is not None:
            self._sender.submit(int).result()
        scheduled = SchedulerOutput.make_empty()
        scheduled.finished_req_ids, self._requests = self._requests, set()
        self.worker.start(steps.to_step(0, scheduled, None), scheduled)()

    def follow(self) -> None:
        """Do what rank 0 says until it ends the run. After StageLost, join and call this again."""
        self._recall.rewind()
        try:
            while self._obey():
                pass
        except StageLost:
            if self._requests or self._last_done:
                with failures.explained(self._channel.rank, "running a step"):
                    self.drop_requests()
            raise
        self.close()

    def _obey(self) -> bool:
        channel = self._channel
        received = channel.receive(Step, Call, Finish)
        match received.message:
            case Step() as step:
                with failures.explained(channel.rank, "running a step"):
                    self.run(step, steps.to_scheduler_output(step), received.at, received.size)
            case Call() as call:
                channel.send(0, self._recall.once(call, partial(self._answer, call)))
        return not isinstance(received.message, Finish)

    def _answer(self, call: Call) -> Reply:
        with failures.explained(self._channel.rank, "starting"):
            answer = self._room.call(call.method, values.unpack(call.args))
            reply = Reply(values.pack(answer), self._process)
        if call.method == "compile_or_warm_up_model":
            envs.enable_envs_cache()  # as rank 0's engine does: steps read many
            log.info("ready")
        return reply

    def close(self) -> None:
        """After a good run. After a failure the device may never answer, so do not wait for it."""
        stuck = f"rank {self._channel.rank} is stuck: its device did not answer as it closed."
        with process.deadline(_CLOSE_S, stuck):
            if self._sender is not None:
                self._sender.shutdown()
            self.worker.close()
