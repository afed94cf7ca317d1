"""The tile for AVX2, whose 16 registers of 8 floats hold one *strip* of its columns at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from p2p.cpu.native.simd import FLOATS, LANES, SHORTS, call, emit_prefetch, widen

_LINE = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_REGISTER = ir.VectorType(ir.FloatType(), 8)
# Which lanes of a vector each of its two registers holds. In the second order, one instruction
# widens a register's bfloat16, and in the first it would take two.
_IN_ORDER = [0, 1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15]
_UNPACKED = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]


def emit_strips(builder: Any, height: int, is_whole: bool, vector_type: Any) -> None:
    """`add_products` for one height. It stops at a strip that repeats the vector before it."""
    _, depth, factors, apart, vectors, step, *offsets = builder.function.args[:9]
    source, source_apart, target, target_apart, ahead, pace = builder.function.args[9:]
    offsets = [_I64(0), *offsets]
    # A low tile takes wider strips, or each sum would wait for its own last product.
    wide = len(offsets) // height if height <= 2 else 1
    size, strips = vector_type.bitwidth // 8, len(offsets) // wide
    orders = _UNPACKED if vector_type == types.uint16 else _IN_ORDER
    restored = [[*orders[0], *orders[1]].index(lane) for lane in range(LANES)]
    cells = list(product(range(height), range(wide)))

    def place(memory: Any, row: int, distance: Any, column: Any) -> Any:
        start = builder.gep(memory, [builder.mul(_I64(row), distance)])
        return builder.gep(builder.bitcast(start, FLOATS.as_pointer()), [column])

    table = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, offsets))
    count = _I64(1)
    for i in range(wide, len(offsets), wide):
        is_new = builder.icmp_signed("!=", offsets[i], offsets[i - 1])
        count = builder.add(count, builder.zext(is_new, _I64))
    rows = [builder.gep(factors, [builder.mul(_I64(row), apart)]) for row in range(height)]
    ahead = builder.bitcast(ahead, cgutils.voidptr_t)
    stride = builder.udiv(builder.mul(pace, _I64(size)), _I64(strips))

    with _rolled_loop(builder, count) as strip:
        columns = [builder.add(builder.mul(strip, _I64(wide)), _I64(c)) for c in range(wide)]
        starts = [builder.load(builder.gep(table, [_I64(0), column])) for column in columns]
        fetched = builder.gep(ahead, [builder.mul(builder.mul(strip, depth), stride)])
        sums = {}
        for row, c in cells:
            start = builder.load(place(source, row, source_apart, columns[c]), align=4)
            halves = (pick(builder, start, start, order) for order in orders)
            sums[row, c] = [cgutils.alloca_once_value(builder, half) for half in halves]
        with _rolled_loop(builder, depth) as k:
            line = builder.gep(fetched, [builder.mul(k, stride)])
            for i in range(0, 0 if is_whole else wide * LANES * size, _LINE):
                emit_prefetch(builder, builder.gep(line, [_I64(i)]))
            here = builder.gep(vectors, [builder.mul(k, step)])
            operands = [_load(builder, builder.gep(here, [at]), vector_type) for at in starts]
            for row, c in cells:
                word = builder.load(builder.gep(rows[row], [k]), align=4)
                word = builder.bitcast(word, _REGISTER.element)
                alone = builder.insert_element(_REGISTER(None), word, _I32(0))
                factor = pick(builder, alone, alone, [0] * _REGISTER.count)
                for cell, operand in zip(sums[row, c], operands[c], strict=True):
                    builder.store(dot(builder, is_whole, factor, operand, builder.load(cell)), cell)
        for row, c in cells:
            low, high = map(builder.load, sums[row, c])
            to = place(target, row, target_apart, columns[c])
            builder.store(pick(builder, low, high, restored), to, align=4)


def dot(builder: Any, is_whole: bool, a: Any, b: Any, c: Any) -> Any:
    if not is_whole:
        return call(builder, "llvm.fmuladd.v8f32", _REGISTER, a, b, c)
    words = ir.VectorType(_I32, _REGISTER.count)
    pairs = builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS)
    products = call(builder, "llvm.x86.avx2.pmadd.wd", words, *pairs)
    return builder.bitcast(builder.add(builder.bitcast(c, words), products), _REGISTER)


def pick(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _load(builder: Any, memory: Any, vector_type: Any) -> list[Any]:
    """A vector, as two registers."""
    kind = FLOATS if vector_type == types.float32 else SHORTS
    stored = builder.load(builder.bitcast(memory, kind.as_pointer()), align=2)
    if vector_type == types.uint16:  # zeros go below each bfloat16
        spread = ([i for lane in order for i in (LANES + lane, lane)] for order in _UNPACKED)
        return [builder.bitcast(pick(builder, stored, kind(None), s), _REGISTER) for s in spread]
    whole = widen(builder, stored, vector_type)
    return [pick(builder, whole, whole, order) for order in _IN_ORDER]


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM may not unroll, which would take longer to compile and gain nothing."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    # A loop's node names itself first, which `add_metadata` cannot express.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = node, hint
    last.terminator.set_metadata("llvm.loop", node)
