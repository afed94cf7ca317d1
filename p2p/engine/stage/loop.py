"""A worker's main loop: takes a step or a call from the node, and gives back what came of it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput

from p2p.engine import failures, steps, usage, values
from p2p.engine.kv_room import KVRoom
from p2p.engine.speculation.branches import Output
from p2p.engine.stage import tensor_parallel
from p2p.engine.stage.siblings import Siblings
from p2p.errors import P2PError
from p2p.machine.priority import wake_promptly
from p2p.node.holding import Seat
from p2p.node.pipe import Pipe
from p2p.protocol import messages, options
from p2p.protocol.messages import Abort, Assignment, Call, Done, Drafted, Reply, Report, Setup, Step
from p2p.protocol.sealing import Seal
from p2p.protocol.stamps import StageTime

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.25
# These are answered anew in each epoch.
_EACH_EPOCH = ("set_reasoning", "use_adapters", "add_adapter", "set_key")


class StageLoop:
    def __init__(
        self,
        node: Pipe,
        seat: Seat,
        assignment: Assignment,
        siblings: Siblings,
        leads: bool,
        give_up: Callable[[P2PError], None],
    ) -> None:
        self._node, self._seat, self._assignment = node, seat, assignment
        self._siblings, self._leads, self._give_up = siblings, leads, give_up
        self._rank = seat.settings.rank
        self._epoch = self._stage = 0  # In a pool, its place may differ from plan to plan.
        # Each epoch begins with the same calls. Answering from memory keeps the weights.
        self._answered: list[tuple[Call, Reply]] = []
        self._calls_in_epoch = 0
        self._requests: set[str] = set()  # whose state the worker holds
        self._sender: ThreadPoolExecutor | None = None
        self._seal: Seal | None = None  # at either end of a ring that has a middle
        self._device, self._memory = "", usage.peak_memory()
        self._last_done = self._reported_at = 0.0

    def run(self) -> None:
        while True:
            frame, arrived = self._node.receive()
            with failures.explained(self._rank, "running a step"):
                if (header := messages.header_of(frame)).epoch != self._epoch:
                    self._begin(header.epoch)
                self._stage = header.stage
                message = messages.decode(frame)
                if isinstance(message, Step):
                    self._step(message, arrived, len(frame))
                    self._draft_ahead()
                elif not self._call(message):
                    return

    def _begin(self, epoch: int) -> None:
        """Let the steps under way end, and forget every request."""
        if self._sender is not None:
            self._sender.submit(int).result()
        if self._last_done:
            scheduled = SchedulerOutput.make_empty()
            scheduled.finished_req_ids, self._requests = self._requests, set()
            self._start(steps.to_step(0, scheduled, None))()
            self._report()
        self._epoch, self._calls_in_epoch, self._seal = epoch, 0, None

    def _step(self, step: Step, arrived: float, size: int) -> None:
        started = time.perf_counter()
        if self._seal and self._stage:
            step = self._seal.open(step)
        self._requests.difference_update(step.finished, step.preempted)
        self._requests.update(request.id for request in step.new)
        is_waited_for = step.is_window and self._worker.branches is not None
        if is_waited_for and self._sender is not None:
            self._sender.submit(int).result()
        output = self._start(step)
        if self._sender is None or is_waited_for:
            self._pass_on(output, arrived, size, started)
        else:
            self._sender.submit(self._pass_on, output, arrived, size, started)

    def _start(self, step: Step) -> Output:
        def start(step: Step) -> Output:
            return self._worker.start(step, steps.to_scheduler_output(step))

        branches = self._worker.branches
        return branches.run(step, start) if branches else start(step)

    def _draft_ahead(self) -> None:
        branches = self._worker.branches
        while branches and branches.model and not self._node.has_frame():
            if (suggestion := branches.suggest()) is None:
                return
            self._send(Drafted(suggestion), self._stage)

    def _pass_on(self, output: Output, arrived: float, size: int, started: float) -> None:
        try:
            message, done = output(), time.perf_counter()
            if message is not None:
                busy_s = done - max(started, self._last_done)
                message.times.append(
                    StageTime(busy_s, done - arrived, arrived, size, *self._memory)
                )
            self._last_done = done
            if self._seal and isinstance(message, Step):
                message = self._seal.close(message)
            self._send(message or Done(), self._stage + isinstance(message, Step))
            if done - self._reported_at > _REPORT_EVERY_S or not self._requests:
                self._report()
        except Exception as error:
            self._give_up(failures.explain(self._rank, "running a step", error))

    def _call(self, call: Call) -> bool:
        """False if this process was set up in another way, which vLLM cannot undo."""
        if call.method in _EACH_EPOCH:
            with failures.explained(self._rank, "starting"):
                self._send(Reply(values.pack(self._answer(call))), self._stage)
            return True
        if self._calls_in_epoch == len(self._answered):
            with failures.explained(self._rank, "starting"):
                self._answered.append((call, Reply(values.pack(self._answer(call)))))
        earlier, reply = self._answered[self._calls_in_epoch]
        self._calls_in_epoch += 1
        why = f"rank {self._rank} is loading again, for a new rank 0's settings or KV cache."
        self._send(reply if earlier == call else Abort(why, "left", self._rank), self._stage)
        return earlier == call

    def _answer(self, call: Call) -> Any:
        args = values.unpack(call.args)
        if call.method == "configure":
            return self._configure(msgspec.convert(args, Setup))
        if call.method == "set_key":
            self._seal = Seal(*args)
            return None
        answer = self._room.call(call.method, args)
        if call.method == "compile_or_warm_up_model":
            envs.enable_envs_cache()  # as vLLM's engine does: steps read many
            self._device = usage.device_name(self._worker.config)
            self._report()
            log.log(logging.DEBUG if self._leads else logging.INFO, "ready")
        return answer

    def _configure(self, setup: Setup) -> None:
        settings, assignment = self._seat.settings, self._assignment
        if not self._leads:
            for note in options.overruled(settings.engine_options, setup.options):
                log.warning("%s", note)
            if assignment.speculation and not setup.draft_tokens:
                log.warning("not speculating, since rank 0 does not")
        worker = tensor_parallel.stage_worker(self._seat, assignment, setup, self._siblings)
        # A later stage passes on what kind it was sent.
        worker.transport.int8 = self._rank == 0 and settings.activations == "int8"
        kv_bytes = assignment.hold.kv_bytes // self._siblings.size if assignment.hold else None
        self._worker, self._room = worker, KVRoom(worker.config, self._rank, worker.call, kv_bytes)
        if worker.asynchronous:
            # A GPU works on its own, so the next step is launched while this thread waits for it.
            self._sender = ThreadPoolExecutor(1, "p2p-sender")
            wake_promptly()  # Both threads only start the device's work, or pass it on.

    def _report(self) -> None:
        self._memory, self._reported_at = usage.peak_memory(), time.perf_counter()
        report = Report("", self._device, len(self._requests), *self._memory)
        report.block_bytes = self._room.block_bytes
        report.drafts_ahead = bool(self._worker.branches and self._worker.branches.model)
        self._send(report, self._stage)

    def _send(self, message: messages.Message, stage: int) -> None:
        self._node.send(messages.encode(message, self._epoch, stage))
