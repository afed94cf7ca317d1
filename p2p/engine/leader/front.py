"""The process of vLLM's OpenAI server, which `p2p.serve.front` starts and talks to."""

import argparse
import asyncio
import logging
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from p2p.engine import environment, failures
from p2p.errors import P2PError
from p2p.node import process
from p2p.protocol.status import RingStatus
from p2p.serve.front import Connect, Start, Stop

# Rank 0 decides when to stop, and SLURM signals every process of a job.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STALE_S = 10
_LOOK_S = 0.02


class _Server:
    def __init__(self, pipe: Connection, start: Start, args: argparse.Namespace) -> None:
        self._pipe, self._start, self._args = pipe, start, args
        self._app: Any = None
        self._heard_at = 0.0

    def latest(self) -> RingStatus:
        if time.monotonic() - self._heard_at < _STALE_S:
            return self._status
        reason = f"rank 0 is stuck: its engine has not run for {_STALE_S} s."
        return msgspec.structs.replace(self._status, state="broken", reason=reason)

    async def run(self) -> None:
        from vllm.entrypoints.launchers.api_server import entry
        from vllm.entrypoints.openai.models.protocol import LoRAModulePath
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        from p2p.engine.compat import front, open_ended
        from p2p.engine.leader import limits

        limits.enforce()
        open_ended.install()
        front.hide_request_ids()
        args = self._args
        self._connect: Connect = self._pipe.recv()
        self._config = config = pickle.loads(self._connect.config)
        self._engine = AsyncLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            enable_log_requests=args.enable_log_requests,
            disable_log_stats=args.disable_log_stats,
            client_addresses={
                "input_address": self._connect.input_address,
                "output_address": self._connect.output_address,
            },
        )
        self._status, self._heard_at = self._pipe.recv(), time.monotonic()
        args.model, args.structured_outputs_config = (
            self._connect.model,
            config.structured_outputs_config,
        )
        args.served_model_name = args.served_model_name or [config.model_config.served_model_name]
        if args.fingerprint_mode == "full" and self._connect.fingerprint:
            args.fingerprint_mode, args.fingerprint_value = "custom", self._connect.fingerprint
        if self._connect.tool_parser and not args.tool_call_parser:
            args.tool_call_parser, args.enable_auto_tool_choice = self._connect.tool_parser, True
        args.lora_modules = [LoRAModulePath(*each) for each in self._connect.adapters.items()]
        front.wrap_middleware(self._extend)
        listening = socket.socket(fileno=self._start.socket_fd)
        args.host, args.port = listening.getsockname()[:2]
        announcing = asyncio.create_task(self._announce())
        await (await entry.build_and_serve(self._engine, args.host, listening, args))
        announcing.cancel()

    def _extend(self, args: argparse.Namespace, app: Any, add_vllms: Callable[[], None]) -> None:
        from vllm.v1.metrics.prometheus import get_prometheus_registry

        from p2p.serve import metrics, middleware

        self._app = app
        get_prometheus_registry().register(metrics.RingCollector(self.latest))
        get_prometheus_registry().register(metrics.AuditCollector(self._start.pool_file))
        room = self._config.scheduler_config.max_num_seqs, self._connect.max_queued
        gate, keep_alive_s = self._start.gate, args.sse_keep_alive_interval
        kind = self._start.pool_file, self._config.model_config.runner_type == "generate"
        app.add_middleware(middleware.Middleware, gate, self.latest, *room, keep_alive_s, *kind)
        args.allowed_origins, args.sse_keep_alive_interval = list(gate.origins.allowed), 0
        add_vllms()
        app.add_middleware(middleware.OwnOrigins, gate.origins)

    async def _announce(self) -> None:
        while not (self._app and getattr(getattr(self._app.state, "server", 0), "started", 0)):
            await asyncio.sleep(_LOOK_S)
        loop = asyncio.get_running_loop()
        for number in _SIGNALS:
            loop.add_signal_handler(number, lambda: None)
        threading.Thread(target=self._listen, args=(loop,), daemon=True).start()
        self._pipe.send("https" if self._args.ssl_certfile else "http")

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            try:
                message = self._pipe.recv()
            except (EOFError, OSError):
                os._exit(1)
            if isinstance(message, Stop):
                loop.call_soon_threadsafe(self._stop, message.at_once)
            else:
                self._status, self._heard_at = message, time.monotonic()

    def _stop(self, at_once: bool) -> None:
        from vllm.v1.engine.exceptions import EngineDeadError

        self._app.state.server.should_exit = True
        if at_once:
            logging.disable()  # vLLM would log a traceback for each request
            self._engine.output_processor.propagate_error(EngineDeadError())


def main(pipe: Connection) -> int:
    start: Start = pipe.recv()
    process.ignore_stop_signals()
    os.environ.pop("VLLM_API_KEY", None)  # the gate checks it
    os.environ["VLLM_ENGINE_READY_TIMEOUT_S"] = str(2**31 // 1000)  # the engine has its own limits
    environment.prepare(0, (), start.log_level)
    try:
        with failures.explained(0, "starting the HTTP server"):
            import uvloop

            from p2p.engine.leader import server_flags

            args, options = server_flags.parse(start.flags, start.log_level is not None)
            pipe.send(options)
            if start.socket_fd is not None:
                max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
                uvloop.run(_Server(pipe, start, args).run())
    except P2PError as error:
        pipe.send(error)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(Connection(int(sys.argv[1]))))  # vLLM's teardown takes seconds, and saves nothing
