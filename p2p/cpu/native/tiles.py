"""The innermost loop of every product: a tile of a few rows by 64 columns, held in registers.

A row's *factors* are 32-bit words: a float32 or, with AVX512-BF16, a pair of bfloat16. With AVX2,
factors typed int32 are pairs of int16, as the vectors' words then are, and the sums are int32. The
loop is written in LLVM's own terms, once for each height, which compiles sooner than numba would.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from p2p.cpu.native.simd import (
    FLOATS,
    IS_AVX2,
    LANES,
    PAIRS,
    SHORTS,
    call,
    emit_prefetch,
    repeat,
    widen,
)
from p2p.cpu.native.strips import emit_strips

ACROSS = 4
WIDTH = ACROSS * LANES
TALLEST = 6 if IS_AVX2 else 5  # six rows would fit AVX-512's registers too, but LLVM spills them

_LINE = 64
_I64 = ir.IntType(64)


@intrinsic
def per_word(typing: Any, factors: Any) -> Any:
    """How many of these factors make a word."""
    count = 32 // factors.dtype.bitwidth
    return types.int64(factors), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def add_products(
    typing: Any, height: Any, depth: Any, left: Any, right: Any, sums: Any, fetch: Any
) -> Any:
    """Adds `depth` products of a word and four vectors to each of `height` rows of sums.

    left: the factors, and the distance between their rows.
    right: the vectors, the distance from one four to the next, and three offsets within a four.
        Once an offset repeats, the rest must too, and their sums are undefined.
    sums: float32 rows to start from and their distance, then rows to write and theirs.
    fetch: memory to bring into the cache meanwhile, and how many elements of it for each product.
    """
    whole = types.int64
    parts = [
        types.Tuple([item if isinstance(item, types.CPointer) else whole for item in part])
        for part in (left, right, sums, fetch)
    ]
    factor_type, vector_type = left[0].dtype, right[0].dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flat = [*args[:2], *(v for part in args[2:] for v in cgutils.unpack_tuple(builder, part))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in flat])
        name = f"p2p_tile_{factor_type}_{vector_type}"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        if function.is_declaration:
            _define(function, factor_type, vector_type)
        builder.call(function, flat)

    return types.void(whole, whole, *parts), emit


def _define(function: Any, factor_type: Any, vector_type: Any) -> None:
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    end = function.append_basic_block()
    ir.IRBuilder(end).ret_void()
    switch = builder.switch(function.args[0], end)
    for height in range(1, TALLEST + 1):
        switch.add_case(height, case := function.append_basic_block())
        builder.position_at_end(case)
        if IS_AVX2:
            emit_strips(builder, height, factor_type == types.int32, vector_type)
        else:
            _emit_tile(builder, height, factor_type == types.uint16, vector_type)
        builder.branch(end)


def _emit_tile(builder: Any, height: int, is_paired: bool, vector_type: Any) -> None:
    _, depth, factors, apart, vectors, step, *offsets = builder.function.args[:9]
    source, source_apart, target, target_apart, ahead, pace = builder.function.args[9:]

    def place(memory: Any, index: Any, distance: Any, kind: Any, then: int = 0) -> Any:
        start = builder.gep(memory, [builder.mul(index, distance)])
        return builder.gep(builder.bitcast(start, kind.as_pointer()), [_I64(then)])

    def operand(memory: Any, k: Any) -> Any:
        if is_paired or vector_type == types.float32:
            return builder.load(place(memory, k, step, FLOATS), align=2)
        return widen(builder, builder.load(place(memory, k, step, SHORTS), align=2), vector_type)

    cells = [(_I64(row), column) for row in range(height) for column in range(ACROSS)]
    starts = [builder.load(place(source, r, source_apart, FLOATS, c), align=4) for r, c in cells]
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    columns = [builder.gep(vectors, [offset]) for offset in (_I64(0), *offsets)]
    rows = [builder.gep(factors, [builder.mul(_I64(row), apart)]) for row in range(height)]
    with cgutils.for_range(builder, depth) as loop:
        line = place(ahead, loop.index, pace, ir.IntType(8))
        _emit_fetch(builder, line, builder.mul(pace, _I64(vector_type.bitwidth // 8)))
        four = [operand(column, loop.index) for column in columns]
        for i, row in enumerate(rows):
            words = builder.bitcast(row, ir.FloatType().as_pointer())
            factor = repeat(builder, builder.load(builder.gep(words, [loop.index]), align=2))
            for cell, vector in zip(sums[i * ACROSS :], four, strict=False):
                builder.store(_dot(builder, is_paired, factor, vector, builder.load(cell)), cell)
    for (r, c), cell in zip(cells, sums, strict=True):
        builder.store(builder.load(cell), place(target, r, target_apart, FLOATS, c), align=4)


def _emit_fetch(builder: Any, line: Any, count: Any) -> None:
    """Covers `count` bytes, up to four lines."""
    emit_prefetch(builder, line)
    for lines in (1,), (2, 3):
        with builder.if_then(builder.icmp_signed(">", count, _I64(lines[0] * _LINE))):
            for i in lines:
                emit_prefetch(builder, builder.gep(line, [_I64(i * _LINE)]))


def _dot(builder: Any, is_paired: bool, a: Any, b: Any, c: Any) -> Any:
    if not is_paired:
        return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)
    pairs = builder.bitcast(a, PAIRS), builder.bitcast(b, PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, c, *pairs)
