"""`p2p generate`: run a stage; on rank 0, answer the prompts."""

import argparse
import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2p import logs
from p2p.cli import flags, inputs
from p2p.data.prompts import Request
from p2p.data.results import model
from p2p.data.results.writer import ResultWriter, print_requests
from p2p.engine import launch
from p2p.engine.leader.drain import Drain
from p2p.errors import P2PError
from p2p.node.pool.leading import Leading, leading
from p2p.planning.pool import USUAL_TOKENS
from p2p.planning.throughput import Load
from p2p.settings import Settings
from p2p.settings.declared import POOL

if TYPE_CHECKING:
    from p2p.engine.leader.generator import Generator

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 10
_USUALLY_AT_ONCE = 256
_ROWS_SIZED, _BYTES_A_TOKEN = 100, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts and results", "With no prompt, an example runs.")
    inputs.add_prompt_flags(group)
    add = group.add_argument
    add("--output-file", "-o", metavar="FILE", type=Path, help="JSON Lines (default: print them)")
    add("--resume", action="store_true", help="skip the prompts that the output file has answered")
    add("--dry-run", action="store_true", help="print the parsed requests and start nothing")
    inputs.add_request_flags(parser)
    flags.add_group(parser, POOL)
    flags.add_ring_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    launch.configure_logs(settings)
    if launch.is_follower(settings) and not args.dry_run:
        _follow(args, settings)
        return
    requests, sampling = inputs.requests_from(args, settings)
    sources = [*requests.files, *filter(None, [args.prompt_file])]
    if args.dry_run:
        print_requests(requests, inputs=sources)
        return
    given = settings.model_dump(exclude_defaults=True) | sampling | {"model": settings.model}
    find_origin = partial(model.of_pipeline, given)
    writer = ResultWriter(
        requests, args.output_file, find_origin, inputs=sources, resume=args.resume
    )
    if done := len(requests) - len(writer.pending):
        log.info("%d of %d prompts are already answered", done, len(requests))
    with writer:
        if writer.pending or (settings.stages is None and settings.world_size > 1):
            load = expected_load(requests, writer.pending, sampling, settings.max_num_seqs)
            file = 1 if args.output_file else 2  # Standard output may be taken by the results.
            led = leading(settings, load, False, file) if settings.leads_a_pool else None
            with led or nullcontext() as pool:
                done += _run(settings, pool, requests, sampling, writer)
    if not done:
        raise P2PError("no prompt could be answered.")


def expected_load(
    requests: Sequence[Request], due: Sequence[int], sampling: dict[str, Any], at_once: int | None
) -> Load:
    """From rows spread over the input. A pool is planned before any tokenizer has loaded."""
    rows = [requests[at] for at in due[:: 1 + len(due) // _ROWS_SIZED]]
    prompt_bytes = output_tokens = 0
    for row in rows:
        values = sampling | row.sampling
        texts = [row.prompt, *(message.get("content") for message in row.messages or ())]
        prompt_bytes += sum(len(str(text or "").encode()) for text in texts)
        usual = max(USUAL_TOKENS, values.get("min_tokens") or 0)
        most = values.get("max_tokens") or usual
        output_tokens += most if values.get("ignore_eos") else min(most, usual)
    totals = prompt_bytes // _BYTES_A_TOKEN, output_tokens
    means = (max(total // max(len(rows), 1), 1) for total in totals)
    return Load(min(len(due), at_once or _USUALLY_AT_ONCE), *means)


def _run(
    settings: Settings,
    pool: Leading | None,
    requests: Sequence[Request],
    sampling: dict[str, Any],
    writer: ResultWriter,
) -> int:
    with launch.lead(launch.generator, settings, pool) as generator:
        with Drain(settings.drain_timeout, generator.leader.is_whole) as drain:
            answered = _record(generator, requests, sampling, writer, drain)
        if drain.signal is not None:
            raise KeyboardInterrupt(drain.signal)
        traces = generator.executor and generator.executor.traces
        failed = traces.settle() if traces else []
    if failed:
        raise P2PError(
            f"{' and '.join(failed)} failed an audit, so the answers that the log names may be "
            "wrong. Run those prompts again."
        )
    return answered


def _follow(args: argparse.Namespace, settings: Settings) -> None:
    given = inputs.given(args) + ["output_file"] * (args.output_file is not None)
    given += [*settings.sampling, *(n for n in ("chat", "steps_in_flight") if getattr(settings, n))]
    if given:
        names = ", ".join("--" + name.replace("_", "-") for name in given)
        log.warning("ignoring %s: rank 0 owns the requests and writes the results", names)
    launch.follow(settings)


def _record(
    generator: "Generator",
    requests: Sequence[Request],
    sampling: dict[str, Any],
    writer: ResultWriter,
    drain: Drain,
) -> int:
    """Write the answers as they come, and report the rate. Returns how many were answered."""
    started = time.perf_counter()
    failed = prompt_tokens = tokens = 0
    positions, elapsed_s = writer.pending, 1e-9
    left = map(requests.__getitem__, positions)
    with logs.Progress(len(requests), "prompt", len(requests) - len(positions)) as progress:
        for answer in generator.generate(left, sampling, lambda: bool(drain.signal), positions):
            position = answer.position
            if answer.error is None:
                writer.finish(
                    position,
                    answer.completions,
                    prompt_tokens=answer.prompt_tokens,
                    prompt_logprobs=answer.prompt_logprobs,
                    prompt_token_id_logprobs=answer.prompt_token_id_logprobs,
                )
            else:
                writer.fail(position, answer.error)
                failed += 1
                if failed <= _ERRORS_SHOWN:
                    log.warning("%s: %s", requests[position].where, answer.error)
            prompt_tokens += answer.prompt_tokens
            tokens += (new := sum(len(each.token_ids) for each in answer.completions))
            elapsed_s = time.perf_counter() - started
            progress.add_tokens(new)
            progress.advance(f"{failed} failed" if failed else "")
    if failed:
        log.warning("%d of %d prompts have an error record", failed, len(positions))
    if ring := generator.executor:
        log.info("most steps in flight: %d", ring.max_in_flight)
        drafted, accepted = generator.draft_tokens
        if drafted:
            log.info("speculation: %d of %d draft tokens were right", accepted, drafted)
        if ring.preemptions:
            log.warning(
                "requests were preempted and computed again %d times, for lack of KV cache on "
                "rank %d. Fewer layers there, or a lower --max-num-seqs, would be faster.",
                *(ring.preemptions, ring.tightest_stage()),
            )
    log.info(
        "generated %d tokens from %d prompt tokens in %.1f s: %.1f tokens/s",
        *(tokens, prompt_tokens, elapsed_s, tokens / elapsed_s),
    )
    return len(positions) - failed
