"""Which models and requests can be run from any position, whatever ran before."""

from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

# The sampler keeps a state for these, or gives more than a token.
STATEFUL = (
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
    *("structured_outputs", "thinking_token_budget", "trace_decode_token_ids", "extra_args"),
    *("logprobs", "logprob_token_ids"),
)
_DEFAULTS = SamplingParams()


def suit(scheduler: Any) -> bool:
    """A head does not: it reads the hidden states of its last step."""
    config = scheduler.vllm_config
    speculation = config.speculative_config
    return bool(
        speculation.method in ("ngram", "draft_model")
        and speculation.rejection_sample_method == "standard"
        and speculation.draft_sample_method == "greedy"
        and not (config.model_config.logits_processors or config.watermark_config)
        and scheduler.kv_is_by_position
    )


def suit_request(request: Request) -> bool:
    params = request.sampling_params
    return all(getattr(params, name) == getattr(_DEFAULTS, name) for name in STATEFUL)
