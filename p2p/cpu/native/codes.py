"""Vector operations on quantized weights. A vector's lanes hold 32-bit words here, not floats."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from p2p.cpu.native.jit import helper
from p2p.cpu.native.simd import FLOATS, IS_AVX2, LANES, SHORTS, VECTOR, WORDS, at_most, fma, repeat
from p2p.cpu.native.strips import dot, pick


def _on_words(instruction: str) -> Any:
    """An intrinsic that applies an instruction to each word, and a whole number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = repeat(builder, builder.trunc(args[1], ir.IntType(32)))
        result = getattr(builder, instruction)(builder.bitcast(args[0], WORDS), number)
        return builder.bitcast(result, FLOATS)

    return intrinsic(lambda typing, words, number: (VECTOR(VECTOR, types.int64), emit))


masked, up, down, plus = map(_on_words, ("and_", "shl", "lshr", "add"))


@intrinsic
def as_number(typing: Any, words: Any) -> Any:
    """Each word, read as a signed whole number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], WORDS), FLOATS)

    return VECTOR(VECTOR), emit


@intrinsic
def _joined(typing: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.or_(*(builder.bitcast(v, WORDS) for v in args)), FLOATS)

    return VECTOR(VECTOR, VECTOR), emit


@intrinsic
def add_pairs(typing: Any, sums: Any, pairs: Any, factor: Any) -> Any:
    """Adds to each int32 the products of a pair of int16 and the pair in `factor`. AVX2 only."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not IS_AVX2:  # It is compiled there too, though never called.
            return args[0]
        vectors, lanes = (repeat(builder, args[2]), args[1], args[0]), list(range(LANES))
        low, high = (
            dot(builder, True, *(pick(builder, each, each, half) for each in vectors))
            for half in (lanes[: LANES // 2], lanes[LANES // 2 :])
        )
        return pick(builder, low, high, lanes)

    return VECTOR(VECTOR, VECTOR, types.float32), emit


@intrinsic
def store_low_halves(typing: Any, address: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = builder.trunc(builder.bitcast(args[1], WORDS), SHORTS)
        builder.store(halves, builder.inttoptr(args[0], SHORTS.as_pointer()), align=2)

    return types.void(types.int64, VECTOR), emit


@helper
def as_small_float(words: Any, shift: int, bits: int, mantissa: int) -> Any:
    """The E4M3 or E2M1 float of `bits` bits that starts at bit `shift` of each word."""
    bias = (1 << (bits - mantissa - 2)) - 1
    top = up(words, 32 - bits - shift)
    size = masked(down(top, mantissa + 9 - bits), ((1 << (bits - 1)) - 1) << (23 - mantissa))
    normal = plus(size, (127 - bias) << 23)
    # With an exponent of 0 that has a leading 1 too many, and only then is the second the smaller.
    value = at_most(normal, fma(normal, 2.0, -2.0 / (1 << bias)))
    return _joined(value, masked(top, 1 << 31))
