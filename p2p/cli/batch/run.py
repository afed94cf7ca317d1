"""`p2p batch run`: answer a file or a dataset in one worker."""

import argparse
import hashlib
import json
import logging
import os
import re
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from p2p.batch import output
from p2p.batch.job import Job, Limits, Server, Tracking
from p2p.batch.progress import Progress
from p2p.batch.worker import allocation
from p2p.batch.worker.stop import Stop
from p2p.cli import inputs
from p2p.cli.batch._flags import add_input, number, positive
from p2p.data.escaping import printable
from p2p.data.results import manifest
from p2p.data.results.layout import Layout
from p2p.data.source import digest
from p2p.data.spec import Data
from p2p.errors import P2PError

log = logging.getLogger(__name__)

TAKES_OTHER_FLAGS = True
_OUTPUT_ROOT = Path("outputs")
_OWN_SERVERS_WAIT_S = 7200  # It may have to download the model, and has time limits of its own.
_ENGINE_FLAGS = {
    ("--tensor-parallel-size", "-tp"): "GPUs that share a stage's layers",
    ("--gpu-memory-utilization",): "the share of each GPU's memory to use",
    ("--max-model-len",): "longest prompt plus answer",
    ("--dtype",): "auto, bfloat16, float16 or float32",
    ("--data-parallel-size", "-dp"): "replicas on this machine, each with its own GPUs; or auto",
    ("--invite-file",): "lead a pool, and write its invitation there",
    ("--stages",): "run a pipeline of this many stages on this machine",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    natural, seconds = number(int, 0), number(float, 0.001)
    group = parser.add_argument_group("input")
    add = group.add_argument
    add("--model", required=True, help="what to run, or what the server calls its model")
    add_input(group, required=True)

    add = inputs.add_request_flags(parser).add_argument
    add("--return-token-ids", action="store_true", help="of the prompt and of each answer")

    add = parser.add_argument_group("sending").add_argument
    add("--max-connections", type=number(int, 1, 30_000), metavar="N", help="most open requests")
    add("--max-retries", type=natural, default=Limits.retries, metavar="N", help="(default: 3)")
    add(
        "--max-consecutive-failures",
        type=positive,
        default=Limits.consecutive_failures,
        metavar="N",
        help="after which the server counts as down (default: 20)",
    )
    add(
        "--request-timeout",
        type=seconds,
        default=Limits.request_timeout_s,
        metavar="SECONDS",
        help="(default: 3600)",
    )

    add = parser.add_argument_group("output").add_argument
    about = "(default: outputs/ and a name from input and model)"
    add("--output-dir", "-o", metavar="DIR", help=about)
    add("--experiment-id", metavar="NAME", help="a folder in --output-dir, and the W&B group")
    add("--output-format", choices=("jsonl", "parquet"), default="jsonl")
    add("--retry-failed", action="store_true", help="try the rows with an error record again")
    add("--use-wandb", action="store_true", help="report to Weights & Biases")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-project", metavar="NAME")

    add = parser.add_argument_group("workers", "By default, the tasks of a job array.").add_argument
    add("--rank", type=natural, metavar="N", help="this worker, from 0")
    add("--num-workers", type=number(int, 1, 999_999), metavar="N")
    add("--replicate", action="store_true", help="each runs all rows, with a seed of its own")

    about = "By default the worker starts `p2p serve`, which gets any other flag."
    add = parser.add_argument_group("server", about).add_argument
    add("--base-url", metavar="URL", help="a server to use; its key is read from OPENAI_API_KEY")
    add("--server-command", metavar="LINE", help="a shell line that starts one, on $SERVER_PORT")
    add("--nodes", type=positive, metavar="N", help="that the server spans (default: the job's)")
    add("--health-wait", type=seconds, metavar="SECONDS", help="how long it may take to start")
    add("--server-log", metavar="FILE", type=Path, help="(default: standard error)")
    add("--invite", action="store_true", help="lead a pool, which machines join with `p2p join`")
    for names, meaning in _ENGINE_FLAGS.items():
        add(*names, metavar="VALUE", help=meaning)


def run(args: argparse.Namespace) -> None:
    job = _job(args)
    with Stop() as stop:  # The imports take a moment, in which SIGUSR1 would kill.
        from p2p.batch.worker.work import work

        outcome = work(job, stop=stop)
        _summarize(job, outcome.progress)
        if outcome.state == "stopped":
            if stop.signal == signal.SIGUSR1:
                allocation.requeue(outcome.progress)
            raise KeyboardInterrupt(stop.signal)
    if outcome.progress.failed and not outcome.progress.succeeded:
        raise P2PError("every row failed. Put the cause right, and add --retry-failed.")


def _summarize(job: Job, done: Progress) -> None:
    layout = Layout(job.output_dir, job.output_format, job.part, job.parts)
    counts = f"{done.succeeded:,} rows succeeded and {done.failed:,} failed"
    if done.state == "stopped":
        log.info("stopped: %s so far. The same command goes on.", counts)
        return
    log.info(
        "done: %s, in %s", counts, layout.results if layout.format == "jsonl" else layout.folder
    )
    if done.cut_off:
        log.warning("%d answers were cut off at the length limit.", done.cut_off)
    for cause in sorted(done.causes.values(), key=lambda each: -each.rows)[:5]:
        log.warning("%d failed like this: %s", cause.rows, printable(cause.example))


def _job(args: argparse.Namespace) -> Job:
    part, parts = allocation.place(args.rank, args.num_workers)
    experiment = args.experiment_id or _experiment_id(args.input, args.model)
    if experiment in (".", "..") or "/" in experiment:
        raise P2PError(f"--experiment-id names one folder, so it cannot be {experiment!r}.")
    folder = Path(args.output_dir or _OUTPUT_ROOT).expanduser()
    if args.experiment_id or not args.output_dir:
        folder /= experiment
    tracking = Tracking(experiment, args.wandb_project, args.wandb_entity)
    return Job(
        data=_data(args, Layout(folder, args.output_format, part, parts)),
        output_dir=folder,
        output_format=args.output_format,
        server=_server(args),
        limits=Limits(
            args.max_connections,
            args.max_retries,
            args.max_consecutive_failures,
            args.request_timeout,
        ),
        part=part,
        parts=parts,
        replicate=args.replicate,
        retry_failed=args.retry_failed,
        tracking=tracking if args.use_wandb else None,
    )


def _data(args: argparse.Namespace, layout: Layout) -> Data:
    if not (args.input and args.model):
        raise P2PError("--input and --model cannot be empty.")
    if args.chat and args.api_type not in (None, "chat-completion"):
        raise P2PError(f"--chat and --api-type {args.api_type} disagree. Keep one of them.")
    flagged = inputs.flagged_values(args)
    seed = flagged.get("seed", -1)
    if args.return_token_ids:
        flagged["return_token_ids"] = True
    values = (args.request_values or {}) | flagged
    unseeded = (args.request_values or {}) | {k: v for k, v in flagged.items() if k != "seed"}
    # With --replicate, each worker makes its requests' seeds from it.
    if args.replicate or (values != unseeded and _began_with(layout, unseeded, seed)):
        values = unseeded
    return replace(
        inputs.data_from(args, args.input),
        model=args.model,
        server="other" if args.base_url or args.server_command else "own",
        api="chat-completion" if args.chat else args.api_type,
        request_values=values,
        num_samples=args.num_samples,
        sample_seed=max(seed, 0) if args.sample_seed is None else args.sample_seed,
    )


def _began_with(layout: Layout, unseeded: dict[str, Any], seed: int) -> bool:
    """Older folders were begun by a --seed that stayed out of their requests."""
    began = manifest.read(layout)
    if began is None or began.facts.get("request values") != digest(unseeded):
        return False
    if (kept := output.recall(layout)) and kept[0].sample_seed != seed:
        return False  # The seed is new, and is refused like any other change.
    log.warning("the requests in %s began without --seed, and go on so.", layout.folder)
    return True


def _server(args: argparse.Namespace) -> Server:
    given = {names[0]: getattr(args, names[0][2:].replace("-", "_")) for names in _ENGINE_FLAGS}
    flags = [f"{name}={value}" for name, value in given.items() if value is not None]
    flags += ["--invite"] * args.invite
    is_own = args.base_url is None and args.server_command is None
    if not (is_own or args.base_url or args.server_command):
        raise P2PError("--base-url or --server-command is empty.")
    if args.other_flags and not args.other_flags[0].startswith("-"):
        raise P2PError(f"{args.other_flags[0]!r} belongs to no flag. --input takes one path.")
    if not is_own and (names := [f.partition("=")[0] for f in args.other_flags + flags]):
        raise P2PError(
            f"{names[0]} is no flag of `p2p batch run`, and with --base-url or --server-command "
            "there is no `p2p serve` to pass it to. Leave it out, or check its spelling."
        )
    return Server(
        flags=(*args.other_flags, *flags),
        command=args.server_command,
        base_url=args.base_url,
        nodes=args.nodes or allocation.nodes(),
        health_wait_s=args.health_wait or (_OWN_SERVERS_WAIT_S if is_own else Server.health_wait_s),
        log_file=args.server_log,
    )


def _experiment_id(source: str, model: str) -> str:
    """The same for the same command, so that it resumes."""
    places = [os.path.realpath(each) if os.path.exists(each) else each for each in (source, model)]  # noqa: PTH110
    names = (Path(places[0]).stem, Path(places[1]).name)
    digest = hashlib.sha256(json.dumps(places).encode()).hexdigest()[:8]
    return "-".join([*(re.sub(r"[^\w.-]", "_", name)[:40] for name in names), digest])
