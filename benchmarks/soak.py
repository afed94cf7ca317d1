"""A server under load while its stages are killed and cut off: python -m benchmarks.soak"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
import psutil

from p2p.cli.bench import prompts, usage
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.cli.bench.network import Network, enter
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL

STAGES, CLIENTS, PROMPTS, TOKENS = 3, 6, 18, 32
URL = "http://127.0.0.1:8000"
FLAT = 1.1
RESUME_S = 2
_PATIENCE_S = 600
_CUT_S = (12, 40)
# Small enough to be all in use early, so that touching it is not taken for growth.
_FLAGS = ("--dtype=float32", "--max-model-len=512", "--engine-arg=num_gpu_blocks_override=96")


def wait(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise P2PError(f"waited {_PATIENCE_S} s for {what}.")
        time.sleep(0.05)


class Stage:
    """A rank's process. Its log goes to standard error."""

    def __init__(self, rank: int, network: Network, model: Path, meeting: str) -> None:
        ring = [f"--rank={rank}", f"--world-size={STAGES}", f"--rendezvous={meeting}"]
        serve = [sys.executable, "-m", "p2p", "serve", str(model), *ring, *_FLAGS]
        command = [*network.prefix(rank), *serve]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.ready_at: float | None = None
        self.losses: list[float] = []  # when it logged each
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stderr or ():
            if line.endswith("] ready\n"):
                self.ready_at = time.monotonic()
            elif line.endswith("for the ring to form again.\n"):
                self.losses.append(time.monotonic())
            sys.stderr.write(line)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def use(self) -> tuple[int, int]:
        """Bytes and open files, with those of its children. Shared pages count once."""
        family = usage.family(self.process.pid)
        return sum(p.memory_full_info().pss for p in family), sum(p.num_fds() for p in family)


@dataclass
class Clients:
    expected: dict[str, list[int]] = field(default_factory=dict)
    answered: list[bool] = field(default_factory=list)  # whether each was right
    lost: list[str] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)
    stopping: bool = False
    is_patient: bool = False  # whether a 503, which comes before a request begins, is no loss
    put_off: int = 0

    def ask(self, prompt: str | list[int], tokens: int = TOKENS) -> list[int]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True}
        token_ids = []
        url = f"{URL}/v1/completions"
        with httpx2.stream("POST", url, json=body, timeout=_PATIENCE_S, trust_env=False) as answer:
            for line in answer.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    token_ids += json.loads(line[6:])["choices"][0]["token_ids"]
                    self.token_times.append(time.monotonic())
        return token_ids

    def keep_asking(self, first: int) -> None:
        for prompt in itertools.islice(itertools.cycle(self.expected), first, None):
            if self.stopping:
                return
            try:
                self.answered.append(self.ask(prompt) == self.expected[prompt])
            except (httpx2.HTTPError, KeyError) as error:
                if self.is_patient and "503 Service Unavailable" in str(error):
                    self.put_off += 1
                else:
                    self.lost.append(repr(error))
                time.sleep(1)

    def first_token_after(self, instant: float) -> float:
        wait(lambda: self.token_times[-1] > instant, "a token")
        return min(at for at in self.token_times if at > instant) - instant


def together(work: Callable[[int], object], count: int) -> list[threading.Thread]:
    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(count)]
    for thread in threads:
        thread.start()
    return threads


def is_healthy() -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"{URL}/health", trust_env=False).status_code == 200
    return False


def learn(clients: Clients) -> float:
    """The undisturbed answers. Returns the first token's time for a prefill like a recovery's."""
    texts = prompts.short(PROMPTS + CLIENTS)

    def learn_some(first: int) -> None:
        clients.expected |= {text: clients.ask(text) for text in texts[first:PROMPTS:CLIENTS]}

    for thread in together(learn_some, CLIENTS):
        thread.join()
    if len(clients.expected) < PROMPTS:
        raise P2PError("the undisturbed ring did not answer.")
    started, half_an_answer = time.monotonic(), " and" * (TOKENS // 2)
    for thread in together(lambda n: clients.ask(texts[PROMPTS + n] + half_an_answer, 1), CLIENTS):
        thread.join()
    return clients.first_token_after(started)


@dataclass
class Served:
    network: Network
    start: Callable[[int], Stage]
    stages: list[Stage]
    clients: Clients
    prefill_s: float

    def replace(self, rank: int) -> Stage:
        self.stages[rank].kill()
        self.stages[rank] = self.start(rank)
        return self.stages[rank]


@contextmanager
def serving(model: Path, **link: Any) -> Iterator[Served]:
    """A server on emulated hosts, and clients that keep asking it and check its answers."""
    with ExitStack() as stack:
        network = stack.enter_context(Network(STAGES, **link))
        meeting = stack.enter_context(tempfile.TemporaryDirectory(prefix="p2p-bench-"))

        def start(rank: int) -> Stage:
            return Stage(rank, network, model, meeting)

        stages, clients = list(map(start, range(STAGES))), Clients()
        stack.enter_context(enter(network.namespace(0)))
        wait(is_healthy, "the server to start")
        prefill_s = learn(clients)
        threads = together(lambda n: clients.keep_asking(n * PROMPTS // CLIENTS), CLIENTS)
        yield Served(network, start, stages, clients, prefill_s)
        clients.stopping = True
        wait(lambda: not any(thread.is_alive() for thread in threads), "the last answers")


def soak(model: Path, seconds: float, faults: int, seed: int) -> bool:
    rng = random.Random(seed)
    slot_s = seconds / faults
    kinds = rng.sample((["kill", "cut"] * faults)[:faults], faults)
    with serving(model, rtt_s=0.04, jitter_s=0.005, loss=0.01, seed=seed) as served:
        clients, network = served.clients, served.network
        started, resumed_s, uses = time.monotonic(), [], []
        for number, kind in enumerate(kinds):
            time.sleep(max(5, started + (number + rng.random() / 2) * slot_s - time.monotonic()))
            uses.append([stage.use() for stage in served.stages])
            rank = rng.randrange(kind == "kill", STAGES)  # rank 0 holds the clients' connections
            print(f"{time.monotonic() - started:5.0f} s: {kind} rank {rank}", flush=True)
            if kind == "kill":
                fresh = served.replace(rank)
                wait(lambda: fresh.ready_at, "the replacement")  # noqa: B023
                resumed_s.append(clients.first_token_after(fresh.ready_at or 0))
            else:
                network.cut(rank)
                time.sleep(rng.uniform(*_CUT_S))
                network.restore()
                clients.first_token_after(time.monotonic())
        time.sleep(max(5, started + seconds - time.monotonic()))
        uses.append([stage.use() for stage in served.stages])
    return _report(clients, kinds, resumed_s, served.prefill_s, uses)


def _report(
    clients: Clients,
    kinds: list[str],
    resumed_s: list[float],
    prefill_s: float,
    uses: list[list[tuple[int, int]]],
) -> bool:
    changed = clients.answered.count(False)
    print(f"{kinds.count('kill')} kills and {kinds.count('cut')} cuts")
    print(f"{len(clients.answered)} requests: {len(clients.lost)} lost, {changed} changed")
    for error in sorted(set(clients.lost)):
        print(f"  {error}")
    is_good = not (clients.lost or changed)
    if resumed_s:
        print(
            f"from a replacement being ready to the next token: median "
            f"{statistics.median(resumed_s):.2f} s, most {max(resumed_s):.2f} s "
            f"(target: {RESUME_S} s, plus {prefill_s:.2f} s for the prefill)"
        )
        is_good &= max(resumed_s) <= RESUME_S + prefill_s
    third = max(1, len(uses) // 3)
    for rank, (column, (unit, scale)) in itertools.product(
        range(STAGES), enumerate((("MB", 1e6), ("files", 1)))
    ):
        early, late = (
            statistics.median(use[rank][column] for use in part) / scale
            for part in (uses[:third], uses[-third:])
        )
        print(f"rank {rank}: {early:.0f} {unit} in the first third, {late:.0f} in the last")
        is_good &= late <= FLAT * early
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--faults", type=int, default=12, choices=range(1, 1000), metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        model = Path(args.model) if Path(args.model).is_dir() else fetch_model(args.model)
        isolate()
        if not soak(model, 60 * args.minutes, args.faults, args.seed):
            raise P2PError("a target was missed.")
    except (P2PError, psutil.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
