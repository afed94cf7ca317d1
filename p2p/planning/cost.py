"""The cost model: how long work takes to go round a ring. Arrays hold the choices that are tried.

The pacer gives it times that were fitted to a running ring, and placement gives it predicted ones.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

# How sharp the corner is between waiting for the trip and waiting for the slowest server. Times
# vary, so close to the corner a ring waits for both.
_SHARPNESS = 16


class Load(NamedTuple):
    """What there is to do."""

    decoding: float  # requests past their prompt, in flight or not
    tokens_each: float = 1  # that one of those takes on a trip: more with drafts
    unsent: float = 0  # prompt tokens that could start now
    sent: int = 0  # those that went just before them

    @property
    def prompt_tokens(self) -> float:
        """What has left counts too, so that a prompt's pieces all follow one plan."""
        return self.unsent and self.unsent + self.sent


class CostModel(ABC):
    """Servers that each work on one step at a time, and the delay between them.

    A server is a stage, a link, or the scheduler.
    """

    latency_s: float

    @abstractmethod
    def serving_s(self, tokens: Any, sampled: Any) -> np.ndarray:
        """By server, then by step."""

    def round_s(self, depths: np.ndarray, load: Load, chunks: np.ndarray | float = 0) -> np.ndarray:
        """At each depth, the time in which every step in flight goes round once."""
        largest = np.ceil(load.decoding / depths) * load.tokens_each
        trip_s = self.latency_s + self.serving_s(largest + chunks, largest).sum(axis=0)
        mean = load.decoding * load.tokens_each / depths
        mean_chunks = np.minimum(chunks, load.prompt_tokens / depths)
        busiest_s = depths * self.serving_s(mean + mean_chunks, mean).max(axis=0)
        queue_s = busiest_s * (depths > 1)  # A step alone has no other to queue behind.
        return (trip_s**_SHARPNESS + queue_s**_SHARPNESS) ** (1 / _SHARPNESS)

    def prompts_s(
        self, total: float, sizes: np.ndarray, at_once: Any, haste: Any = 1
    ) -> np.ndarray:
        """By size, the time for prompts to go round in pieces, one close behind another.

        A piece holds each server for the share `haste` of its time there.
        """
        serving_s = self.serving_s(sizes, 0)
        trip_s = self.latency_s + serving_s.sum(axis=0)
        apart_s = np.maximum((serving_s * haste).max(axis=0), trip_s / at_once)
        return trip_s + (np.ceil(total / sizes) - 1) * apart_s

    def holds(self, tokens: float, sampled: float) -> int:
        """How many such steps can be in flight with none waiting in a queue."""
        serving_s = self.serving_s(tokens, sampled)
        return int((self.latency_s + serving_s.sum()) / serving_s.max())
