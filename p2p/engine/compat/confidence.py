"""Lets a drafter on a CPU go on while it is sure, and stop where it is not.

A GPU drafts a fixed length in one CUDA graph, and could stop only by waiting for each draft.
"""

from typing import Any

import numpy as np
import torch

from p2p.planning.drafting import Calibration


class ConfidentDrafts:
    """Listens to an autoregressive speculator's logits, and skips the passes that would not pay."""

    def __init__(self, speculator: Any) -> None:
        self._calibration = Calibration()
        self._by_slot: dict[int, np.ndarray] = {}  # the confidence in each draft that is out
        self._passes: list[np.ndarray] = []  # the confidence in each request's draft
        self._floor = 0.0
        self._compute_logits, self._decode = speculator.compute_draft_logits, speculator._decode
        speculator.compute_draft_logits, speculator._decode = self._listen, self._decode_if_sure

    @staticmethod
    def suits(speculator: Any) -> bool:
        return (
            hasattr(speculator, "_multi_step_decode")
            and speculator.draft_logits is None
            and not speculator.use_local_argmax_reduction
        )

    def learn(self, batch: Any, num_sampled: torch.Tensor) -> None:
        """From the drafts that this step checked."""
        if batch.num_draft_tokens:
            rows = batch.idx_mapping_np, batch.num_draft_tokens_per_req, num_sampled.numpy()
            for slot, checked, sampled in zip(*rows, strict=True):
                if checked and (confidences := self._by_slot.pop(slot, None)) is not None:
                    self._calibration.record(confidences[:checked], sampled - 1)

    def begin(self, usual_length: int) -> None:
        """A draft is worth making if it is as likely to count as the last of a usual draft."""
        self._passes = []
        self._floor = self._calibration.mean ** (usual_length - 0.5)

    def lengths(self, slots: np.ndarray) -> list[int]:
        """Of the drafts just made, those that each request should send."""
        confidences = np.stack(self._passes, axis=1)
        self._by_slot.update(zip(slots, confidences, strict=True))
        is_followed = self._all_right()[:-1] >= self._floor
        return list(1 + is_followed.sum(axis=0))

    def _all_right(self) -> np.ndarray:
        """By pass and request, the chance that every draft so far is right."""
        return self._calibration.chances(np.array(self._passes)).cumprod(axis=0)

    def _listen(self, *args: Any) -> torch.Tensor:
        logits = self._compute_logits(*args)
        self._passes.append(logits.softmax(-1, torch.float32).amax(-1).nan_to_num().numpy())
        return logits

    def _decode_if_sure(self, *args: Any) -> None:
        if self._all_right()[-1].mean() >= self._floor:
            self._decode(*args)
