"""A member's workers: starts and ends them until they are those of the leader's orders."""

import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from p2p import files
from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.node import pipe
from p2p.node.fork_server import ForkServer
from p2p.node.holding import Seat
from p2p.node.pool.stock import Stock
from p2p.node.worker import Worker
from p2p.protocol import messages, options, speculation
from p2p.protocol.messages import Abort, Assignment, Errand
from p2p.protocol.pool_messages import Hold, Machine, Orders
from p2p.settings import Settings
from p2p.shards.files import GIB, disk_errors
from p2p.shards.headers import Tensor, encode_header, read_header
from p2p.shards.store import Store


def seat_for(settings: Settings, shares: Sequence[Share], _: int, assignment: Assignment) -> Seat:
    """In the worker's process. Nothing that a leader's config names is to be downloaded."""
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"
    assert assignment.hold is not None
    place = {"rank": int(assignment.hold.start > 0), "world_size": len(assignment.split)}
    return Seat(
        settings.model_copy(update=place | assignment.settings), shares[assignment.hold.device]
    )


class Crew:
    """But for the methods that block, it lives on the node's event loop."""

    def __init__(
        self,
        settings: Settings,
        forks: ForkServer,
        on_frame: Callable[[memoryview], None],
        on_end: Callable[[Hold, Abort], None],
    ) -> None:
        self.orders = Orders()
        self.is_halved = False  # whether its two devices are the halves of one
        self.workers: dict[Hold, Worker] = {}
        self.ending: list[concurrent.futures.Future[str]] = []
        self._settings, self._forks, self._on_frame, self._on_end = (
            settings,
            forks,
            on_frame,
            on_end,
        )
        self._failed: set[Hold] = set()  # since the last orders
        self._found: list[Machine] = []
        self._numbers = itertools.count()

    def measure(self, devices: int) -> tuple[Machine, ...]:
        """Each device, with what this machine offers of it. It blocks."""
        for device in range(1 if self.is_halved else devices):
            with self.errand(device, "measuring") as worker:
                said = messages.decode(worker.receive()[0])
            if isinstance(said, Abort):
                raise P2PError(said.reason)
            self._found += said.machines
        if self.is_halved:
            [whole] = self._found
            half = replace(whole, name=f"{whole.name} (half)", usable_bytes=whole.usable_bytes // 2)
            self._found = [half, half]
        count, cap = options.workers(self._settings.engine_options), self._settings.memory
        total = sum(machine.usable_bytes for machine in self._found) or 1
        return tuple(
            replace(
                machine,
                count=1 if machine.is_cpu else count,
                offered_bytes=machine.usable_bytes * (1 if machine.is_cpu else count)
                if cap is None
                else int(cap * GIB * machine.usable_bytes / total),
            )
            for machine in self._found
        )

    @contextmanager
    def errand(self, device: int, task: Errand) -> Iterator[pipe.Pipe]:
        """A process that is in no plan. It blocks."""
        number, (ours, theirs) = next(self._numbers), pipe.pair()
        with ours:
            self._forks.start(number, theirs).result()
            worker, has_ended = pipe.Pipe(ours), False
            try:
                hold = Hold(device, 0, 0, 0)
                worker.send(messages.encode(Assignment((), "", {}, None, hold, errand=task)))
                yield worker
            except EOFError:
                has_ended = True
            finally:
                ending = self._forks.stop(number).result()
        if has_ended:
            raise P2PError(f"while {task}, {ending}")

    def follow(self, orders: Orders, stock: Stock) -> None:
        self.orders = orders
        self._failed.clear()
        holds = [*orders.run, *orders.fetch]
        needed = dict.fromkeys(n for hold in holds for n in stock.catalog.parts_for(hold.layers))
        stock.want(list(needed), orders.stock)
        self.muster(stock)

    def muster(self, stock: Stock) -> None:
        """Those that end go first, so that their memory is free for those that start."""
        for hold in self.workers.keys() - set(self.orders.run):
            self._stop(hold)
        for hold in self.orders.run:
            if hold not in self.workers and hold not in self._failed and _has(stock, hold):
                self.workers[hold] = Worker(
                    self._settings,
                    next(self._numbers),
                    partial(self.assign, stock, hold),
                    self._forks,
                    on_frame=self._on_frame,
                    on_end=partial(self._ended, hold),
                )
        for worker in self.workers.values():
            for call in self.orders.calls if worker.is_unused else ():
                worker.give(memoryview(call), 0.0)

    def has_obeyed(self, stock: Stock) -> bool:
        workers = (self.workers.get(hold) for hold in self.orders.run)
        has_weights = all(_has(stock, hold) for hold in self.orders.fetch)
        return has_weights and all(worker and not worker.is_loading for worker in workers)

    def dismiss(self) -> None:
        self.orders = Orders()
        for hold in list(self.workers):
            self._stop(hold)

    def _stop(self, hold: Hold) -> None:
        ending = self.workers.pop(hold).stop()
        self.ending = [each for each in (*self.ending, ending) if each and not each.done()]

    def _ended(self, hold: Hold, abort: Abort) -> None:
        del self.workers[hold]
        self._failed.add(hold)
        self._on_end(hold, abort)

    @disk_errors()
    def assign(self, stock: Stock, hold: Hold) -> Assignment:
        """On another thread. vLLM gets a folder of links to the small files, and a header."""
        catalog, settings = stock.catalog, self._settings
        folder = stock.cache.folder / "stages" / f"{catalog.id}-{hold.start}-{hold.stop}"
        tensors: dict[Tensor, Path] = {}
        for number in catalog.parts_for(hold.layers):
            name = catalog.parts[number].name
            if number in stock.suppliers.local:
                source = stock.suppliers.own[number]
                tensors |= {t: source.store.folder / t.file for t in source.file.tensors}
            elif name.endswith(".safetensors") and "/" not in name:
                path = stock.path(number)
                store = Store(name, path.parent, {path.name: path.stat().st_size}, None)
                tensors |= dict.fromkeys(read_header(store, path.name).tensors, path)
            else:
                files.link(folder / name, stock.path(number))
        files.replace(folder / "header.safetensors", encode_header(list(tensors), {}))

        split = (hold.start, len(hold.layers), catalog.num_layers - hold.stop)
        given = options.taken(settings.engine_options, catalog.options)
        engine_args = self._memory_options(hold) | given | {"skip_tokenizer_init": True}
        has_draft = any(part.name.startswith("draft/") for part in catalog.parts)
        return Assignment(
            tuple(filter(None, split)),
            str(folder),
            {tensor.name: (str(path), tensor.name) for tensor, path in tensors.items()},
            speculation.taken(catalog.speculation, str(folder / "draft") if has_draft else None),
            hold,
            {"engine_args": engine_args, "activations": catalog.activations},
        )

    def _memory_options(self, hold: Hold) -> dict[str, Any]:
        found = self._found[hold.device]
        count = options.workers(self._settings.engine_options)
        given: dict[str, Any] = {}
        if not found.is_cpu:  # As measured, what it offers is all of the GPU's memory.
            given["gpu_memory_utilization"] = found.usable_bytes / found.offered_bytes
        if found.is_cpu or self.is_halved:  # vLLM would take the other half's memory for its own.
            given["kv_cache_memory_bytes"] = min(hold.kv_bytes, found.usable_bytes) // count
        return given


def _has(stock: Stock, hold: Hold) -> bool:
    return stock.held.issuperset(stock.catalog.parts_for(hold.layers))
