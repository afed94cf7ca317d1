"""Runs stock engines, one after another, through every kind of step, and writes what happened.

Usage: python engines.py JOBS REPORT, where JOBS maps a name to a model and a speculative config.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from p2p.cpu import prepare_environment

PROMPTS = [list(range(10, 60)), [7], list(range(10, 75)), list(range(300, 333))]
SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 11}
WARM = {"temperature": 0.7, "seed": 5}
SIZES = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 8, "block_size": 16}


def generate(llm, prompts, options):
    from vllm import SamplingParams

    params = [SamplingParams(**{"temperature": 0, "max_tokens": 24} | o) for o in options]
    return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)


def tokens(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def prompt_logprobs(output):
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [scores[token].logprob for token, scores in pairs]


def run_steps(llm):
    from vllm.sampling_params import StructuredOutputsParams

    others = [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
        {"min_tokens": 5, "logit_bias": {2: 100}},
        {"bad_words": ["the", "at sea"], "allowed_token_ids": list(range(3, 99))},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
        {"logprob_token_ids": [5, 6]},
        {"logprobs": 3, "prompt_logprobs": 2},
        SEEDED,
        WARM,
    ]
    greedy = generate(llm, PROMPTS, [{}] * 4)
    mixed = generate(llm, [PROMPTS[3]] * len(others), others)
    return {
        "greedy": tokens(greedy),
        "cached": [output.num_cached_tokens for output in greedy],
        "early_stop": tokens(mixed)[1],
        "choice": mixed[3].outputs[0].text,
        "prompt_logprobs": prompt_logprobs(mixed[5]),
        "seeded_in_a_batch": tokens(mixed)[6:],
        "seeded_alone": [tokens(generate(llm, [PROMPTS[3]], [o]))[0] for o in (SEEDED, WARM)],
    }


def compare_fused(llm, model):
    """A prompt's log-probabilities by the fused kernel, and then layer by layer."""
    from p2p.cpu.decoder import Stretch

    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_()  # the checkpoint's are zero
    both = [generate(llm, [PROMPTS[2]], [{"prompt_logprobs": 0, "max_tokens": 1}])[0]]
    with mock.patch.object(Stretch, "_fits", return_value=False):
        both += generate(llm, [PROMPTS[2]], [{"prompt_logprobs": 0, "max_tokens": 1}])
    forwards = [layer.forward for layer in model.model.layers]
    return {
        "fused_and_not": [prompt_logprobs(output) for output in both],
        "stretches": [len(f._forwards) for f in forwards if isinstance(f, Stretch)],
    }


def run_engine(model, speculation):
    from numba.core import event
    from triton.runtime.interpreter import GridExecutor
    from vllm import LLM

    options = {"speculative_config": speculation, "disable_log_stats": False, **SIZES}
    llm = LLM(model, dtype="float32", kv_cache_memory_bytes=3_000_000, **options)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    launch = mock.patch.object(
        GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__
    )
    with launch as launches, event.install_recorder("numba:compiler_lock") as compiler:
        seen = run_steps(llm)
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return seen | {
        "runner": type(runner).__name__,
        "interpreted": sorted({call.args[0].fn.__name__ for call in launches.call_args_list}),
        "compiled_late": bool(compiler.buffer),
        "drafted": counts.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": counts.get("vllm:spec_decode_num_accepted_tokens"),
        **compare_fused(llm, runner.get_model()),
    }


def main(jobs, report):
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_COMPUTE_NANS_IN_LOGITS="1"
    )
    prepare_environment()
    seen = {name: run_engine(*job) for name, job in json.loads(jobs).items()}
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
