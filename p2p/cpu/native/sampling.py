"""Picks a token from each row of logits, with the same noise as vLLM's GPU sampler.

The noise is a MurmurHash3 of the seed, the position and the token, so it owes nothing to the batch.
"""

from typing import Any

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import LANES, between, largest, load, maximum, pointer, splat, store

_CHUNK = 256
_WORD = np.uint32


@helper
def _absorb(state: Any, word: Any) -> Any:
    word = _WORD(_WORD(word) * _WORD(0xCC9E2D51))
    word = _WORD(_WORD(word << _WORD(15) | word >> _WORD(17)) * _WORD(0x1B873593))
    state = _WORD(state ^ word)
    return _WORD(_WORD(state << _WORD(13) | state >> _WORD(19)) * _WORD(5) + _WORD(0xE6546B64))


@helper
def _hash(state: Any, token: int) -> Any:
    state = _WORD(_absorb(state, token) ^ _WORD(16))
    state = _WORD(_WORD(state ^ state >> _WORD(16)) * _WORD(0x85EBCA6B))
    state = _WORD(_WORD(state ^ state >> _WORD(13)) * _WORD(0xC2B2AE35))
    return _WORD(state ^ state >> _WORD(16))


@helper
def _read_chunk(logits: Any, at: int, count: int, chunk: Any) -> float:
    """Copies up to a chunk of logits as float32, and returns the largest that is not NaN."""
    top = splat(-np.inf)
    for c in range(0, min(count, _CHUNK), LANES):
        values = load(logits, at + c, count - c)
        store(chunk, c, LANES, values)
        top = maximum(top, between(values, 0, count - c, -np.inf))
    return largest(top)


@kernel
def pick(
    like: np.ndarray,
    logits_at: int,
    stride: int,
    vocabulary: int,
    divisors: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
    picked: np.ndarray,
) -> None:
    """The argmax of `logits / divisor` plus Gumbel noise; of the bare logits for a divisor of 0."""
    logits = pointer(logits_at, like)
    values, hashes = np.empty(_CHUNK, np.float32), np.empty(_CHUNK, np.uint32)
    chunk = pointer(values.ctypes.data, values)
    for row in range(len(picked)):
        divisor, seed = divisors[row], seeds[row]
        state = _absorb(_absorb(_absorb(_WORD(0), seed), seed >> 32), positions[row])
        best, winner = -np.inf, 0
        for start in range(0, vocabulary, _CHUNK):
            count = min(_CHUNK, vocabulary - start)
            top = _read_chunk(logits, row * stride + start, count, chunk)
            if divisor == 0:
                if top > best:
                    best, winner = top, start
                    while values[winner - start] != top:
                        winner += 1
                continue
            # The noise of a uniform u is below -log u, so only a small hash can beat the best.
            limit = _WORD(min(np.exp(top / divisor - best) * 1.001, 1.0) * 0xFFFFFFFF)
            if top == -np.inf or top / divisor + 23 < best:
                continue
            lowest = _WORD(0xFFFFFFFF)
            for c in range(_CHUNK):
                hashes[c] = _hash(state, start + c)
                lowest = min(lowest, hashes[c])
            if lowest > limit:
                continue
            for c in range(count):
                if hashes[c] <= limit and values[c] > -np.inf:
                    noise = -np.log(-np.log1p((hashes[c] + 0.5) * -(2.0**-32)))
                    if values[c] / divisor + noise > best:
                        best, winner = values[c] / divisor + noise, start + c
        picked[row] = winner
