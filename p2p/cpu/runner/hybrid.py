"""Keeps each request's Mamba state in the cache block that its latest token falls in."""

import ctypes
from typing import Any

import numpy as np
from numpy import ndarray as Array

from p2p.cpu.runner.blocks import table_at
from p2p.cpu.runner.registry import on_arrays, replaces_kernel


@replaces_kernel("model_states.mamba_hybrid:_scatter_num_accepted_kernel")
@on_arrays
def record_accepted(grid: Any, slots: Array, num_sampled: Array, accepted: Array) -> None:
    rows = np.flatnonzero(slots >= 0)
    accepted[slots[rows]] = np.maximum(num_sampled[rows], 1)


@replaces_kernel("model_states.mamba_hybrid:_fill_num_accepted_kernel")
@on_arrays
def fill_accepted(grid: Any, slots: Array, accepted: Array, count: int) -> None:
    accepted[slots[slots >= 0]] = count


@replaces_kernel("vllm.v1.worker.mamba_utils:preprocess_mamba_align_fused_kernel")
@on_arrays
def choose_columns(
    grid: Any,
    slots: Array,
    columns: Array,
    computed: Array,
    query_starts: Array,
    accepted: Array,
    old_columns: Array,
    skipped: Array,
    count: int,
    **constants: Any,
) -> Any:
    """A column is a place in the request's block table."""
    if not constants.get("HAS_IDX_MAPPING", True):
        return NotImplemented
    rows = np.flatnonzero(slots[:count] >= 0)
    slots = slots[rows]
    old_columns[slots] = old = columns[slots]
    skipped[slots] = np.maximum(accepted[slots] - 1, 0)
    last = computed[slots] + query_starts[rows + 1] - query_starts[rows] - 1
    columns[slots] = new = last // constants["MAMBA_BLOCK_SIZE"]
    accepted[slots[(old >= 0) & (old != new)]] = 1
    return None


@replaces_kernel("vllm.v1.worker.mamba_utils:precopy_mamba_align_fused_kernel")
@on_arrays
def move_states(
    grid: tuple[int, ...],
    columns: Array,
    old_columns: Array,
    skipped: Array,
    tables: Array,
    table_width: int,
    addresses: Array,
    block_strides: Array,
    element_sizes: Array,
    inner_sizes: Array,
    conv_widths: Array,
    groups: Array,
    channel_counts: Array,
    channel_strides: Array,
    slots: Array | None,
    count: int,
    **constants: Any,
) -> Any:
    """Copies every state of each request whose column has changed."""
    slots = np.arange(count) if slots is None else slots[:count][slots[:count] >= 0]
    moving = slots[(old_columns[slots] >= 0) & (old_columns[slots] != columns[slots])]
    if len(moving) and (constants["CONV_STATE_DIM_FIRST"] or skipped[moving].any()):
        return NotImplemented
    sizes = np.maximum(conv_widths, 1) * inner_sizes * element_sizes
    for slot in moving:
        for state in range(grid[1]):
            blocks = table_at(tables[groups[state]], slot + 1, table_width)[slot]
            new, old = (
                int(addresses[state]) + int(blocks[column[slot]]) * int(block_strides[state])
                for column in (columns, old_columns)
            )
            ctypes.memmove(new, old, int(sizes[state]))
    return None


@replaces_kernel("vllm.v1.worker.mamba_utils:postprocess_mamba_fused_kernel")
@on_arrays
def settle_states(
    grid: Any,
    accepted: Array,
    columns: Array,
    scheduled: None,
    computed: Array,
    *rest: Any,
    **constants: Any,
) -> Any:
    """Only accepted drafts leave a state out of place, so an ordinary step has nothing to do."""
    if not (constants.get("HAS_IDX_MAPPING") and constants.get("PRECOMPUTED_NEW_COMPUTED")):
        return NotImplemented
    *_, slots, count = rest
    slots = slots[:count][slots[:count] >= 0]
    full_blocks, over = np.divmod(computed[slots], constants["block_size"])
    is_in_place = (accepted[slots] == 1) & ((over > 0) | (columns[slots] == full_blocks - 1))
    return None if is_in_place.all() else NotImplemented
