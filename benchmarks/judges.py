"""Each target's figure, from its cases. A ratio is of two runs in the same round."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import link, others, recording
from benchmarks.rows import Verdict
from p2p.cli.bench.bound import bound
from p2p.cli.bench.cases import Measured
from p2p.cli.bench.report import number
from p2p.cli.bench.runs import Run
from p2p.errors import P2PError


def _median(result: Measured, figure: Callable[[Run], float]) -> float:
    return statistics.median(map(figure, result.runs))


def _rate(run: Run) -> float:
    return run.tokens_per_s


def _ms_a_token(run: Run) -> float:
    return 1e3 / run.tokens_per_s


def _ratio(one: Measured, other: Measured, figure: Callable[[Run], float], unit: str) -> Verdict:
    ratios = [figure(a) / figure(b) for a, b in zip(one.runs, other.runs, strict=True)]
    return ratios, f"{number(_median(one, figure))} against {number(_median(other, figure))} {unit}"


def speed(one: Measured, other: Measured, *beside: Measured) -> Verdict:
    ratios, note = _ratio(one, other, _rate, "tokens/s")
    notes = [f"{each.case.name}: {number(_median(each, _rate))}" for each in beside if each.runs]
    return ratios, "; ".join([note, *notes])


def first_token(one: Measured, other: Measured) -> Verdict:
    return _ratio(one, other, lambda run: run.first_token_s * 1e3, "ms")


def added_round_trips(far: Measured, near: Measured, *beside: Measured) -> Verdict:
    assert far.case.link is not None
    pairs = zip(far.runs, near.runs, strict=True)
    added = [(_ms_a_token(a) - _ms_a_token(b)) / far.case.link.rtt_ms for a, b in pairs]
    notes = [_ratio(far, near, _ms_a_token, "ms a token")[1]]
    notes += [f"{e.case.name}: {number(_median(e, _ms_a_token))}" for e in beside if e.runs]
    return added, "; ".join(notes)


def speculation(on: Measured, off: Measured) -> Verdict:
    ratios, note = speed(on, off)
    same = sum(a.answers == b.answers for a, b in zip(on.runs, off.runs, strict=True))
    return ratios, f"{note}; the same tokens in {same} of {len(on.runs)} runs"


def tokens_a_trip(file: Path, on: Measured, off: Measured) -> Verdict:
    """With no drafts a token takes one trip, so this counts the time spent drafting too."""
    ratios, note = speculation(on, off)
    chats = recording.read(file)[: len(on.runs)]
    pairs = [pair for chat in chats for pair in zip(chat.answer, chat.drafts, strict=True)]
    right = statistics.mean(token == next(iter(drafts)) for token, drafts in pairs)
    return ratios, f"{note}; one endless chain would give {1 / (1 - right):.1f}"


def against_a_far_llama_cpp(ours: Measured, theirs: Measured) -> Verdict:
    """The best that a pipeline can do with no drafts: its own time, and a round trip a token."""
    assert ours.case.link is not None
    rates = [1e3 / (_ms_a_token(run) + ours.case.link.rtt_ms) for run in theirs.runs]
    note = f"{number(_median(ours, _rate))} against {number(statistics.median(rates))} tokens/s"
    return [_rate(run) / rate for run, rate in zip(ours.runs, rates, strict=True)], note


def slowest_tokens(one: Measured, other: Measured) -> Verdict:
    return _ratio(one, other, lambda run: (run.token_p99_s or 0) * 1e3, "ms")


def first_stages_step(one: Measured, other: Measured) -> Verdict:
    return _ratio(one, other, lambda run: run.busy_s[0] / (run.steps or 1) * 1e3, "ms")


def share_of_bound(result: Measured) -> Verdict:
    rate, limit = bound(result.case, result.runs[0].prompt_tokens)
    note = f"{number(_median(result, _rate))} of {number(rate)} tokens/s; {limit} sets the bound"
    return [run.tokens_per_s / rate for run in result.runs], note


def growth_of_time(few: Measured, many: Measured) -> Verdict:
    return _ratio(many, few, lambda run: run.cpu_s / run.tokens * 1e6, "µs of CPU time")


def growth_of_memory(few: Measured, many: Measured) -> Verdict:
    """Against the first run: a process keeps what it has freed, which would hide any growth."""
    before = few.runs[0].peak_outside_kv_bytes
    peaks = [run.peak_outside_kv_bytes for run in many.runs]
    growth = [max(a / b for a, b in zip(peak, before, strict=True)) for peak in peaks]
    last, first = (" and ".join(number(n / 1e6) for n in each) for each in (peaks[-1], before))
    return growth, f"the stage that grew most; {last} against {first} MB"


def weights_memory(*models: str) -> Verdict:
    printed = (others.run(*others.PYTHON, "benchmarks.resident", model) for model in models)
    held, grown = (
        [int(n) / 1e6 for n in pair] for pair in zip(*map(bytes.split, printed), strict=True)
    )
    first, second = (" against ".join(map(number, pair)) for pair in (held, grown))
    return [held[0] / held[1]], f"{first} MB; the processes grew by {second}"


def bulk_rate(rounds: int) -> Verdict:
    rates = link.bulk_against_tcp(0.05, 1e9, rounds)
    ours, tcp = (number(statistics.median(each) / 1e6) for each in (rates.link, rates.tcp))
    ratios = [a / b for a, b in zip(rates.link, rates.tcp, strict=True)]
    return ratios, f"{ours} against {tcp} MB/s"


def lossy_rate(rounds: int) -> Verdict:
    rates = link.lossy_rates(0.1, 100e6, 0.001, rounds)
    return [rate * 8 / 100e6 for rate in rates], f"{number(statistics.median(rates) / 1e6)} MB/s"


def share_left_to_tcp(rounds: int) -> Verdict:
    pairs = link.rates_beside_tcp(0.1, 20e6, 0.001, rounds)
    ours, tcp = (number(statistics.median(each) / 1e6) for each in zip(*pairs, strict=True))
    return [b / (a + b) for a, b in pairs], f"{tcp} beside the link's {ours} MB/s"


def loopback_rate(rounds: int) -> Verdict:
    pairs = link.rates_against_before(rounds)
    now, before = (number(statistics.median(each) / 1e6) for each in zip(*pairs, strict=True))
    return [a / b for a, b in pairs], f"{now} against {before} MB/s"


def int8_fidelity(model: str, timeout_s: float) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "benchmarks.int8", "--json", "--model", model],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise P2PError(f"its process ended with exit code {done.returncode}. {last_line}")
    return json.loads(done.stdout.splitlines()[-1])


def int8_agreement(found: dict[str, Any]) -> Verdict:
    return [100 * found["top1"]], (
        f"in float32, over {found['positions']:,} positions, mean KL {found['mean_kl']:.5f}; "
        f"in bfloat16 {found['bfloat16_top1']:.1%}, KL {found['bfloat16_kl']:.5f}; bfloat16 "
        f"against float32 with no int8 {found['floor_top1']:.1%}, KL {found['floor_kl']:.5f}"
    )


def estimate_error(*results: Measured) -> Verdict:
    """The worst, over every case that the estimate covers. Each result is given its estimate."""
    from benchmarks.estimates import predict_case
    from p2p.cli.estimate.probe import probe_cpu

    cpu = probe_cpu()
    errors = {}
    for result in filter(_can_be_estimated, results):
        case, run = result.case, result.runs[0]
        emulation, path = case.system.emulation, case.link
        result.estimate = predict_case(
            case.system.settings.model,
            requests=run.requests,
            prompt_tokens=run.prompt_tokens / run.requests,
            output_tokens=round(run.tokens / run.requests),
            split=result.cut or None,
            stages=case.system.stages,
            rtt_ms=path.rtt_ms if path else 0,
            mbit_s=path.mbit_s if path else None,
            cpu=cpu,
            emulated_step_ms=emulation.step_s * 1e3 if emulation else None,
        ).tokens_per_s
        errors[case] = result.estimate / _median(result, _rate) - 1
    worst = max(errors, key=lambda case: abs(errors[case]))
    within = sum(abs(error) <= 0.25 for error in errors.values())
    note = f"{within} of {len(errors)} cases within 25%; {errors[worst]:+.0%} for {worst}"
    return [abs(errors[worst])], note


def _can_be_estimated(result: Measured) -> bool:
    case, settings = result.case, result.case.system.settings
    return bool(
        result.runs
        and case.system.kind == "ring"
        and not (case.lockstep or case.system.name.startswith(("before", "llama.cpp")))
        and (settings.speculate == "off" or case.workload.requests >= 64)
        and not (settings.draft_model or (case.link and case.link.loss_percent))
        and case.workload.requests <= (settings.max_num_seqs or 0)
    )
