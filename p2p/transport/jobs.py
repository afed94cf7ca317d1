"""Runs a series of iroh calls, without ever making iroh's thread wait for the GIL."""

import asyncio
import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding

from p2p.transport.calls import Call, Steps

CALLS_IN_A_TURN = 8  # calls that are ready never wait, and other jobs need the loop too

_READY, _PENDING = 0, 2
_libc = ctypes.PyDLL(None)  # keeps the GIL
_NOTIFY = ctypes.cast(_libc.eventfd_write, ctypes.c_void_p)

# A future's callback: it stores the code in a _Signal, and rings its eventfd unless it is _READY.
_CALLBACK = """
define void @on_polled(ptr %signal, i8 %code) {
    %slot = getelementptr {ptr, i32, i8}, ptr %signal, i32 0, i32 2
    %place = getelementptr {ptr, i32, i8}, ptr %signal, i32 0, i32 1
    %notify = load ptr, ptr %signal
    %eventfd = load i32, ptr %place
    store atomic i8 %code, ptr %slot seq_cst, align 1
    %ready = icmp eq i8 %code, 0
    br i1 %ready, label %done, label %ring
ring:
    call i32 %notify(i32 %eventfd, i64 1)
    br label %done
done:
    ret void
}
"""


class _Signal(ctypes.Structure):
    _fields_ = (("notify", ctypes.c_void_p), ("eventfd", ctypes.c_int), ("code", ctypes.c_int8))


def _compile(source: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


_engine = _compile(_CALLBACK)  # owns the callback's memory
_ON_POLLED = _engine.get_function_address("on_polled")


class Job:
    """Drives `steps` from the event loop, or from any thread that calls `advance`.

    If the steps return or raise before `close`, `on_end(error)` runs on the loop.
    """

    def __init__(self, steps: Steps[None], on_end: Callable[[Exception | None], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps: Steps[None] | None = steps
        self._on_end = on_end
        self._lock = threading.Lock()
        self._call: Call | None = None
        self._signal = _Signal(_NOTIFY, os.eventfd(1, os.EFD_NONBLOCK | os.EFD_CLOEXEC), _READY)
        self._loop.add_reader(self._signal.eventfd, self._woken)

    def advance(self) -> None:
        with self._lock:
            if self._steps is None or self._signal.code == _PENDING:
                return
            try:
                self._run(self._steps)
            except Exception as error:
                self._steps.close()  # or the traceback would keep its streams, and so the port
                self._steps = None
                fault = None if isinstance(error, StopIteration) else error
                self._loop.call_soon_threadsafe(self._on_end, fault)

    def nudge(self) -> None:
        """Have the loop advance the job."""
        with self._lock:
            if self._steps is not None:
                self._ring()

    def close(self) -> None:
        """Call it once, on the loop, and not from within the steps."""
        with self._lock:
            if self._call:
                self._call.free()  # after which its callback never comes
            self._steps = self._call = None
            self._loop.remove_reader(self._signal.eventfd)
            os.close(self._signal.eventfd)

    def _ring(self) -> None:
        _libc.eventfd_write(self._signal.eventfd, ctypes.c_uint64(1))

    def _woken(self) -> None:
        _libc.eventfd_read(self._signal.eventfd, ctypes.byref(ctypes.c_uint64()))
        self.advance()

    def _run(self, steps: Steps[None]) -> None:
        result: Any = None
        for _ in range(CALLS_IN_A_TURN):
            if self._call:
                self._signal.code = _PENDING
                self._call.poll(_ON_POLLED, ctypes.addressof(self._signal))
                if self._signal.code != _READY:
                    return
                call, self._call = self._call, None
                try:
                    result = call.result()
                finally:
                    call.free()
            wanted = steps.send(result)
            if not isinstance(wanted, Call):
                if wanted:  # only steps that no other thread advances may pause
                    self._loop.call_later(wanted, self.advance)
                return
            self._call = wanted
        self._ring()
