"""Speeds in cases whose answer is known, and the choice of cut."""

import math
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.estimates import predict_case
from p2p.planning.devices import CPU_OVERHEADS, PRESETS, Device, parse_gpus
from p2p.planning.placement import Deployment, best_estimate, estimate
from p2p.planning.throughput import Link, Load
from tests.cli.estimate.configs import model_of

CORE = Device("cpu", 8e9, 30e9, 400e9, 400e9, 100e9, CPU_OVERHEADS, is_cpu=True)
NEAR, USUAL = Link(), Load(256, 256, 256)


def deployment(devices="rtx4090,rtx4090", link=NEAR, load=USUAL, model=None):
    return Deployment(model or model_of(), [*map(parse_gpus, devices.split(","))], link, load)


def emulated(**case):
    return predict_case("unread", emulated_step_ms=12, output_tokens=1000, prompt_tokens=1, **case)


@pytest.mark.parametrize("stages", [2, 4])
def test_one_request_waits_for_every_stage_and_half_a_round_trip_on_each_link(stages):
    speed = emulated(requests=1, stages=stages, rtt_ms=100)
    assert speed.ms_per_token == pytest.approx(stages * (12 + 50), rel=0.01)
    assert (speed.limit, speed.steps_in_flight) == ("the link's round trip", 1)


def test_many_requests_on_a_narrow_link_go_at_its_rate():
    speed = emulated(requests=1024, rtt_ms=100, mbit_s=100)
    assert 0.9 < speed.tokens_per_s / (100e6 / 8 / 10240) < 1
    assert speed.limit == "the link's bandwidth"
    assert type(speed.tokens_per_s) is type(speed.ttft_ms) is float  # as JSON needs


def test_one_request_on_one_gpu_goes_at_the_pace_of_reading_the_weights():
    found = best_estimate(deployment("rtx3090,rtx3090", load=Load(1, 1, 100)))
    assert 1 < found.speed.ms_per_token / (28e9 / 936e9 * 1e3) < 1.4
    assert found.speed.limit.endswith("memory bandwidth")


def test_long_prompts_are_limited_by_compute_which_fp8_doubles():
    def speed(**changes):
        return best_estimate(deployment(load=Load(64, 2000, 1), model=model_of(**changes))).speed

    assert speed().limit.endswith("compute")
    fp8 = speed(quantization_config={"quant_method": "fp8"})
    assert 1.6 < fp8.tokens_per_s / speed().tokens_per_s < 2


def test_int8_helps_where_the_link_is_the_limit():
    exact = deployment(link=Link(0.01, 10e6))
    speeds = [best_estimate(d).speed.tokens_per_s for d in (exact, replace(exact, int8=True))]
    assert speeds[1] / speeds[0] == pytest.approx(4 / (34 / 32), rel=0.02)


def test_a_second_core_shortens_a_long_prompt_and_the_heads_stage_is_the_busier(smol):
    long = {"requests": 1, "prompt_tokens": 2000, "output_tokens": 1, "cpu": CORE}
    assert (
        0.5
        < predict_case(smol, **long).ttft_ms / predict_case(smol, stages=1, **long).ttft_ms
        < 0.8
    )
    many = {"requests": 256, "prompt_tokens": 20, "output_tokens": 32, "cpu": CORE}
    assert predict_case(smol, split=(15, 15), **many).limit.startswith("rank 1")
    assert predict_case(smol, split=(22, 8), **many).limit.startswith("rank 0")


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([*PRESETS, "12:400:30"]), min_size=2, max_size=2),
    st.builds(Link, st.sampled_from([0, 0.1]), st.sampled_from([1e9, math.inf])),
    st.builds(Load, st.integers(1, 2000), st.integers(1, 8000), st.integers(1, 2000)),
)
def test_no_cut_is_much_faster_than_the_best_or_fits_where_it_does_not(devices, link, load):
    def rate(found):
        return found.speed.tokens_per_s if found.speed else 0

    asked = deployment(",".join(devices), link, load)
    fastest = max(rate(estimate(asked, (n, 40 - n))) for n in range(1, 40))
    assert rate(best_estimate(asked)) >= 0.99 * fastest
