"""Runs one stock engine through every kind of ordinary step, and writes down what happened.

Usage: python ordinary_steps.py MODEL REPORT
"""

import json
import os
import sys
from pathlib import Path

from p2p.engine.cpu import prepare_environment

PROMPTS = [list(range(10, 60)), [7], list(range(10, 75)), list(range(300, 333))]
SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 11}


def main(model, report):
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_COMPUTE_NANS_IN_LOGITS="1"
    )
    prepare_environment()
    from triton.runtime.interpreter import GridExecutor
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    interpreted, interpret = set(), GridExecutor.__call__

    def record(launch, *args, **kwargs):
        interpreted.add(launch.fn.__name__)
        return interpret(launch, *args, **kwargs)

    GridExecutor.__call__ = record
    sizes = {
        "max_model_len": 128,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 8,
        "block_size": 16,
    }
    llm = LLM(model, dtype="float32", kv_cache_memory_bytes=600_000, **sizes)

    def generate(prompts, options):
        params = [SamplingParams(**{"temperature": 0, "max_tokens": 24} | o) for o in options]
        return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    def tokens(outputs):
        return [list(output.outputs[0].token_ids) for output in outputs]

    others = [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
        {"min_tokens": 5, "logit_bias": {2: 100}},
        {"bad_words": ["the", "at sea"], "allowed_token_ids": list(range(3, 99))},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
        {"logprob_token_ids": [5, 6]},
        {"logprobs": 3, "prompt_logprobs": 2},
        SEEDED,
    ]
    greedy, mixed = generate(PROMPTS, [{}] * 4), generate([PROMPTS[3]] * len(others), others)
    seen = {
        "runner": type(llm.llm_engine.model_executor.driver_worker.model_runner).__name__,
        "greedy": tokens(greedy),
        "cached": [output.num_cached_tokens for output in greedy],
        "early_stop": tokens(mixed)[1],
        "choice": mixed[3].outputs[0].text,
        "prompt_logprobs": [
            scores[token].logprob
            for token, scores in zip(PROMPTS[3][1:], mixed[5].prompt_logprobs[1:], strict=True)
        ],
        "seeded_in_a_batch": tokens(mixed)[6],
        "seeded_alone": tokens(generate([PROMPTS[3]], [SEEDED]))[0],
    }
    Path(report).write_text(json.dumps(seen | {"interpreted": sorted(interpreted)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
