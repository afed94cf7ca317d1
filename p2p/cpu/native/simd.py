"""A vector of 16 floats for numba, which LLVM maps to AVX-512, AVX2, SSE or NEON.

Memory holds float32, bfloat16 (typed uint16) or float16 (typed int16); arithmetic is float32.
Where an operation takes vectors, a number stands for 16 copies of itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from p2p.cpu.native.jit import has_feature, helper

LANES = 16
IS_AVX2 = has_feature("avx2") and has_feature("fma") and not has_feature("avx512f")

_I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
WORDS = ir.VectorType(_I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), LANES)
PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("p2p_vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _Vector()


def call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Emits a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args)


def _words(value: int) -> Any:
    return ir.Constant(WORDS, [value] * LANES)


def repeat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, value, _I32(0)), empty, _words(0))


def _lanes_below(builder: Any, count: Any) -> Any:
    limit = repeat(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", ir.Constant(WORDS, list(range(LANES))), limit)


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _words(16)), FLOATS)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    return stored


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype == types.uint16 and has_feature("avx512bf16"):
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _BFLOATS, value)
        return builder.bitcast(rounded, SHORTS)
    if dtype == types.uint16:  # to nearest, ties to even
        bits = builder.bitcast(value, WORDS)
        odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
        rounded = builder.add(bits, builder.add(odd, _words(0x7FFF)))
        bits = builder.select(builder.fcmp_unordered("uno", value, value), _words(-1), rounded)
        return builder.trunc(builder.lshr(bits, _words(16)), SHORTS)
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), SHORTS)
    return value


def _place(builder: Any, memory: Any, index: Any, dtype: Any) -> tuple[Any, Any, str]:
    """The address of a vector, its type in memory, and that type's name in LLVM's intrinsics."""
    stored, name = (FLOATS, "v16f32") if dtype == types.float32 else (SHORTS, "v16i16")
    return builder.bitcast(builder.gep(memory, [index]), stored.as_pointer()), stored, name


def _copy_shorts(builder: Any, target: Any, source: Any, count: Any) -> None:
    """AVX2 masks no 16-bit lanes, and LLVM's stand-in is 16 branches at every load and store."""
    count = builder.select(builder.icmp_signed(">", count, count.type(0)), count, count.type(0))
    cgutils.raw_memcpy(builder, target, source, count, 2)


def _load_part(builder: Any, address: Any, stored: Any, name: str, count: Any) -> Any:
    if IS_AVX2 and stored == SHORTS:
        room = cgutils.alloca_once_value(builder, stored(None))
        _copy_shorts(builder, room, address, count)
        return builder.load(room)
    operands = address, _I32(2), _lanes_below(builder, count), stored(None)
    return call(builder, f"llvm.masked.load.{name}.p0", stored, *operands)


def _store_part(builder: Any, address: Any, value: Any, name: str, count: Any) -> None:
    if IS_AVX2 and value.type == SHORTS:
        _copy_shorts(builder, address, cgutils.alloca_once_value(builder, value), count)
    else:
        operands = value, address, _I32(2), _lanes_below(builder, count)
        call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), *operands)


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to elements of the array `like`'s type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), emit


@intrinsic
def moved(typing: Any, memory: Any, index: Any) -> Any:
    """A pointer to `memory[index]`."""
    return memory(memory, types.int64), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def allocate(typing: Any, size: Any) -> Any:
    """The address of `size` bytes, a multiple of 64, that start a cache line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = call(builder, "aligned_alloc", cgutils.voidptr_t, args[0].type(64), args[0])
        return builder.ptrtoint(memory, args[0].type)

    return types.int64(types.int64), emit


@intrinsic
def release(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "free", ir.VoidType(), builder.inttoptr(args[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


@intrinsic
def load(typing: Any, memory: Any, index: Any, count: Any) -> Any:
    """Up to `count` elements from `memory[index]` on. The other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, stored, name = _place(builder, args[0], args[1], memory.dtype)
        result = cgutils.alloca_once(builder, stored)
        is_whole = builder.icmp_signed(">=", args[2], args[2].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=2), result)
            with part:
                builder.store(_load_part(builder, address, stored, name, args[2]), result)
        return widen(builder, builder.load(result), memory.dtype)

    return VECTOR(memory, types.int64, types.int64), emit


@intrinsic
def store(typing: Any, memory: Any, index: Any, count: Any, value: Any) -> Any:
    """Writes up to `count` lanes to `memory[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, _, name = _place(builder, args[0], args[1], memory.dtype)
        stored = _narrow(builder, args[3], memory.dtype)
        is_whole = builder.icmp_signed(">=", args[2], args[2].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(stored, address, align=2)
            with part:
                _store_part(builder, address, stored, name, args[2])

    return types.void(memory, types.int64, types.int64, VECTOR), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


@intrinsic
def prefetch(typing: Any, memory: Any, index: Any) -> Any:
    """Starts to read `memory[index]` into the cache. A bad address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, builder.gep(args[0], [args[1]]))

    return types.void(memory, types.int64), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """A number in every lane; a vector as it is."""
    if value == VECTOR:
        return VECTOR(VECTOR), lambda context, builder, signature, args: args[0]
    return VECTOR(types.float32), lambda context, builder, _, args: repeat(builder, args[0])


@intrinsic
def between(typing: Any, value: Any, start: Any, stop: Any, other: Any) -> Any:
    """`value` in the lanes from `start` to before `stop`, and the number `other` elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        after = builder.not_(_lanes_below(builder, args[1]))
        inside = builder.and_(after, _lanes_below(builder, args[2]))
        return builder.select(inside, args[0], repeat(builder, args[3]))

    return VECTOR(VECTOR, types.int64, types.int64, types.float32), emit


def _operation(build: Callable[..., Any], returns: Any = VECTOR) -> Any:
    """An intrinsic of one to three vectors, from a function that emits its instructions."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return build(builder, *(a if a.type == FLOATS else repeat(builder, a) for a in args))

    def typed(*args: Any) -> Any:
        return returns(*(arg if arg == VECTOR else types.float32 for arg in args)), emit

    by_arity = (
        lambda typing, a: typed(a),
        lambda typing, a, b: typed(a, b),
        lambda typing, a, b, c: typed(a, b, c),
    )
    return intrinsic(by_arity[build.__code__.co_argcount - 2])


def _reduce(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        order = ir.Constant(WORDS, [lane ^ step for lane in range(LANES)])
        value = combine(builder, value, builder.shuffle_vector(value, value, order))
    return builder.extract_element(value, _I32(0))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


maximum = _operation(_larger)  # the first, if either is NaN
fma = _operation(lambda emit, a, b, c: call(emit, "llvm.fmuladd.v16f32", FLOATS, a, b, c))
total = _operation(lambda emit, a: _reduce(emit, a, ir.IRBuilder.fadd), types.float32)
largest = _operation(lambda emit, a: _reduce(emit, a, _larger), types.float32)
at_most = _operation(lambda emit, a, b: emit.select(emit.fcmp_ordered("<", b, a), b, a))
zero_if_less = _operation(
    lambda emit, a, b, c: emit.select(emit.fcmp_ordered("<", a, b), FLOATS(None), c)
)
_low_bits_as_exponent = _operation(
    lambda emit, a: emit.bitcast(emit.shl(emit.bitcast(a, WORDS), _words(23)), FLOATS)
)


def _overload_operator(python_operator: Any, instruction: str) -> None:
    operation = _operation(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(python_operator, jit_options={"forceinline": True})
    def choose(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        return (lambda a, b: operation(a, b)) if VECTOR in (a, b) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")

# Adding this rounds a float to a whole number n, and leaves n + 127 in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@helper
def exp(x: Any) -> Any:
    """e to the x, to a few units in the last place; 0 below -87, and finite above 88."""
    bounded = at_most(x, 88.0)
    rounded = fma(bounded, 1.4426950408889634, _ROUNDER)
    twos = rounded - _ROUNDER
    # ln 2 comes in two parts, the first so short that its product is exact.
    rest = fma(twos, -0.000031946184945, fma(twos, -0.693115234375, bounded))
    # Taylor's series, in pairs of terms that do not wait for each other.
    square = rest * rest
    low = fma(fma(rest, 1 / 6, 0.5), square, rest + 1.0)
    high = fma(fma(rest, 1 / 5040, 1 / 720), square, fma(rest, 1 / 120, 1 / 24))
    series = fma(high, square * square, low)
    return zero_if_less(x, -87.0, series * _low_bits_as_exponent(rounded))
