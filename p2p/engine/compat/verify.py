"""Checks drafts so that a seed gives the same tokens with them and without.

vLLM accepts a draft by a draw of its own. That keeps the distribution, but the tokens then depend
on what was drafted, and here that follows the load. Instead, each position is sampled just as it
would be alone, and a draft stands if it is that sample. It is accepted just as often.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

_OTHER_METHODS = ("use_block_verification", "fly_window_size")


def verify_by_sampling() -> None:
    """For this process. Call it once the platform has put its own kernels in place."""
    if not isinstance(rejection_sampler.rejection_sample, _Verifier):
        rejection_sampler.rejection_sample = _Verifier(rejection_sampler.rejection_sample)


def draft_with_the_models_noise(speculator: Any) -> None:
    """vLLM's drafts are greedy. These are what the model would sample, if it were the drafter."""
    is_greedy = isinstance(speculator, AutoRegressiveSpeculator) and speculator.draft_logits is None
    if not is_greedy or speculator.use_local_argmax_reduction:
        return

    def sample_draft(
        states: Any, positions: Any, slots: Any, heat: Any, seeds: Any, *_: Any, **options: Any
    ) -> torch.Tensor:
        logits = speculator.compute_draft_logits(states, options.get("spec_step_idx", 0))
        return gumbel.gumbel_sample(
            *(logits, slots, heat, seeds, positions),
            apply_temperature=True,
            is_drafting=False,
            use_fp64=speculator.use_fp64_gumbel,
        )

    speculator.sample_draft = sample_draft


class _Verifier:
    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock

    def __call__(self, *args: Any, **options: Any) -> Any:
        logits, draft_logits, inputs, starts, positions, _, slots, _, *more = args
        temperature, seeds, max_drafts, synthetic_rates = more
        extras = draft_logits, synthetic_rates, options.get("contexts")
        if any(extra is not None for extra in extras) or any(map(options.get, _OTHER_METHODS)):
            return self._stock(*args, **options)
        picked = gumbel.gumbel_sample(
            *(logits, slots, temperature, seeds, positions),
            apply_temperature=False,
            is_drafting=False,
            use_fp64=options["use_fp64"],
        )
        return accept(picked, inputs, starts, max_drafts)


def accept(
    picked: torch.Tensor, inputs: torch.Tensor, starts: torch.Tensor, max_drafts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's samples, and how many of them count. Row i + 1's input drafts row i's."""
    rows = starts[:-1, None] + torch.arange(max_drafts + 1, device=starts.device)
    is_own = rows < starts[1:, None]
    rows = rows.clamp(max=len(picked) - 1)
    sampled = picked[rows]
    is_right = (sampled[:, :-1] == inputs[rows[:, 1:]]) & is_own[:, 1:]
    return sampled, (1 + is_right.cumprod(1).sum(1)).to(torch.int32)
