"""Runs the body of a kernel on torch's own OpenMP threads, so that no second pool competes."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from p2p.cpu.native.simd import call

# Multiplications that repay waking another thread.
_WORK_PER_THREAD = 1 << 20

_I32, _I64 = ir.IntType(32), ir.IntType(64)

# A lookup through torch's library finds the copy of OpenMP that torch is linked with.
_torch_library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
for _name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
    binding.add_symbol(f"p2p_{_name}", ctypes.cast(_torch_library[_name], ctypes.c_void_p).value)


def threads_for(multiplications: int) -> int:
    return min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD + 1)


@intrinsic
def on_threads(typing: Any, body: Any, threads: Any, args: Any) -> Any:
    """Calls `body(part, parts, *args)` on up to `threads` threads, and waits for them all."""
    called = typing.resolve_function_type(body, (types.int64, types.int64, *args.types), {})
    compiled = body.dispatcher.overloads[called.args]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        shared = cgutils.alloca_once_value(builder, values[2])
        entry_type = ir.FunctionType(ir.VoidType(), [shared.type])
        entry = ir.Function(builder.module, entry_type, builder.module.get_unique_name("part"))
        entry.linkage = "internal"
        thread = ir.IRBuilder(entry.append_basic_block())
        part = thread.sext(call(thread, "p2p_omp_get_thread_num", _I32), _I64)
        parts = thread.sext(call(thread, "p2p_omp_get_num_threads", _I32), _I64)
        rest = cgutils.unpack_tuple(thread, thread.load(entry.args[0]))
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(thread, compiled.fndesc, called, [part, parts, *rest])
        thread.ret_void()
        count = builder.trunc(values[1], _I32)
        call(builder, "p2p_GOMP_parallel", ir.VoidType(), entry, shared, count, _I32(0))

    return types.void(body, types.int64, args), emit
