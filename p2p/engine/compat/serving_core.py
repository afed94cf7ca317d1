"""vLLM's engine loop for a server, in the command's own process, and woken by a ring's results."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine import core as vllm_core

_IDLE_S = 0.001


class ServingCore(vllm_core.EngineCoreProc):
    ring: Any = None  # the executor, if it is a ring's

    def __init__(self, config: Any, executor: Any, addresses: Any) -> None:
        self._addresses = addresses
        self.generated_tokens = self.request_trips = 0
        super().__init__(config, True, "", executor, collect_stats=True)

    @contextmanager
    def _perform_handshakes(self, *_: Any) -> Iterator[Any]:
        """The front did not start this process, and has been told the addresses."""
        yield self._addresses

    def wake(self) -> None:
        self.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def stop(self) -> None:
        self.shutdown_state = vllm_core.EngineShutdownState.REQUESTED
        self.wake()

    def has_work(self) -> bool:
        return super().has_work() or (self.ring is not None and self.ring.result_is_back)

    def _process_engine_step(self) -> bool:
        """vLLM's sleeps after every result that no new step came with, which delays its token."""
        outputs, executed = self.step_fn()
        for client, batch in (outputs or {}).items():
            self.output_queue.put_nowait((client, batch))
            counts = [len(each.new_token_ids) for each in batch.outputs if each.new_token_ids]
            self.generated_tokens += sum(counts)
            self.request_trips += len(counts)
        self.post_step(executed)
        if not (executed or outputs or self.batch_queue):
            time.sleep(_IDLE_S)  # a request waits for its grammar
        return bool(executed)

    def _handle_inputs_while_waiting(self, future: Future[Any], stop_on_add: bool = False) -> bool:
        """vLLM's spins. Here a result wakes the same queue as a request does."""
        if self.ring is None:
            return bool(super()._handle_inputs_while_waiting(future, stop_on_add))
        with self.ring.waiting():
            while not (future.done() or self.ring.result_is_back):
                kind, request = self.input_queue.get()
                if self._deferred_inputs or kind not in vllm_core._INPUTS_HANDLED_DURING_STEP:
                    self._deferred_inputs.append((kind, request))
                    continue
                self._handle_client_request(kind, request)
                if stop_on_add and kind == EngineCoreRequestType.ADD:
                    return True
        return False
