"""Staged writes, block tables and slots. These kernels reach their tables by address."""

import ctypes
from typing import Any

import numpy as np
from numpy import ndarray as Array

from p2p.cpu.runner.registry import on_arrays, replaces_kernel, spread


def table_at(address: int, rows: int, width: int) -> Array:
    """The first rows of the int32 table at `address`."""
    rows, width = int(rows), int(width)
    memory = (ctypes.c_char * (1 << 40)).from_address(int(address))
    return np.frombuffer(memoryview(memory), np.int32, rows * width).reshape(rows, width)


@replaces_kernel("buffer_utils:_apply_write_kernel")
@on_arrays
def apply_writes(
    grid: tuple[int, int],
    target: Array,
    stride: Any,
    rows: Array,
    starts: Array,
    contents: Array,
    ends: Array,
    groups: Array | None,
    **constants: Any,
) -> None:
    """With `groups`, `target` and `stride` hold an address and a stride for each group."""
    begin = 0
    writes = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    for write, (row, start, end) in enumerate(writes):
        if groups is None:
            line = target.reshape(-1)[row * stride :]
        else:
            line = table_at(target[groups[write]], row + 1, stride[groups[write]])[row]
        line[start : start + end - begin] = contents[begin:end]
        begin = end


@replaces_kernel("block_table:_gather_block_tables_kernel")
@on_arrays
def gather_block_tables(
    grid: tuple[int, int],
    slots: Array,
    sources: Array,
    targets: Array,
    widths: Array,
    num_blocks: Array,
    num_blocks_stride: int,
    count: int,
    computed: Array,
    reaches: Array,
    block_sizes: Array,
    **constants: Any,
) -> None:
    groups, padded = grid
    for group in range(groups):
        source = table_at(sources[group], num_blocks_stride, widths[group])
        target = table_at(targets[group], padded, widths[group])
        target[count:] = 0
        used = num_blocks[group, slots]
        columns = np.arange(used.max(initial=0))
        blocks = source[slots, : len(columns)]
        if constants["MASK_SLIDING_WINDOW"] and reaches[group] > 0:
            behind = (computed[slots] - reaches[group]) // block_sizes[group]
            blocks[columns < behind[:, None]] = 0
        np.copyto(target[:count, : len(columns)], blocks, where=columns < used[:, None])


@replaces_kernel("block_table:_compute_slot_mappings_kernel")
@on_arrays
def compute_slot_mappings(
    grid: tuple[int, int],
    max_tokens: int,
    slots: Array,
    query_starts: Array,
    positions: Array,
    tables: Array,
    widths: Array,
    block_sizes: Array,
    is_enabled: Array,
    is_sharded: Array,
    mappings: Array,
    *unused: Any,
    **constants: Any,
) -> None:
    """The platform refuses context parallelism, so every position is local."""
    rows, _ = spread(np.diff(query_starts[: len(slots) + 1]))
    tokens = np.flatnonzero(slots[rows] >= 0)
    owners = slots[rows[tokens]]
    mappings[:] = constants["PAD_ID"]
    for group in np.flatnonzero(is_enabled):
        table = table_at(tables[group], owners.max(initial=0) + 1, widths[group])
        columns, offsets = np.divmod(positions[tokens], block_sizes[group])
        mappings[group, tokens] = table[owners, columns] * np.int64(block_sizes[group]) + offsets


@replaces_kernel("vllm.v1.worker.utils:_zero_kv_blocks_kernel")
@on_arrays
def zero_blocks(
    grid: Any, addresses: Array, strides: Array, sizes: Array, blocks: Array, **constants: Any
) -> None:
    """Strides and sizes count 32-bit words."""
    for address, stride, size in zip(
        addresses.tolist(), strides.tolist(), sizes.tolist(), strict=True
    ):
        for block in blocks.tolist():
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)
