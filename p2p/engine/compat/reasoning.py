"""The tokens that open and close a model's thinking, from the scheduler to the sampling stage."""

from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig

_FIELDS = (
    "reasoning_start_token_ids",
    "reasoning_end_token_ids",
    "natural_reasoning_end_token_ids",
)


def token_ids(config: VllmConfig) -> tuple[list[int], ...]:
    return tuple(getattr(config.reasoning_config, name, None) or [] for name in _FIELDS)


def adopt(sampler: Any, *ids: list[int]) -> None:
    """While no request runs. vLLM reads them only as it builds the sampler."""
    state = sampler.thinking_budget_state
    given = SimpleNamespace(**dict(zip(_FIELDS, ids, strict=True)))
    sampler.thinking_budget_state = type(state)(state.req_states, given)
