"""vLLM's scheduler under the pacer, on emulated GPU stages."""

import json
import statistics

import pytest

from p2p.planning.pacing import max_prompt_tokens_in_flight
from tests.pipeline.emulated_ring import WIDTH
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def runs(tmp_path_factory, smol):
    with Ranks(tmp_path_factory.mktemp("emulated")) as ranks:
        ring = ranks.start(smol, script="tests/pipeline/emulated_ring.py")
        return json.loads(ring.succeeds().printed)


def test_a_thousand_requests_each_get_their_tokens_and_none_is_computed_twice(runs):
    run = runs["paced"]
    assert run["lengths"] == [6] * 1024
    assert sum(step["tokens"] for step in run["steps"]) == run["prompt_tokens"] + 5 * 1024


def test_requests_are_shared_evenly_between_the_steps_in_flight(runs):
    steps = runs["fixed"]["steps"]
    assert max(step["ahead"]["steps"] for step in steps) == 5
    assert statistics.median(step["requests"] for step in steps) == pytest.approx(20, abs=2)


def test_lockstep_can_be_switched_on_a_running_ring(runs):
    steps = runs["lockstep"]["steps"]
    assert {step["ahead"]["steps"] for step in steps} == {0}
    assert max(step["requests"] for step in steps) == 120


def test_no_more_of_a_prompt_is_in_flight_than_sliding_windows_keep_blocks_for(runs):
    in_flight = [step["ahead"]["prompt"] + step["tokens"] for step in runs["long"]["steps"]]
    most = max_prompt_tokens_in_flight(1024)
    assert most / 2 < max(in_flight) <= most + 2


def test_the_meter_counts_every_step_and_each_stages_time_bytes_and_memory(runs):
    meter = runs["meter"]
    steps = [step for name in runs.keys() - {"meter"} for step in runs[name]["steps"]]
    assert (meter["steps"], meter["tokens"]) == (len(steps), sum(s["tokens"] for s in steps))
    assert min(meter["busy_s"]) > 0.004 * len(steps)
    assert min(meter["peak_bytes"]) > 100e6
    long = runs["long"]
    assert long["sent_bytes"] / long["prompt_tokens"] == pytest.approx(2 * WIDTH, rel=0.05)
