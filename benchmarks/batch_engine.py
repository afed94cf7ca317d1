"""The same requests through a worker and `p2p serve`, and straight into an engine."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from p2p.batch import job as jobs
from p2p.batch.worker.client import Client
from p2p.batch.worker.server import Server
from p2p.batch.worker.work import work
from p2p.cli.bench import systems
from p2p.cli.bench.cases import Link, System
from p2p.cli.bench.running import Running
from p2p.cli.bench.runs import Workload
from p2p.errors import P2PError
from p2p.settings import Settings

_RUNNING = 32  # fewer than the rows, so that the worker has to keep the engine full
_PATIENCE_S = 600


def rounds(
    scratch: Path, model: Path, rows: int, cores: int, count: int
) -> Iterator[tuple[float, float]]:
    """Tokens a second of the engine by itself and of the worker, taken in turns."""
    # Every round has the same prompts, and a server's cache cannot be cleared from outside.
    settings = Settings(
        model=str(model),
        max_num_seqs=_RUNNING,
        max_model_len=512,
        engine_args={"enable_prefix_caching": False},
    )
    settings = systems.on_this_machine(settings, _RUNNING)
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=str(cores))
    flags = [f"--engine-arg={name}={value}" for name, value in settings.engine_options.items()]
    own = jobs.Server(tuple(flags), log_file=scratch / "server.log")
    server = Server(jobs.Job(jobs.Data("", settings.model), scratch, server=own), scratch / "url")
    os.environ["VLLM_API_KEY"] = server.key
    alone = System("one process", settings, 1, "ring", cores, None)

    def through_worker(workload: Workload, name: str) -> float:
        source = scratch / f"{name}.jsonl"
        source.write_text("".join(json.dumps({"prompt": t}) + "\n" for t in workload.texts()))
        values = {"temperature": 0, "max_tokens": workload.tokens, "ignore_eos": True}
        job = jobs.Job(
            jobs.Data(str(source), settings.model, request_values=values),
            scratch / name,
            server=jobs.Server(base_url=server.base_url),
            limits=jobs.Limits(connections=server.connections),
        )
        began = time.perf_counter()
        tokens = work(job).progress.completion_tokens
        if tokens != workload.requests * workload.tokens:
            raise P2PError(f"the worker got {tokens} tokens, so the runs cannot be compared.")
        return tokens / (time.perf_counter() - began)

    with server, closing(Running(alone, Link(0), None, scratch / "engine.log")) as engine:
        engine.wait_until_ready(_PATIENCE_S)
        asyncio.run(_until_healthy(server))
        workload = Workload(requests=rows)
        warm_up = workload.at_most(_RUNNING, 2)
        engine.run(warm_up, None, _PATIENCE_S)
        through_worker(warm_up, "warm-up")
        for turn in range(count):
            by_itself = engine.run(workload, None, _PATIENCE_S).tokens_per_s
            yield by_itself, through_worker(workload, f"round-{turn}")


async def _until_healthy(server: Server) -> None:
    async with Client(server, _PATIENCE_S) as client:
        while await client.ill_health():
            if death := server.death():
                raise P2PError(death)
            await asyncio.sleep(0.5)
