"""Whole rings on vLLM's CUDA platform and base worker, with the GPU faked (see fake_cuda.py)."""

import shutil
from pathlib import Path

import pytest

from tests.engine.rings import Ring
from tests.support import checkpoints

SMALL = {
    "dtype": "float32",
    "max_model_len": 48,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 16,
    "block_size": 16,
    "attention_backend": "TRITON_ATTN",
}
COMPILED = SMALL | {
    "compilation_config": {
        "backend": "eager",
        "custom_ops": ["none"],
        "cudagraph_capture_sizes": [2, 4],
    }
}
EAGER = SMALL | {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
# 25 tokens, so two chunks; and one token, which a graph pads to two.
PROMPTS = ("hello there my good friend, how are you", "hi")
# 15 and 14 tokens. Each soon needs a second block, and the small cache has three.
RIVALS = ("1234567890ABCDE", "FGHIJKLMNOPQRS")
BYTES_PER_BLOCK_AND_LAYER = 16 * 2 * 2 * 32 * 4
SHARE = 0.02


def greedy(model, prompts, count):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    answers = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = reference.generate(ids, do_sample=False, max_new_tokens=count)
        answers.append(output[0, ids.shape[1] :].tolist())
    return answers


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.build("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def defaults(llama, cache):
    """A GPU for each stage, with compilation, CUDA graphs and the extensible KV cache."""
    return Ring(llama, (2, 2, 2), cache, COMPILED, prompts=PROMPTS).run()


@pytest.fixture(scope="module")
def cramped(llama, cache):
    """Another cut, on the same cache folder. Rank 1 has a fixed KV cache of four blocks."""
    fixed = {1: {"kv_cache_memory_bytes": 4 * 3 * BYTES_PER_BLOCK_AND_LAYER}}
    return Ring(llama, (1, 3, 2), cache, COMPILED, fixed, RIVALS, max_tokens=5).run()


@pytest.fixture(scope="module")
def sharing(llama, cache):
    share = {"gpu_memory_utilization": 2 * SHARE}
    return Ring(llama, (3, 3), cache, EAGER | share, one_gpu=True).run()


def test_the_base_worker_starts_as_each_stage_with_no_step_from_a_peer(defaults):
    assert [stage["worker"] for stage in defaults] == ["Worker"] * 3
    assert [stage["sent_in_warm_up"] for stage in defaults] == [{"Reply"}] * 3


def test_compiled_stages_that_replay_graphs_give_the_unsplit_tokens(defaults, llama):
    for stage in defaults:
        assert stage["compiled"] == 1
        assert stage["captured"] > 0
        assert stage["replays"] > stage["warm_up_replays"]
    assert defaults[0]["tokens"] == greedy(llama, PROMPTS, 3)


def test_every_stage_extends_its_kv_cache_to_the_smallest_that_any_measured(defaults):
    smallest = min(stage["measured_blocks"] for stage in defaults)
    assert all(stage["extensible"] for stage in defaults)
    assert [stage["blocks"] for stage in defaults] == [smallest] * 3


def test_one_stage_without_the_extensible_cache_turns_it_off_for_all(cramped):
    assert [stage["extensible"] for stage in cramped] == [False] * 3
    assert [stage["blocks"] for stage in cramped] == [4] * 3


def test_only_the_sender_thread_waits_for_the_device_and_sends_steps_on(defaults):
    for stage in defaults:
        senders = {thread for kind, thread in stage["sent"] if kind in ("Step", "Result")}
        assert senders == set(stage["waits"]) == {"p2p-sender_0"}


def test_no_two_stages_or_cuts_look_for_their_graphs_in_one_place(defaults, cramped, cache):
    stages = defaults + cramped
    folders = {Path(stage["graph_folder"]) for stage in stages}
    assert len(folders) == 6
    assert all(folder.is_relative_to(cache) for folder in folders)
    # Inductor stores whole compiled models under another key, which the eager backend skips.
    assert len({stage["inductor_key"] for stage in stages}) == 6


def without_text(steps):
    def blank(request):
        sampled = None if request["last_sampled"] is None else 0
        return request | {"tokens": [0] * len(request["tokens"]), "last_sampled": sampled}

    return [{id_: blank(request) for id_, request in step.items()} for step in steps]


def test_stages_hold_the_same_request_state_through_prefill_chunks_and_decodes(defaults):
    first, middle, last = (stage["states"] for stage in defaults)
    assert (first, middle) == (last, without_text(last))
    seen = [request for step in last for request in step.values()]
    assert any(0 < request["computed"] < request["prompt_len"] for request in seen)
    assert any(request["computed"] > request["prompt_len"] for request in seen)


def test_stages_hold_the_same_request_state_through_a_preemption(cramped, llama):
    first, middle, last = (stage["states"] for stage in cramped)
    assert (first, middle) == (last, without_text(last))
    seen = [request for step in last for request in step.values()]
    assert any(request["prefill_len"] > request["prompt_len"] for request in seen)
    assert cramped[0]["preemptions"] > 0
    assert cramped[0]["tokens"] == greedy(llama, RIVALS, 5)


def test_a_stage_that_shares_a_gpu_counts_only_its_own_memory(sharing):
    for stage in sharing:
        share = SHARE * stage["gpu_bytes"]
        for_kv_cache = stage["calls"]["determine_available_memory"]
        assert for_kv_cache == pytest.approx(share - stage["weight_bytes"], abs=1)
        assert stage["weight_bytes"] < stage["bytes_used"] <= share + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama-tied", "llama-tied-head"])
def test_tied_models_give_the_unsplit_tokens(kind, tmp_path, cache):
    model = checkpoints.build(kind, tmp_path)
    stages = Ring(model, (3, 3), cache, EAGER, prompts=PROMPTS).run()
    assert stages[0]["tokens"] == greedy(model, PROMPTS, 3)


@pytest.mark.slow
def test_speculating_stages_warm_up_alone_and_hold_the_same_state(llama, cache):
    # The fake graphs cannot replay a drafter's, whose shapes depend on values.
    options = EAGER | {"speculative_config": {"model": str(llama), "num_speculative_tokens": 2}}
    first, last = Ring(llama, (3, 3), cache, options, prompts=PROMPTS[:1], max_tokens=5).run()
    assert first["tokens"] == greedy(llama, PROMPTS[:1], 5)
    assert first["states"] == last["states"]
    assert len(first["states"]) < 2 + 4  # two pieces of prompt, and a step for each token


@pytest.mark.slow
def test_a_draft_model_grows_trees_between_steps(llama, cache):
    options = EAGER | {"speculative_config": {"model": str(llama), "num_speculative_tokens": 2}}
    ring = Ring(llama, (3, 3), cache, options, prompts=PROMPTS[:1], max_tokens=12, overlaps=True)
    first, last = ring.run()
    assert first["tokens"] == greedy(llama, PROMPTS[:1], 12)
    assert "Drafted" in {kind for kind, _ in last["sent"]}


@pytest.mark.slow
def test_a_vision_model_with_sliding_windows_runs_as_its_text_model(tmp_path, cache):
    from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

    text = checkpoints.build("gemma3", tmp_path / "text")
    inner = AutoModelForCausalLM.from_pretrained(text)
    tower = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "image_size": 32}
    config = Gemma3Config(
        text_config=inner.config.to_dict(), vision_config=tower, mm_tokens_per_image=4
    )
    outer = Gemma3ForConditionalGeneration(config)
    outer.model.language_model.load_state_dict(inner.model.state_dict())
    model = shutil.copytree(text, tmp_path / "vision")
    outer.save_pretrained(model)
    stages = Ring(model, (3, 3), cache, COMPILED, prompts=PROMPTS).run()
    assert stages[0]["tokens"] == greedy(text, PROMPTS, 3)


@pytest.mark.slow
def test_a_hybrid_model_with_no_attention_on_one_stage_gives_the_unsplit_tokens(tmp_path, cache):
    model = checkpoints.build("hybrid", tmp_path)
    stages = Ring(model, (2, 2, 2), cache, COMPILED, prompts=PROMPTS).run()
    assert len({stage["block_size"] for stage in stages}) == 1
    assert stages[0]["states"] == stages[2]["states"]
    assert stages[1]["states"] == without_text(stages[0]["states"])
    assert stages[0]["tokens"] == greedy(model, PROMPTS, 3)


@pytest.mark.slow
def test_a_hybrid_stage_with_no_recurrent_layer_runs_with_the_prefix_cache(tmp_path, cache):
    model = checkpoints.build("hybrid", tmp_path)
    options = EAGER | {"enable_prefix_caching": True}
    stages = Ring(model, (5, 1), cache, options, prompts=PROMPTS).run()
    assert stages[0]["tokens"] == greedy(model, PROMPTS, 3)
