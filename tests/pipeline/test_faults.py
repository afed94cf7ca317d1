"""One request cannot end a ring, and a stage that is lost for other reasons fails no request."""

import json
import shutil
import signal
import threading

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import checkpoints, reference
from tests.support.ranks import EXACT, Ranks
from tests.support.serving import Server, eventually

FAULTY = ["--engine-arg", 'logits_processors=["tests.support.faulty:Faulty"]']
PROMPTS = ["the rain", "stone roads", "in late autumn", "no one had seen"]
TOKENS, BLOCK_TOKENS = 40, 32
VOCABULARY = checkpoints.VOCABULARY


@pytest.fixture
def wordy(model, tmp_path):
    """A model whose tokenizer knows one token more than it does, as Gemma 3 1B's does."""
    folder = shutil.copytree(model("llama"), tmp_path / "wordy")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(folder)
    return folder


def test_rows_past_the_runners_limits_get_errors_and_rows_at_them_get_answers(ranks, wordy):
    many = list(range(3, 131))
    refused = {
        "allowed_token_ids asks for 1025": {"allowed_token_ids": [5] * 1025},
        "stop_token_ids, with": {"stop_token_ids": many, "min_tokens": 1, "ignore_eos": True},
        "logprobs asks for 513": {"logprobs": VOCABULARY + 1},
        "prompt_logprobs asks for 513": {"prompt_logprobs": VOCABULARY + 1},
        "max_tokens must be": {"max_tokens": 2**31 - 1},
        "top_p must be": {"top_p": 1e-60, "temperature": 1},
        "repetition_penalty must be": {"repetition_penalty": 1e-60},
        "bad_words holds token 512": {"bad_words": ["<image>"]},
        "out of vocabulary": {"prompt": "<image>"},
    }
    answered = [
        {"allowed_token_ids": [5] * 1024},
        {"stop_token_ids": list(range(2, 130)), "min_tokens": 2},
        {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY},
        {"max_tokens": 2**31 - 1 - 512, "allowed_token_ids": [2]},
        {"temperature": 0.01, "top_p": 1e-30, "repetition_penalty": 1e-30, "seed": -(2**63)},
        {"temperature": 2, "top_k": 2**31 - 1, "repetition_penalty": 1e30, "seed": 2**63 - 1},
        {"temperature": 1, "min_p": 1, "allowed_token_ids": [2], "min_tokens": 2},
        # Only rank 0 is told of the higher limits.
        {"stop": list("VWXYZ"), "bad_words": [f"{n}" for n in range(200)]},
    ]
    rows = [{"prompt": "a", "max_tokens": 3} | row for row in (*refused.values(), *answered)]
    raised = {"VLLM_MAX_STOP_STRINGS": "5", "VLLM_MAX_NUM_BAD_WORDS": "400"}
    meeting = {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    own = [*EXACT, "--engine-arg", "max_logprobs=1000", *ranks.files(rows)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in raised.items():
            patch.setenv(name, value)  # read when used, so a fork will do
        first = ranks.start("--model", wordy, *own, env=meeting | {"RANK": 0})
    last = ranks.start("--model", wordy, "--rejoin-timeout", 0, env=meeting | {"RANK": 1})
    last.succeeds()
    first.succeeds()
    results = ranks.results()
    for words, result in zip(refused, results, strict=False):
        assert words in json.dumps(result["error"])
    assert [bool(result.get("error")) for result in results[len(refused) :]] == [False] * 8


def test_a_row_that_kills_a_local_stage_gets_an_error_and_the_run_goes_on(ranks, model):
    """Its two samples fail together, and the restarts that it cost are not held against rank 1."""
    rows = [{"prompt": prompt, "max_tokens": TOKENS} for prompt in PROMPTS]
    killer = {"prompt": "a", "max_tokens": TOKENS, "ignore_eos": True}
    late = killer | {"extra_args": {"fault": "SIGKILL", "position": 9}, "n": 2, "temperature": 1}
    early = killer | {"extra_args": {"fault": "raise"}}
    flags = ["--stages", 2, "--max-num-seqs", 6, *FAULTY, *EXACT]
    files = ranks.files([*rows, late, *rows, early])
    run = ranks.start("--model", model("llama"), *flags, *files)
    assert run.succeeds().log.count("the ring has formed again") == 4
    assert "preempted" not in run.log
    results = [result for result in ranks.results() if not result.get("error")]
    exact = [reference.greedy(model("llama"), prompt, TOKENS) for prompt in PROMPTS]
    assert [result["token_ids"] for result in results] == exact * 2
    errors = [json.dumps(result["error"]) for result in ranks.results() if result.get("error")]
    assert ["rank 1 ended twice" in error for error in errors] == [True] * 2


@pytest.mark.slow
def test_a_stage_that_every_request_kills_ends_the_run_and_does_not_fail_each_row(ranks, model):
    killer = {"prompt": "a", "ignore_eos": True, "extra_args": {"fault": "raise", "position": 3}}
    flags = ["--stages", 2, "--max-tokens", 8, *FAULTY, *EXACT]
    run = ranks.start("--model", model("llama"), *flags, *ranks.files([killer] * 12))
    assert "a fault in a plugin" in run.fails()


class Ring:
    """A server of two stages. The last is started again whenever it ends, as systemd would."""

    def __init__(self, ranks, model):
        self.model, self._ranks = model, ranks
        self.deaths, self.flags, self.is_over = 0, [], threading.Event()
        self.first, self.last = (
            self.start(0, "--port", 0, "--block-size", BLOCK_TOKENS),
            self.start(1),
        )
        self.server = Server(self.first)
        self.supervisor = threading.Thread(target=self._supervise)
        self.supervisor.start()

    def start(self, rank, *flags):
        meeting = {"RANK": rank, "WORLD_SIZE": 2, "P2P_RENDEZVOUS": self._ranks.folder / "meeting"}
        common = ["--model", self.model, "--dtype", "float32", *FAULTY]
        if rank:
            return self._ranks.start(*common, *flags, env=meeting)
        return self._ranks.start("serve", *common, *flags, env=meeting, script=None)

    def _supervise(self):
        while not self.is_over.wait(0.05):
            if self.last.process.poll() is not None:
                self.deaths += 1
                self.last = self.start(1, *(self.flags.pop(0) if self.flags else ()))

    def stream(self, prompt, **fault):
        """Greedy, with the same ending as the reference."""
        extra = {"vllm_xargs": fault, "ignore_eos": False}
        return self.server.stream(prompt, TOKENS, extra_body=extra)

    def exact(self, prompt):
        return reference.greedy(self.model, prompt, TOKENS)


@pytest.fixture(scope="module")
def running(tmp_path_factory, model):
    with Ranks(tmp_path_factory.mktemp("faults")) as ranks:
        ring = Ring(ranks, model("llama"))
        yield ring
        ring.is_over.set()
        ring.supervisor.join()


@pytest.fixture
def ring(running):
    eventually(lambda: running.server.health().status_code == 200, 30)
    running.deaths = 0
    return running


def fuse(folder, times):
    for number in range(times):
        (folder / str(number)).touch()
    return str(folder)


@pytest.mark.parametrize(
    "extra",
    [
        {"allowed_token_ids": [5] * 5000},
        {"stop_token_ids": list(range(3, 131)), "min_tokens": 1},
        {"top_k": 2**70, "temperature": 1},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_server_answers_400_to_what_a_stage_could_not_run(ring, extra):
    create = ring.server.client.with_options(timeout=30).completions.create
    with pytest.raises(openai.BadRequestError):
        create(model=ring.server.model, prompt="a", extra_body=extra)
    assert ring.stream(PROMPTS[0]).whole() == ring.exact(PROMPTS[0])
    assert ring.deaths == 0


def test_a_request_that_kills_a_stage_twice_gets_400_and_the_others_are_exact(ring):
    streams = [ring.stream(prompt) for prompt in PROMPTS]
    extra = {"vllm_xargs": {"fault": "SIGKILL", "position": 5}, "ignore_eos": True}
    with pytest.raises(openai.BadRequestError, match="rank 1 ended twice"):
        ring.server.client.completions.create(model=ring.server.model, prompt="a", extra_body=extra)
    assert any(stream.is_open for stream in streams)
    assert [stream.whole() for stream in streams] == [ring.exact(prompt) for prompt in PROMPTS]
    assert ring.deaths == 0


def test_a_link_that_fails_twice_in_one_requests_step_does_not_fail_it(ring, tmp_path):
    stream = ring.stream(PROMPTS[0], fault="SIGSTOP", fuse=fuse(tmp_path, 2))
    losses = ring.first.log.count("rank 1 is gone")
    for count in (1, 2):
        eventually(lambda count=count: ring.first.log.count("rank 1 is gone") == losses + count)
        ring.last.process.send_signal(signal.SIGCONT)
    assert stream.whole() == ring.exact(PROMPTS[0])
    assert ring.deaths == 0


def test_a_stage_that_is_stopped_twice_in_one_requests_step_does_not_fail_it(ring, tmp_path):
    stream = ring.stream(PROMPTS[0], fault="SIGTERM", fuse=fuse(tmp_path, 2))
    assert stream.whole() == ring.exact(PROMPTS[0])
    assert ring.deaths == 2


def test_the_ring_goes_on_with_a_replacements_smaller_cache_if_one_request_fits(ring, tmp_path):
    def kv_bytes():
        return ring.server.status()["stages"][1]["kv_bytes"]

    whole, block = kv_bytes(), 3 * 2 * 2 * 32 * 4 * BLOCK_TOKENS
    needed = 1 + 512 // BLOCK_TOKENS
    sizes = (needed - 1) * block, needed * block
    ring.flags = [["--engine-arg", f"kv_cache_memory_bytes={size}"] for size in sizes]
    # Together these need more than the smaller cache holds.
    prompts = [f"{number} " + "1234567890" * 20 for number in range(4)]
    streams = [ring.stream(prompt) for prompt in prompts]
    streams.append(ring.stream(PROMPTS[0], fault="SIGTERM", fuse=fuse(tmp_path, 1)))
    assert [stream.whole() for stream in streams] == list(map(ring.exact, [*prompts, PROMPTS[0]]))
    refusal = f"rank 1 has room for {needed - 1} KV blocks, and one request of the ring's greatest"
    assert refusal in ring.first.log
    assert f"rank 1 has less room for KV cache: going on with {needed} blocks" in ring.first.log
    eventually(lambda: kv_bytes() == sizes[1], 5)

    ring.last.process.terminate()
    eventually(lambda: kv_bytes() == whole, 60)
    assert ring.stream(prompts[0]).whole() == ring.exact(prompts[0])
    assert ring.first.log.count("loading layers") == 1


@pytest.mark.parametrize("victim", ["worker-0", "worker-1", "node 1"])
def test_open_streams_go_on_exactly_after_a_kill(ring, victim):
    ring.server.stream(PROMPTS[0], 1).whole()
    holder = ring.first if victim == "worker-0" else ring.last
    process = ring.last.process if victim == "node 1" else holder.child(victim)
    recoveries = ring.server.status()["recoveries"]
    streams = [ring.server.stream(prompt, 200) for prompt in PROMPTS]
    eventually(lambda: all(stream.token_ids for stream in streams))
    process.kill()
    assert all(stream.is_open for stream in streams)
    disturbed = [stream.whole() for stream in streams]
    assert disturbed == [ring.server.stream(prompt, 200).whole() for prompt in PROMPTS]
    assert ring.deaths == (victim == "node 1")
    eventually(lambda: ring.server.status()["recoveries"] == recoveries + 1, 5)
