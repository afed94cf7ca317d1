"""The prompts, and the arithmetic from token times to a target's figure."""

import mmap
import os

import pytest
from tokenizers import Tokenizer

from benchmarks import judges
from p2p.cli.bench import prompts, usage
from p2p.cli.bench.bound import bound
from p2p.cli.bench.cases import Case, Emulation, Link, Measured, System
from p2p.cli.bench.measure import digest
from p2p.cli.bench.runs import Workload, timed
from p2p.settings import Settings
from tests.cli.bench.made_up import FAR, NEAR, measured, run


@pytest.fixture(scope="module")
def tokens(smol):
    tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def test_short_prompts_differ_before_a_cache_block_is_full(tokens):
    encoded = [tokens(text) for text in prompts.short(prompts.MAX_REQUESTS)]
    assert len({tuple(ids[:10]) for ids in encoded}) == len(encoded) >= 2560
    assert sum(map(len, encoded)) / len(encoded) == pytest.approx(20, abs=1)


def test_the_long_prompt_has_2000_tokens_and_repeats_no_phrase(tokens):
    ids = tokens(prompts.long())
    phrases = [tuple(ids[start : start + 6]) for start in range(len(ids) - 5)]
    assert len(ids) == 2000
    assert len(set(phrases)) == len(phrases)


def test_the_prompts_are_those_that_the_documented_figures_used():
    texts = [*prompts.short(prompts.MAX_REQUESTS), prompts.long(), *prompts.CHATS, *prompts.EDITS]
    assert digest([text.encode() for text in texts]) == "4de4ce4e4f0aecf5"


def test_each_round_takes_the_next_chats_but_the_same_short_prompts():
    chats = [Workload("chat", 2, turn=turn).texts() for turn in range(4)]
    assert [*chats[0], *chats[1], *chats[2]] == list(prompts.CHATS)
    assert chats[3] == chats[0]
    assert Workload(turn=1).texts() == Workload(turn=0).texts()


def test_tokens_of_one_trip_share_the_wait_for_it():
    found = timed([[11, 14, 14, 14], [13, 18], [12]], 10, 20, prompt_tokens=6, cpu_s=1)
    assert (found.requests, found.tokens, found.trips) == (3, 7, 5)
    assert (found.tokens_per_s, found.tokens_per_trip) == (0.7, 1.4)
    assert (found.first_token_s, found.token_s, found.token_p99_s) == (2, 1, 5)


@pytest.mark.parametrize(("stalls", "p99"), [(1, 1), (2, 50)])
def test_p99_passes_over_one_slow_token_in_a_hundred(stalls, p99):
    times = [0]
    for gap in [50] * stalls + [1] * (100 - stalls):
        times.append(times[-1] + gap)
    assert timed([times], 0, times[-1], 1, 1).token_p99_s == p99


def test_an_answer_of_one_token_has_no_time_per_token():
    assert timed([[3]], 0, 3, 1, 1).token_s is None


def test_bytes_are_counted_on_the_wire_where_it_can_be_seen():
    assert run(sent_bytes=[900, 100], wire_bytes=[1800, 200]).bytes_per_token == 2
    assert run(sent_bytes=[900, 100]).bytes_per_token == 1
    assert run().bytes_per_token is None


@pytest.mark.parametrize(
    ("stages", "link", "step_tokens", "seconds", "limit"),
    [
        (2, Link(100), 8192, 50 * 0.12, "latency"),
        (4, Link(100), 8192, 50 * 0.24, "latency"),
        # A token's activations take a millisecond at 80 Mbit/s.
        (2, Link(100, 80), 8192, 1 + 50 * 0.12, "latency"),
        (2, Link(100, 8), 8192, 59, "bandwidth"),
        (2, Link(0), 10, 5.9, "the slowest stage"),
    ],
)
def test_the_bound_is_that_of_the_tightest_limit(stages, link, step_tokens, seconds, limit):
    settings = Settings(max_num_batched_tokens=step_tokens)
    system = System("", settings, stages, emulation=Emulation(step_s=0.01, width=5000))
    case = Case(system, Workload(requests=100, tokens=50), link)
    assert bound(case, prompt_tokens=1000) == (pytest.approx(5000 / seconds), limit)


def test_a_ratio_pairs_the_runs_of_one_round():
    ratios, note = judges.speed(measured(FAR, 90, 40, 200), measured(NEAR, 100, 50, 200))
    assert ratios == pytest.approx([0.9, 0.8, 1])
    assert note == "90.0 against 100 tokens/s"


def test_added_time_is_in_round_trips():
    added, _ = judges.added_round_trips(measured(FAR, 1000 / 130), measured(NEAR, 1000 / 20))
    assert added == pytest.approx([1.1])


def test_memory_that_a_process_kept_from_a_large_run_does_not_hide_its_growth():
    few = Measured(NEAR, [run(peak_outside_kv_bytes=peak) for peak in ([100, 80], [110, 120])])
    many = measured(NEAR, 1, 1, peak_outside_kv_bytes=[110, 120])
    assert judges.growth_of_memory(few, many)[0] == [1.5, 1.5]


def test_written_cache_pages_are_told_from_other_memory():
    pid, size = os.getpid(), 32 << 20
    ours = usage.family(pid)[:1]
    with mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE) as cache:
        cache.madvise(mmap.MADV_HUGEPAGE)
        usage.forget_peak(pid)
        peak, held = usage.peak_bytes(ours), usage.kv_and_weight_bytes(pid)
        cache[:size:4096] = b"x" * (size // 4096)
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as passing:
            passing[::4096] = b"x" * (size // 4096)
        assert usage.kv_and_weight_bytes(pid) - held == pytest.approx(size, rel=0.2)
        assert usage.peak_bytes(ours) - peak == pytest.approx(2 * size, rel=0.2)
