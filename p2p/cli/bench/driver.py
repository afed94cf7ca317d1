"""One host's process of a system under test.

Its assignment is the first line of standard input. On host 0, each later line is an order, and each
is answered on standard output.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec

from p2p import logs
from p2p.cli.bench import checkout
from p2p.cli.bench.cases import Emulation, Kind
from p2p.cli.bench.measure import cut_in_use, measure
from p2p.cli.bench.runs import Run, Workload
from p2p.engine import environment, launch
from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.settings import Settings


class Assignment(msgspec.Struct):
    kind: Kind
    settings: dict[str, Any]
    cores: tuple[int, ...]
    emulation: Emulation | None
    addresses: list[str]  # of every host
    parent: int


class Order(msgspec.Struct):
    workload: Workload
    depth: int | None


class Ready(msgspec.Struct, tag=True):
    cut: tuple[int, ...]


class Done(msgspec.Struct, tag=True):
    run: Run


class Failed(msgspec.Struct, tag=True):
    reason: str


def _serve(replies: BinaryIO, run: Callable[[Order], Run]) -> None:
    _reply(replies, Ready(cut_in_use()))
    for line in sys.stdin.buffer:
        _reply(replies, Done(run(msgspec.json.decode(line, type=Order))))


def _reply(replies: BinaryIO, reply: Ready | Done | Failed) -> None:
    replies.write(msgspec.json.encode(reply) + b"\n")


def _ring(assignment: Assignment, settings: Settings, replies: BinaryIO) -> None:
    if emulation := assignment.emulation:
        environment.prepare(settings.rank, (), settings.log_level)
        checkout.load("emulated", "--emulate-gpus").install(emulation)
    if settings.rank > 0:
        launch.follow(settings)
        return
    with launch.lead(launch.generator, settings) as generator:
        _serve(replies, lambda order: measure(generator, order.workload, order.depth))


def _stock(assignment: Assignment, settings: Settings, replies: BinaryIO) -> None:
    assert settings.layers is not None
    node, addresses = settings.rank, assignment.addresses
    os.environ.update(VLLM_HOST_IP=addresses[node], GLOO_SOCKET_IFNAME="wan")
    environment.prepare(node, settings.layers, settings.log_level)
    from p2p.engine import stock

    options = settings.engine_options
    config = stock.configure(settings.model, node, len(addresses), addresses[0], options)
    if node > 0:
        stock.follow(config)
        return
    generator = stock.lead(config, settings)
    _serve(replies, lambda order: measure(generator, order.workload))


def _transformers(_: Assignment, settings: Settings, replies: BinaryIO) -> None:
    from p2p.cli.bench.batched import Batched

    batched = Batched(settings.model, settings.dtype or "auto", bool(settings.trust_remote_code))
    _serve(replies, lambda order: batched.measure(order.workload))


def main() -> int:
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    Share(cores=assignment.cores).take()
    # Whatever a library prints goes to standard error, and cannot be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = Settings(**assignment.settings).model_copy(update={"rejoin_timeout": 0})
    logs.configure(settings.log_level or "warning", settings.rank)
    be = {"ring": _ring, "stock": _stock, "transformers": _transformers}[assignment.kind]
    try:
        be(assignment, settings, replies)
    except P2PError as error:
        _reply(replies, Failed(str(error)))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # vLLM's teardown takes seconds, and there is nothing to save.
