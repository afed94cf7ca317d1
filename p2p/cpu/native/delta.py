"""The gated delta rule, a token at a time, on strips of the state that fit the nearest cache."""

from typing import Any

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import LANES, allocate, fma, load, moved, pointer, release, splat, store
from p2p.cpu.native.threads import on_threads

_FLOAT = np.empty(0, np.float32)


@helper
def _scan_part(
    part: int, parts: int, like: np.ndarray, states: Any, runs: Any, tokens: Any, out: np.ndarray
) -> None:
    (states_at, slot_stride), (starts, sources, targets) = states, runs
    queries, keys, values, decays, rates = tokens
    (_, key_heads, depth), (_, heads, width) = keys.shape, values.shape
    memory, jobs = allocate(4 * depth * LANES), len(sources) * heads
    state = pointer(memory, _FLOAT)
    given, results = pointer(values.ctypes.data, _FLOAT), pointer(out.ctypes.data, _FLOAT)
    for job in range(part, jobs, parts):
        run, head = divmod(job, heads)
        own, stored = (
            head // (heads // key_heads),
            moved(pointer(states_at, like), head * depth * width),
        )
        # A state is [key channel, value channel], and no column depends on another.
        for c in range(0, width, LANES):
            count = width - c
            for d in range(depth):
                at = sources[run] * slot_stride + d * width + c
                store(state, d * LANES, LANES, load(stored, at, count * (sources[run] >= 0)))
            for t in range(starts[run], starts[run + 1]):
                recalled, result, decay = splat(0.0), splat(0.0), decays[t, head]
                for d in range(depth):
                    recalled = fma(load(state, d * LANES, LANES), keys[t, own, d], recalled)
                value = load(given, (t * heads + head) * width + c, count)
                change = (value - recalled * decay) * rates[t, head]
                for d in range(depth):
                    row = fma(change, keys[t, own, d], load(state, d * LANES, LANES) * decay)
                    store(state, d * LANES, LANES, row)
                    result = fma(row, queries[t, own, d], result)
                store(results, (t * heads + head) * width + c, count, result)
                for d in range(depth if targets[t] >= 0 else 0):
                    at = targets[t] * slot_stride + d * width + c
                    store(stored, at, count, load(state, d * LANES, LANES))
    release(memory)


@kernel
def scan(
    threads: int,
    like: np.ndarray,
    states: tuple[int, int],
    runs: tuple[np.ndarray, ...],
    tokens: tuple[np.ndarray, ...],
    out: np.ndarray,
) -> None:
    """Writes [token, head, channel] to `out`.

    states: their address, and the distance between slots.
    runs: each request's first token, the slot that it starts from, and for each token the slot
        that keeps the state after it. A negative slot is none.
    tokens: queries, keys, values, decays and rates of learning, in float32.
    """
    on_threads(_scan_part, threads, (like, states, runs, tokens, out))
