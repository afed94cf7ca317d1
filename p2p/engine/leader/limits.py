"""Refuses the requests that vLLM admits and a stage could not run.

vLLM's model runner keeps requests in arrays of fixed sizes and types, and ends its process on one
that does not fit.
"""

import functools
from collections.abc import Iterator

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.worker.gpu.sample import logit_bias

from p2p.engine import steps
from p2p.engine.compat.front import check_requests_with

_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)
# In float32, logits that are scaled or moved by this much and divided by a temperature stay finite.
_MIN_FACTOR, _MAX_FACTOR = 1e-30, 1e30


@functools.cache
def enforce() -> None:
    """Check each request of this process's engines. A server must be built after this."""
    check_requests_with(check)


def check(request: EngineCoreRequest, config: VllmConfig) -> None:
    """`request` has its words tokenized, and the model's own stop tokens added."""
    params, vocabulary = request.sampling_params, config.model_config.get_vocab_size()
    if request.mm_features and config.parallel_config.pipeline_parallel_size > 1:
        raise VLLMValidationError("a model in several stages takes only text.")
    for name, token in _largest_ids(request):
        if token >= vocabulary:
            raise VLLMValidationError(
                f"{name} holds token {token}, and this model's tokens end at {vocabulary - 1}."
            )
    if params is None:  # It asks a pooling model.
        return
    for name, count, most in _counts(params, vocabulary):
        if count > most:
            raise VLLMValidationError(f"{name} asks for {count} tokens, and {most} are allowed.")
    for name, value, low, high in _ranges(params, config.model_config.max_model_len):
        if not low <= value <= high:
            raise VLLMValidationError(f"{name} must be from {low} to {high}, not {value}.")
    try:
        # Each process that receives the values checks them again, now with all that was added.
        steps.sampling_decoder.decode(steps.sampling_encoder.encode(params))
    except (OverflowError, RecursionError, ValueError, msgspec.MsgspecError) as error:
        raise VLLMValidationError(f"the sampling values cannot be used: {error}") from None


def _counts(params: SamplingParams, vocabulary: int) -> Iterator[tuple[str, int, int]]:
    allowed, biases = params.allowed_token_ids or (), params.logit_bias or ()
    yield "allowed_token_ids", len(allowed), logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
    yield "logit_bias", len(biases), logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    if params.min_tokens:
        stops = len(params.all_stop_token_ids)
        yield "stop_token_ids, with the model's own,", stops, logit_bias.MAX_NUM_STOP_TOKEN_IDS
    yield "logprobs", params.logprobs or 0, vocabulary
    yield "prompt_logprobs", params.prompt_logprobs or 0, vocabulary


def _ranges(params: SamplingParams, max_length: int) -> Iterator[tuple[str, float, float, float]]:
    yield "seed", params.seed or 0, _INT64.min, _INT64.max
    yield "max_tokens", params.max_tokens, 1, _INT32.max - max_length
    yield "top_p", params.top_p, _MIN_FACTOR, 1
    yield "repetition_penalty", params.repetition_penalty, _MIN_FACTOR, _MAX_FACTOR
    for bias in (params.logit_bias or {}).values():
        yield "logit_bias", bias, -np.inf, _MAX_FACTOR


def _largest_ids(request: EngineCoreRequest) -> Iterator[tuple[str, int]]:
    """Of those that came from the tokenizer, which may know more tokens than the model does."""
    params, prompt = request.sampling_params, request.prompt_token_ids
    if prompt is not None and not request.mm_features:
        yield "the prompt", int(np.max(prompt))
    if params is None:
        return
    yield "bad_words", max(map(max, params.bad_words_token_ids or [[0]]))
    if params.min_tokens:
        yield "the set of stop tokens", max(params.all_stop_token_ids, default=0)
