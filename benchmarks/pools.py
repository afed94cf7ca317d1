"""A pool's processes on emulated hosts, for `benchmarks.pool` and `benchmarks.audits`."""

import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.soak import wait
from p2p.cli.bench import prompts
from p2p.cli.bench.network import Network, enter
from p2p.protocol.status import MemberStatus, PoolStatus

HOSTS = 8


class Process:
    """Its log goes to standard error too."""

    def __init__(self, name: str, command: Sequence[object]) -> None:
        self.lines: list[tuple[float, str]] = []
        self.popen = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
        threading.Thread(target=self._read, args=(name,), daemon=True).start()

    def _read(self, name: str) -> None:
        for line in self.popen.stderr or ():
            self.lines.append((time.monotonic(), line))
            sys.stderr.write(f"{time.strftime('%T')} {name}: {line}")

    def said(self, text: str) -> tuple[float, str]:
        """When it first did, and its line."""
        wait(lambda: any(text in line for _, line in self.lines), repr(text))
        return next(each for each in self.lines if text in each[1])

    def rate(self) -> float:
        """The tokens/s of a `generate`, once it has ended."""
        return float(self.said("generated")[1].split()[-2])


class Pool:
    """The leader is on host 0. Each member is a new machine, with an empty cache."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.network, self.folder = network, folder
        self.members: dict[str, Process] = {}
        self._hosts = itertools.cycle(range(1, HOSTS))
        self._names = (f"m{number}" for number in itertools.count(1))

    def run(
        self,
        name: str,
        host: int,
        words: Sequence[object],
        core: int | None = None,
        threads: int = 1,
        program: Sequence[str] = ("p2p",),
    ) -> Process:
        home = self.folder / name
        own = [f"XDG_STATE_HOME={home}", f"CACHE_DIR={home}", f"P2P_NAME={name}", "IROH_RELAY=off"]
        pinned = [] if core is None else ["taskset", "-c", core]
        python = [sys.executable, "-m", *program]
        prefix = [*self.network.prefix(host), *pinned, "env", f"OMP_NUM_THREADS={threads}", *own]
        return Process(name, [*prefix, *python, *words])

    def generating(self, model: Path, requests: int, tokens: int) -> list[object]:
        """The words that answer so many short prompts, with so many tokens each."""
        path = self.folder / "prompts.jsonl"
        path.write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts.short(requests)))
        lengths = f"--min-tokens={tokens}", f"--max-tokens={tokens}"
        return ["generate", "--model", model, "--temperature=0", *lengths, "--prompt-file", path]

    def lead(self, *words: object, **options: Any) -> Process:
        """Any member may hold any layers, unless `words` has --no-share-text."""
        words = (
            *words,
            *["--share-text"] * ("--no-share-text" not in words),
            "--invite-file",
            self.folder / "invite",
        )
        self.leader = self.run("lead", 0, words, **options)
        self.leader.said("p2p join")
        return self.leader

    def join(self, memory: float, *flags: object, **options: Any) -> str:
        name, invitation = next(self._names), self.folder / "invite"
        words = ["join", "--invite-file", invitation, "--memory", memory, *flags]
        self.members[name] = self.run(name, next(self._hosts), words, **options)
        return name

    def status(self) -> PoolStatus:
        path = self.folder / "lead/p2p-vllm/pools/default/status.json"
        wait(path.exists, "the pool's status")
        return msgspec.json.decode(path.read_bytes(), type=PoolStatus)

    def member(self, name: str) -> MemberStatus | None:
        return next((each for each in self.status().members if each.name == name), None)

    def cut(self) -> dict[str, int]:
        """Empty until the ring runs."""
        status = self.status()
        held = [(each.name, *layers) for each in status.members for layers in each.layers]
        return {name: last - first + 1 for name, first, last in held if status.state == "ready"}

    def wait_until_stocked(self, name: str) -> None:
        wait(lambda: (m := self.member(name)) and m.fetched_bytes and not m.doing, "its weights")


@contextmanager
def pool(**link: Any) -> Iterator[Pool]:
    """This thread, and those that it starts, are on the leader's host meanwhile."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2p-bench-")))
        network = stack.enter_context(Network(HOSTS, **link))
        stack.enter_context(enter(network.namespace(0)))
        yield Pool(network, folder)
