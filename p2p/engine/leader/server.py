"""The scheduler when it serves: vLLM's own engine loop, fed by the front process."""

import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import cloudpickle
from vllm import envs
from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.v1.engine.utils import EngineZmqAddresses

from p2p.engine import failures
from p2p.engine.compat.serving_core import ServingCore
from p2p.engine.leader import core, parsers
from p2p.engine.leader.context import Leader
from p2p.engine.leader.observer import Observer
from p2p.errors import P2PError
from p2p.node.holding import adapters_of
from p2p.serve.front import Connect, Front, Stop

_PUBLISH_S = 0.25


class Server:
    def __init__(self, leader: Leader, front: Front, fingerprint: str | None) -> None:
        self.leader, self._front = leader, front
        self._is_draining = False
        self._failure: P2PError | None = None
        # Only this user can enter it, so no one else can reach the engine past the front.
        self._folder = tempfile.TemporaryDirectory(prefix="p2p-", dir=envs.VLLM_RPC_BASE_PATH)
        sockets = [f"ipc://{self._folder.name}/{name}" for name in ("in", "out")]
        settings, tool_parser = leader.settings, None
        if settings.parsers == "auto":
            has_own = "reasoning_parser" in settings.engine_options
            tool_parser = parsers.choose(leader.config, has_own)
        maybe_register_config_serialize_by_value()
        pickled = cloudpickle.dumps(leader.config)
        connect = Connect(
            pickled,
            settings.model,
            fingerprint,
            sockets[0],
            sockets[1],
            settings.max_queued,
            tool_parser,
            {each.name: str(each.store.folder) for each in adapters_of(settings)},
        )
        # It may still be importing, and the message is larger than the pipe.
        sending = threading.Thread(target=front.send, args=(connect,), daemon=True)
        sending.start()

        addresses = EngineZmqAddresses(sockets[:1], sockets[1:])
        with core.executor_class(leader) as executor:
            self._core = ServingCore(leader.config, executor, addresses)
        self._core.ring = core.attach(self._core, leader)
        if leader.ring is not None:
            leader.ring.wake = self._core.wake
        self._status = Observer(leader, self._core)
        front.engine_options()
        sending.join()

    def run(self, on_serving: Callable[[str], None]) -> None:
        """Until `drain` has let the last request end. `on_serving` is given the URL's scheme."""
        threading.Thread(target=self._publish, name="p2p-status", daemon=True).start()
        threading.Thread(target=self._watch_front, args=(on_serving,), daemon=True).start()
        with failures.explained(0, "serving"), suppress(SystemExit):
            self._core.run_busy_loop()
        if self._failure is not None:
            raise self._failure
        if self.leader.ring is not None:
            self.leader.ring.check_failure()

    def drain(self) -> None:
        self._is_draining = True
        self._front.send(Stop())

    def close(self) -> None:
        self._folder.cleanup()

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
                self._failure = error
                if self.leader.ring is not None:
                    self.leader.ring.fail(error)
        self._core.stop()
