"""One server of three stages, 20 ms apart, that is damaged in one way after another.

Every process has its clocks set off by another ten minutes.
"""

import itertools
import os
import shutil
import signal
import time

import openai
import pytest
from safetensors.numpy import load_file, save_file

from p2p.cli.bench.network import Network, enter
from tests.support import checkpoints, reference
from tests.support.ranks import Ranks
from tests.support.serving import Server, eventually

pytestmark = pytest.mark.system

SHARED = "the rain in late autumn fell on stone roads and no one had seen such a season " * 2
PROMPTS = [SHARED + ending for ending in ("before", "again", "on stone", "in late autumn")]
TOKENS = 60
SILENCE_S, STEP_S, QUEUE = 3, 8, 6


class Ring:
    def __init__(self, ranks, network, model):
        self.network, self.model, self._ranks = network, model, ranks
        self._offsets = itertools.count(0, 600)
        self.hosts = [0, 1, 2]
        self.stages = [self.start(rank) for rank in range(3)]
        self.server = Server(self.stages[0])

    def start(self, rank, *flags, env=None):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": 3,
            "P2P_RENDEZVOUS": self._ranks.folder / "meeting",
            "HOST_NAMESPACE": self.network.namespace(self.hosts[rank]),
            "CLOCK_OFFSET_S": next(self._offsets),
            "FREEZE": self.freezer(rank),
        }
        command = ["serve", "--model", self.model, "--dtype", "float32", "--max-queued", QUEUE]
        command += ["--silence-timeout", SILENCE_S, "--step-timeout", STEP_S, *flags]
        script = "tests/support/on_host.py"
        return self._ranks.start(*command, env=variables | (env or {}), script=script)

    def freezer(self, rank):
        return self._ranks.folder / f"freeze-{rank}"

    def replace(self, rank, *flags, **options):
        """Rank 0 keeps its host, where the clients are. Another moves to the one that is free."""
        self.stages[rank].stop()
        if rank:
            [self.hosts[rank]] = {1, 2, 3} - set(self.hosts)
        self.stages[rank] = self.start(rank, *flags, **options)
        if rank == 0:
            self.server = Server(self.stages[0])

    def loads(self):
        return [stage.log.count("loading layers") for stage in self.stages]

    def streams(self):
        """Requests that are all part of the way through."""
        streams = [self.server.stream(prompt, TOKENS) for prompt in PROMPTS]
        eventually(lambda: all(stream.token_ids for stream in streams))
        return streams

    def wait_until_broken(self, within_s=SILENCE_S + 10):
        eventually(lambda: self.server.health().status_code == 503, within_s)
        return self.server.health().json()

    def assert_right(self, streams):
        for stream, prompt in zip(streams, PROMPTS, strict=True):
            assert stream.whole() == expected(self.model, prompt)
        eventually(lambda: self.server.health().status_code == 200)


def expected(model, prompt, known={}):  # noqa: B006
    if prompt not in known:
        import torch

        ids = torch.tensor([reference.encode(model, prompt)])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        output = reference.load(model)[0].generate(ids, **options)
        known[prompt] = output[0, ids.shape[1] :].tolist()
    return known[prompt]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = checkpoints.build("llama", tmp_path_factory.mktemp("llama"))
    with (
        Network(hosts=4, rtt_s=0.02) as network,
        Ranks(tmp_path_factory.mktemp("recovery")) as ranks,
        enter(network.namespace(0)),
    ):
        yield Ring(ranks, network, model)


@pytest.fixture
def ring(running):
    eventually(lambda: running.server.health().status_code == 200, 30)
    yield running
    assert not any("Traceback" in stage.log for stage in running.stages)


def test_clients_that_hang_up_leave_the_rest_right_and_no_kv_in_use(ring):
    create = ring.server.client.completions.create
    long = {"model": ring.server.model, "max_tokens": 300, "extra_body": {"ignore_eos": True}}
    streams = [ring.server.stream(prompt, TOKENS) for prompt in PROMPTS]
    for number in range(4):
        with create(prompt=f"{number} {SHARED}", stream=True, **long) as stream:
            if number % 2:  # the others leave before their first token
                next(stream)
    ring.assert_right(streams)
    stages = lambda: ring.server.status()["stages"]  # noqa: E731
    eventually(lambda: not any(s["requests"] or s["kv_used_bytes"] for s in stages()), 5)


@pytest.mark.parametrize("victim", [1, 2])
def test_streams_pause_for_a_killed_stage_and_go_on_when_it_starts_on_another_host(ring, victim):
    sampled = {"temperature": 1, "seed": 5, "frequency_penalty": 1}
    undisturbed = ring.server.stream("rain", TOKENS, **sampled).whole()
    recoveries = ring.server.status()["recoveries"]
    seeded, streams = ring.server.stream("rain", TOKENS, **sampled), ring.streams()
    ring.stages[victim].stop()
    health = ring.wait_until_broken()
    assert health["unreachable"] == [victim]
    assert f"rank {victim} is gone" in health["reason"]
    assert all(stream.is_open for stream in streams)
    for rank in {0, 1, 2} - {victim}:
        ring.stages[rank].wait_for(f"rank {victim} is gone")

    ring.replace(victim)
    ring.assert_right(streams)
    assert (
        f"rank {3 - victim} is gone"
        not in ring.stages[0].log.rpartition(f"rank {victim} is gone")[2]
    )
    assert seeded.whole() == undisturbed
    assert ring.loads() == [1, 1, 1]
    eventually(lambda: ring.server.status()["recoveries"] == recoveries + 1, 5)


@pytest.mark.parametrize("victim", [1, 2])
def test_after_an_idle_stage_is_replaced_a_cached_prefix_is_computed_again(ring, victim):
    ring.assert_right(ring.streams())
    ring.stages[victim].stop()
    assert ring.wait_until_broken()["unreachable"] == [victim]
    ring.replace(victim)
    ring.assert_right(ring.streams())


def test_a_link_that_is_silent_for_30_s_is_reported_and_then_every_stream_goes_on(ring):
    streams = ring.streams()
    ring.network.cut(ring.hosts[1])
    assert ring.wait_until_broken()["unreachable"] == [1]
    time.sleep(30)
    assert ring.server.health().status_code == 503
    ring.network.restore()
    ring.assert_right(streams)
    assert ring.loads() == [1, 1, 1]


def test_a_stopped_stage_is_missed_at_once_and_new_requests_are_told_why(ring, tmp_path):
    ring.stages[1].process.terminate()
    assert "rank 1 was interrupted" in ring.wait_until_broken()["reason"]
    for refused in [ring.server.stream(PROMPTS[0], TOKENS) for _ in range(QUEUE + 2)]:
        assert refused.wait().error.status_code == 503
        assert refused.error.response.headers["Retry-After"] == "5"
        assert "the ring is broken: rank 1 was interrupted" in refused.error.message

    # Newcomers that do not fit are turned away, and cost the ring nothing.
    tuned = shutil.copytree(ring.model, tmp_path / "tuned")
    tensors = {name: 2 * each for name, each in load_file(tuned / "model.safetensors").items()}
    save_file(tensors, tuned / "model.safetensors", metadata={"format": "pt"})
    assert "fingerprint" in ring.start(1, "--model", tuned).fails()
    assert "WORLD_SIZE differs" in ring.start(1, "--world-size", 4).fails()
    small = ring.start(1, "--engine-arg", "kv_cache_memory_bytes=100000")
    assert "rank 1 has room for" in small.fails()

    ring.replace(1)
    eventually(lambda: ring.server.health().status_code == 200)
    ring.assert_right(ring.streams())
    assert ring.loads() == [1, 1, 1]


@pytest.mark.parametrize(("how", "rank"), [("soft", 0), ("hard", 2)])
def test_a_worker_that_freezes_is_named_and_replaced_by_its_node(ring, how, rank):
    streams = ring.streams()
    ring.freezer(rank).write_text(how)
    assert f"rank {rank} is stuck" in ring.wait_until_broken(STEP_S + 10)["reason"]
    ring.assert_right(streams)
    assert ring.stages[rank].process.poll() is None


def test_the_others_wait_for_a_new_rank_0_and_keep_their_weights(ring):
    streams = ring.streams()
    ring.stages[0].stop()
    assert all(stream.wait().error for stream in streams)
    for stage in ring.stages[1:]:
        stage.wait_for("rank 0 is gone")
    loads = ring.loads()
    ring.replace(0, env={"SLURM_JOB_ID": 7})
    ring.assert_right(ring.streams())
    assert ring.loads() == [1, *loads[1:]]


def test_under_slurm_sigterm_leaves_them_waiting_and_they_load_again_for_other_settings(ring):
    assert "SLURM_JOB_ID" not in os.environ
    streams = ring.streams()
    ring.stages[0].process.terminate()
    assert [stream.whole() for stream in streams] == [expected(ring.model, p) for p in PROMPTS]
    assert ring.stages[0].process.wait(30) == 128 + signal.SIGTERM
    for stage in ring.stages[1:]:
        stage.wait_for("requeued")
    loads = ring.loads()
    ring.replace(0, "--max-model-len", 256)
    ring.assert_right(ring.streams())
    assert ring.loads() == [1, loads[1] + 1, loads[2] + 1]


def test_ctrl_c_lets_open_streams_finish_and_then_ends_every_rank(ring):
    streams = ring.streams()
    os.killpg(ring.stages[0].process.pid, signal.SIGINT)
    assert [stream.whole() for stream in streams] == [expected(ring.model, p) for p in PROMPTS]
    for stage in ring.stages:
        stage.succeeds()
    with pytest.raises(openai.APIConnectionError):
        ring.server.client.models.list()
