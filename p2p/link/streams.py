"""Reads and writes iroh streams through the library's C interface.

iroh's generated Python copies outgoing data byte by byte. It also gives up the GIL about ten
times in a call, and beside a busy thread each time costs a switch interval. Here a call copies
its data in one go and gives up the GIL once. This is the only user of iroh's private names.
"""

import asyncio
import ctypes
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import iroh
from iroh import iroh_ffi as ffi

WRITE_BYTES = 256 * 1024
_LENGTH = struct.Struct(">i")

# iroh's thread waits for the GIL while it holds a connection's lock, so a call that may need
# that lock has to give up the GIL. The others keep it.
_releasing = ffi._UniffiLib
_holding = ctypes.PyDLL(_releasing._name)


def _holding_gil(name: str) -> Any:
    function, declared = getattr(_holding, name), getattr(_releasing, name)
    function.argtypes, function.restype = declared.argtypes, declared.restype
    return function


_allocate = _holding_gil("ffi_iroh_ffi_rustbuffer_alloc")
_deallocate = _holding_gil("ffi_iroh_ffi_rustbuffer_free")
_clone_sender = _holding_gil("uniffi_iroh_ffi_fn_clone_sendstream")
_clone_receiver = _holding_gil("uniffi_iroh_ffi_fn_clone_recvstream")
_start_write = _holding_gil("uniffi_iroh_ffi_fn_method_sendstream_write_all")
_start_read = _holding_gil("uniffi_iroh_ffi_fn_method_recvstream_read")
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def _view(buffer: Any) -> memoryview:
    return _view_of(buffer.data, buffer.len, _WRITABLE)


def _checked(function: Any, argument: Any) -> Any:
    status = ffi._UniffiRustCallStatus()
    result = function(argument, status)
    if status.code:
        ffi._uniffi_check_call_status(ffi._UniffiFfiConverterTypeIrohError__as_error, status)
    return result


class _Calls:
    """Drives Rust futures of one result type, one after another."""

    def __init__(self, result: str, wake: Callable[[], object]) -> None:
        prefix = "ffi_iroh_ffi_rust_future"
        self._poll = getattr(_releasing, f"{prefix}_poll_{result}")
        self._abandon = getattr(_releasing, f"{prefix}_free_{result}")
        self._complete = _holding_gil(f"{prefix}_complete_{result}")
        self._free = _holding_gil(f"{prefix}_free_{result}")
        self.wake = wake
        self.ready = False
        self.future: int | None = None

    def poll(self) -> bool:
        """Whether the result is there. If not, some thread calls `wake` when to poll again."""
        self.ready = False
        _polled[id(self)] = self
        self._poll(self.future, _on_polled, id(self))
        return self.ready

    def result(self) -> Any:
        future, self.future = self.future, None
        try:
            return _checked(self._complete, future)
        finally:
            self._free(future)

    def abandon(self) -> None:
        future, self.future = self.future, None
        if future is not None:
            self._abandon(future)


_polled: dict[int, _Calls] = {}


@ffi._UNIFFI_RUST_FUTURE_CONTINUATION_CALLBACK
def _on_polled(key: int, code: int) -> None:
    calls = _polled.pop(key)
    if code == ffi._UNIFFI_RUST_FUTURE_POLL_READY:
        calls.ready = True
    else:
        calls.wake()


class Reader:
    """The receiving end of a stream, for one task of the event loop."""

    def __init__(self, stream: iroh.RecvStream) -> None:
        loop = asyncio.get_running_loop()
        self._stream = stream
        self._woken = woken = asyncio.Event()
        self._calls = _Calls("rust_buffer", lambda: loop.call_soon_threadsafe(woken.set))

    async def wait(self, limit: int) -> None:
        """Wait for up to `limit` bytes, which `take` must then fetch."""
        self._calls.future = _start_read(_checked(_clone_receiver, self._stream._handle), limit)
        try:
            while not self._calls.poll():
                await self._woken.wait()
                self._woken.clear()
        except BaseException:
            self._calls.abandon()
            raise

    @contextmanager
    def take(self) -> Iterator[memoryview]:
        """The bytes, empty at the end of the stream. They are iroh's: copy them in the block."""
        buffer = self._calls.result()
        try:
            yield _view(buffer)[_LENGTH.size :]
        finally:
            _checked(_deallocate, buffer)


class Writer:
    """The sending end of a stream, for any thread.

    On an idle stream the caller hands the first bytes to iroh itself, which saves waking the
    event loop. The loop sends whatever has to wait. A broken stream drops its data: whoever
    reads from the connection reports why.
    """

    def __init__(self, stream: iroh.SendStream) -> None:
        self._loop = asyncio.get_running_loop()
        self._stream: iroh.SendStream | None = stream
        self._calls = _Calls("void", self._resume_soon)
        self._lock = threading.Lock()
        self._queue: deque[memoryview] = deque()
        self._idle = True
        self.accepted_bytes = 0
        self.written_bytes = 0

    def write(self, parts: Iterable[memoryview]) -> None:
        with self._lock:
            if not self._stream:
                return
            for part in parts:
                self._queue.append(part)
                self.accepted_bytes += len(part)
            if self._idle:
                self._advance()

    async def drain(self) -> None:
        while self._stream and not self._idle:
            await asyncio.sleep(0.005)

    def close(self) -> None:
        with self._lock:
            self._stream = None
            self._queue.clear()
            self._calls.abandon()

    def _resume_soon(self) -> None:
        self._loop.call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        with self._lock:
            if self._stream:
                self._advance()

    def _advance(self) -> None:
        self._idle = False
        if self._calls.future is None:
            self._start()
        if not self._calls.poll():
            return
        try:
            self._calls.result()
        except iroh.IrohError:
            self._stream = None
            self._queue.clear()
        if self._queue:
            self._resume_soon()
        else:
            self._idle = True

    def _start(self) -> None:
        assert self._stream
        size = min(self.accepted_bytes - self.written_bytes, WRITE_BYTES)
        buffer = _checked(_allocate, _LENGTH.size + size)
        room = _view(buffer)
        _LENGTH.pack_into(room, 0, size)
        room = room[_LENGTH.size :]
        while self._queue and len(self._queue[0]) <= len(room):
            part = self._queue.popleft()
            room[: len(part)] = part
            room = room[len(part) :]
        if room:
            room[:] = self._queue[0][: len(room)]
            self._queue[0] = self._queue[0][len(room) :]
        self.written_bytes += size
        self._calls.future = _start_write(_checked(_clone_sender, self._stream._handle), buffer)
