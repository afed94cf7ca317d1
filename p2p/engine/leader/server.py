"""Rank 0's engine when it serves: vLLM's own engine loop, fed by the front process."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import cloudpickle
from vllm import envs
from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine import core as vllm_core
from vllm.v1.engine.utils import EngineZmqAddresses

from p2p.engine import failures
from p2p.engine.leader import core
from p2p.engine.leader import observer as status
from p2p.engine.leader.executor import RingExecutor
from p2p.errors import P2PError
from p2p.serve.front import Connect, Front, Stop

if TYPE_CHECKING:
    from p2p.node.rank import Leader

_PUBLISH_S = 0.25
_IDLE_S = 0.001


class _Core(vllm_core.EngineCoreProc):
    def __init__(self, config: Any, ring: RingExecutor | None, addresses: Any) -> None:
        self.ring, self._addresses = ring, addresses
        self.generated_tokens = self.request_trips = 0
        with core.executor_class(config, ring) as executor:
            super().__init__(config, True, "", executor, collect_stats=True)

    @contextmanager
    def _perform_handshakes(self, *_: Any) -> Iterator[Any]:
        """The front did not start this process, and has been told the addresses."""
        yield self._addresses

    def wake(self) -> None:
        self.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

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


class Server:
    def __init__(
        self, leader: "Leader", front: Front, model: str, fingerprint: str | None, most_queued: int
    ) -> None:
        self._front, self._channel = front, leader.channel
        self._is_draining = False
        # Only this user can enter it, so no one else can reach the engine past the front.
        self._folder = tempfile.TemporaryDirectory(prefix="p2p-", dir=envs.VLLM_RPC_BASE_PATH)
        sockets = [f"ipc://{self._folder.name}/{name}" for name in ("in", "out")]
        maybe_register_config_serialize_by_value()
        pickled = cloudpickle.dumps(leader.config)
        connect = Connect(pickled, model, fingerprint, sockets[0], sockets[1], most_queued)
        # It may still be importing, and the message is larger than the pipe.
        sending = threading.Thread(target=front.send, args=(connect,), daemon=True)
        sending.start()

        ring = leader.load_ring()
        self._core = _Core(leader.config, ring, EngineZmqAddresses(sockets[:1], sockets[1:]))
        core.attach(self._core, ring, leader.watchdog.progress)
        leader.channel.wake = self._core.wake
        self._status = status.Observer(leader, self._core, ring)
        front.engine_options()
        sending.join()

    def can_go_on(self) -> bool:
        return self._channel.loss is None

    def run(self, on_serving: Callable[[str], None]) -> None:
        """Until `drain` has let the last request end. `on_serving` is given the URL's scheme."""
        threading.Thread(target=self._publish, name="p2p-status", daemon=True).start()
        threading.Thread(target=self._watch_front, args=(on_serving,), daemon=True).start()
        with failures.explained(0, "serving"), suppress(SystemExit):
            self._core.run_busy_loop()
        self._channel.check_failure()

    def drain(self) -> None:
        self._is_draining = True
        self._front.send(Stop())

    def close(self) -> None:
        if self._core.ring is not None:
            self._core.ring.stage.close()

    def _publish(self) -> None:
        while True:
            self._front.send(self._status.now(self._is_draining))
            time.sleep(_PUBLISH_S)

    def _watch_front(self, on_serving: Callable[[str], None]) -> None:
        try:
            on_serving(self._front.receive())
            self._front.is_serving = True
            self._front.receive()
        except P2PError as error:
            if not self._is_draining:
                self._channel.fail(error)
        self._core.shutdown_state = vllm_core.EngineShutdownState.REQUESTED
        self._core.wake()
