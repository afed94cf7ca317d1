"""What a second replica adds, and what the fleet's front end costs, on two cores."""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from p2p.cli.bench import prompts, usage
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.deploy.cluster import replica
from p2p.deploy.fleet import overview as status
from p2p.deploy.fleet.home import Home
from p2p.errors import P2PError
from p2p.serve.refusals import KEY_VARIABLE
from p2p.settings import DEFAULT_MODEL

SPEEDUP, OVERHEAD = 1.8, 0.05
STREAMS, TOKENS = 16, 32  # on each replica
_READY_S = 600


class Fleet:
    def __init__(self, process: subprocess.Popen[bytes], home: Home) -> None:
        self._process, self.home = psutil.Process(process.pid), home
        deadline = time.monotonic() + _READY_S
        while True:
            seen = status.read(home.status_file)
            if process.poll() is not None or time.monotonic() > deadline or (seen and seen.crashes):
                raise P2PError("the fleet did not start.")
            states = [each.state for each in seen.replicas] if seen else []
            if seen and states == ["ready"] * max(1, seen.max_replicas):
                self.url = seen.url
                return
            time.sleep(0.5)

    def replica_url(self, name: str) -> str:
        return replica.url(self.home.folder(name)) or ""

    def cpu_s(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def cpu_s_by_role(self) -> Counter[str]:
        engines = self._process.children()
        servers = [child for engine in engines for child in engine.children(recursive=True)]
        spent: Any = {"engines": usage.cpu_s(engines), "their HTTP servers": usage.cpu_s(servers)}
        return Counter(spent | {"front end": self.cpu_s(), "client": time.process_time()})


@contextmanager
def _fleet(folder: Path, name: str, **config: object) -> Iterator[Fleet]:
    path = folder / f"{name}.json"
    path.write_text(json.dumps(config | {"name": name}))
    with subprocess.Popen([*replica.P2P, "fleet", f"--config={path}", "--port=0"]) as process:
        try:
            yield Fleet(process, Home.of(str(path), name))
        finally:
            process.terminate()


class Client:
    """No prompt is asked twice, so that no run finds another's in a prefix cache."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._prompts = iter(prompts.short(prompts.MAX_REQUESTS))

    async def seconds(self, urls: list[str]) -> float:
        """From sending a stream to each at once, to the last token of the last."""
        began = time.perf_counter()
        await asyncio.gather(*(self._stream(url) for url in urls))
        return time.perf_counter() - began

    async def _stream(self, url: str) -> None:
        asked = {"prompt": next(self._prompts), "max_tokens": TOKENS, "temperature": 0}
        asked |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        async with self._session.post(f"{url}/v1/completions", json=asked) as answer:
            text = await answer.text()
        if f'"completion_tokens":{TOKENS}' not in text:
            raise P2PError(f"an answer is incomplete: {text[-300:]}")


async def _measure(both: Fleet, one: Fleet, rounds: int) -> bool:
    direct, second = both.replica_url("r1"), both.replica_url("r2")
    headers = {"Authorization": f"Bearer {os.environ[KEY_VARIABLE]}"}
    connector = aiohttp.TCPConnector(keepalive_timeout=2)
    async with aiohttp.ClientSession(headers=headers, connector=connector) as session:
        client = Client(session)

        async def pairs(count: int, *sides: list[str]) -> tuple[float, float, list[float]]:
            """Each side's median time, and each round's ratio. The sides take turns to go first."""
            times: tuple[list[float], list[float]] = [], []
            for number in range(count):
                for side in (number % 2, 1 - number % 2):
                    times[side].append(await client.seconds(sides[side]))
            ratios = sorted(second / first for first, second in zip(*times, strict=True))
            return statistics.median(times[0]), statistics.median(times[1]), ratios

        for streams in (2 * STREAMS, 2):
            await client.seconds([both.url] * streams)
        alone_s, both_s, ratios = await pairs(rounds, [direct] * STREAMS, [both.url] * 2 * STREAMS)
        speedup, tokens = 2 / statistics.median(ratios), STREAMS * TOKENS
        print(
            f"one replica, asked directly: {tokens / alone_s:.0f} tokens/s; two in a fleet: "
            f"{2 * tokens / both_s:.0f}; {speedup:.2f}x, from {2 / ratios[-1]:.2f} to "
            f"{2 / ratios[0]:.2f} (target: at least {SPEEDUP})"
        )
        is_good = speedup >= SPEEDUP
        *_, ratios = await pairs(rounds, [both.url] * 2 * STREAMS, [direct, second] * STREAMS)
        print(f"the fleet has {statistics.median(ratios):.2f} of the speed of both asked directly")
        for name, urls in (("one", [direct] * STREAMS), ("two", [both.url] * 2 * STREAMS)):
            before = both.cpu_s_by_role()
            wall_s = sum([await client.seconds(urls) for _ in range(3)])
            spent = both.cpu_s_by_role() - before
            each = (f"{role} {1e3 * s / (3 * len(urls) * TOKENS):.3f}" for role, s in spent.items())
            busy = sum(spent.values()) / wall_s
            print(f"{name}: {busy:.2f} cores busy; CPU time in ms a token: {', '.join(each)}")
        for streams, count in ((1, 3 * rounds), (STREAMS, rounds)):
            used_s = one.cpu_s()
            direct_s, front_s, ratios = await pairs(count, [direct] * streams, [one.url] * streams)
            added, used_s = statistics.median(ratios) - 1, one.cpu_s() - used_s
            print(
                f"{streams} at once: {1e3 * direct_s / TOKENS:.1f} ms a token directly, "
                f"{1e3 * front_s / TOKENS:.1f} through the front end; {added:+.1%}, from "
                f"{ratios[0] - 1:+.1%} to {ratios[-1] - 1:+.1%} (target: under {OVERHEAD:.0%}); "
                f"its CPU time is {1e3 * used_s / (count * streams * TOKENS):.2f} ms a token"
            )
            is_good &= added < OVERHEAD
    return is_good


def others_cpu_s(cores: list[int]) -> float:
    times = psutil.cpu_times(percpu=True)
    busy_s = sum(times[core].user + times[core].nice + times[core].system for core in cores)
    return busy_s - usage.cpu_s(usage.family(os.getpid()))


def two_cores() -> list[int]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise P2PError("this needs two cores.")
    os.sched_setaffinity(0, cores)  # the client and the front end get no core of their own
    return cores


def run(model: Path, rounds: int) -> bool:
    cores = two_cores()
    with tempfile.TemporaryDirectory(prefix="p2p-") as name:
        folder = Path(name)
        os.environ.update({"XDG_STATE_HOME": name, "CUDA_VISIBLE_DEVICES": ""})
        os.environ[KEY_VARIABLE] = secrets.token_hex()
        engine = {"max_model_len": 512}
        with _fleet(
            folder, "both", model=str(model), min_replicas=2, max_replicas=2, engine_args=engine
        ) as both:
            direct = both.replica_url("r1")
            # A front end with only that replica behind it, so that both ways reach the same one.
            with _fleet(
                folder, "one", model=str(model), max_replicas=0, replica_urls=direct
            ) as one:
                began, others_s = time.monotonic(), others_cpu_s(cores)
                is_good = uvloop.run(_measure(both, one, rounds))
                share = (others_cpu_s(cores) - others_s) / (2 * (time.monotonic() - began))
                print(f"other programs used {max(0, share):.0%} of the two cores meanwhile")
                return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=6, choices=range(1, 41), metavar="N")
    args = parser.parse_args()
    try:
        model = Path(args.model) if Path(args.model).is_dir() else fetch_model(args.model)
        isolate()
        if not run(model, args.rounds):
            raise P2PError("a target was missed.")
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
