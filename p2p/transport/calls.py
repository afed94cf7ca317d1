"""Calls iroh through its C interface. This is the only user of iroh's private names.

iroh's generated Python copies outgoing data byte by byte. It also gives up the GIL about ten
times in a call, and beside a busy thread each time costs a switch interval. Here a call copies
its data in one go and keeps the GIL, unless it is a long write.

iroh's thread runs a future's callback with the connection locked. A Python callback would wait
there for the GIL, and deadlock with these calls: never await a generated method of a connection
that is used from here, or of its streams.
"""

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import iroh
from iroh import iroh_ffi as ffi

T = TypeVar("T")

# iroh copies a write once more, a byte at a time. From this size on, other threads run meanwhile.
LONG_WRITE_BYTES = 64 * 1024

_LENGTH = struct.Struct(">i")
_WRITABLE = 0x200
_library = ctypes.PyDLL(ffi._UniffiLib._name)
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Call:
    """A Rust future. Whoever holds it must `free` it, once."""

    def __init__(self, result: str, handle: int) -> None:
        self._result, self._handle = result, handle

    def poll(self, callback: int, argument: int) -> None:
        """`callback(argument, code)` is in C, and comes once: 0 if ready, 1 to poll again."""
        continuation = ffi._UNIFFI_RUST_FUTURE_CONTINUATION_CALLBACK(callback)
        self._function("poll")(self._handle, continuation, argument)

    def result(self) -> Any:
        return _checked(self._function("complete"), self._handle)

    def free(self) -> None:
        self._function("free")(self._handle)

    def _function(self, verb: str) -> Any:
        return _function(f"ffi_iroh_ffi_rust_future_{verb}_{self._result}")


# The body of a Job. It yields a call to wait for, a pause in seconds, or None to wait for a nudge.
Steps = Generator[Call | float | None, Any, T]


def open_stream(connection: iroh.Connection) -> Steps[iroh.SendStream]:
    handle = yield _start("u64", connection, "open_uni")
    return ffi._UniffiFfiConverterTypeSendStream.lift(handle)


def accept_stream(connection: iroh.Connection) -> Steps[iroh.RecvStream]:
    handle = yield _start("u64", connection, "accept_uni")
    return ffi._UniffiFfiConverterTypeRecvStream.lift(handle)


def set_priority(stream: iroh.SendStream, priority: int) -> Steps[None]:
    yield _start("void", stream, "set_priority", priority)


def write(stream: iroh.SendStream, queue: deque[memoryview], size: int) -> Steps[None]:
    """Write the first `size` bytes in the queue, and take them from it."""
    function, handle = _method(stream, "write_all")
    if size >= LONG_WRITE_BYTES:
        function = ffi._UniffiLib.uniffi_iroh_ffi_fn_method_sendstream_write_all
    yield Call("void", function(handle, _gathered(queue, size)))


def read(stream: iroh.RecvStream, limit: int, use: Callable[[memoryview], T]) -> Steps[T]:
    """Wait for up to `limit` bytes, or none at the end. They are iroh's: `use` must copy them."""
    buffer = yield _start("rust_buffer", stream, "read", limit)
    return _used(buffer, use)


def read_datagram(connection: iroh.Connection) -> Steps[bytes]:
    buffer = yield _start("rust_buffer", connection, "read_datagram")
    return _used(buffer, bytes)


def send_datagram(connection: iroh.Connection, data: bytes) -> None:
    buffer = _gathered(deque([memoryview(data)]), len(data))
    _checked(*_method(connection, "send_datagram"), buffer)


def paths(connection: iroh.Connection) -> list[iroh.PathSnapshot]:
    return _ask(connection, "paths", ffi._UniffiFfiConverterSequenceTypePathSnapshot)


def stats(connection: iroh.Connection) -> iroh.ConnectionStats:
    return _ask(connection, "stats", ffi._UniffiFfiConverterTypeConnectionStats)


@functools.cache
def _function(name: str) -> Any:
    function, declared = getattr(_library, name), getattr(ffi._UniffiLib, name)
    function.argtypes, function.restype = declared.argtypes, declared.restype
    return function


def _checked(function: Any, *arguments: Any) -> Any:
    status = ffi._UniffiRustCallStatus()
    result = function(*arguments, status)
    if status.code:
        ffi._uniffi_check_call_status(ffi._UniffiFfiConverterTypeIrohError__as_error, status)
    return result


def _method(owner: Any, name: str) -> tuple[Any, int]:
    """The function, and a handle of its owner for it to consume."""
    kind = type(owner).__name__.lower()
    handle = _checked(_function(f"uniffi_iroh_ffi_fn_clone_{kind}"), owner._handle)
    return _function(f"uniffi_iroh_ffi_fn_method_{kind}_{name}"), handle


def _start(result: str, owner: Any, name: str, *arguments: Any) -> Call:
    function, handle = _method(owner, name)
    return Call(result, function(handle, *arguments))


def _ask(owner: Any, name: str, converter: Any) -> Any:
    buffer = _checked(*_method(owner, name))
    try:
        return converter.read(ffi._UniffiRustBufferStream.from_rust_buffer(buffer))
    finally:
        _release(buffer)


def _gathered(queue: deque[memoryview], size: int) -> Any:
    buffer = _checked(_function("ffi_iroh_ffi_rustbuffer_alloc"), _LENGTH.size + size)
    room = _view_of(buffer.data, buffer.len, _WRITABLE)
    _LENGTH.pack_into(room, 0, size)
    room = room[_LENGTH.size :]
    while room:
        part = queue.popleft()
        if len(part) > len(room):
            queue.appendleft(part[len(room) :])
            part = part[: len(room)]
        room[: len(part)] = part
        room = room[len(part) :]
    return buffer


def _used(buffer: Any, use: Callable[[memoryview], T]) -> T:
    try:
        return use(_view_of(buffer.data, buffer.len, _WRITABLE)[_LENGTH.size :])
    finally:
        _release(buffer)


def _release(buffer: Any) -> None:
    _checked(_function("ffi_iroh_ffi_rustbuffer_free"), buffer)
