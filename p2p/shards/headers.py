"""The safetensors format: 8 bytes of length, a JSON header, then the tensors back to back."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, NoReturn

import msgspec

from p2p.errors import P2PError
from p2p.shards.files import MIB, size_text
from p2p.shards.store import Store

MAX_HEADER_BYTES = 32 * MIB

BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Count, _Count]


class Tensor(msgspec.Struct, frozen=True, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int  # from the start of the file
    size: int


class Header(msgspec.Struct, frozen=True):
    tensors: list[Tensor]  # in the order of their bytes
    metadata: dict[str, str]


def read_header(store: Store, file: str) -> Header:
    """A file's tensors, checked to fill it exactly."""
    file_size = store.sizes[file]

    def refuse(reason: str) -> NoReturn:
        raise P2PError(f"{store.where(file)} {reason}. Copy or download it again.")

    if file_size < 8:
        refuse(f"is truncated: it has {file_size} bytes")
    lead = store.read(file, 0, 8)
    if lead == b"version ":
        raise P2PError(f"{store.where(file)} is a Git LFS pointer. Run `git lfs pull` there.")
    length = int.from_bytes(lead, "little")
    if length > MAX_HEADER_BYTES:
        refuse(f"is not a safetensors file, or its header is over {size_text(MAX_HEADER_BYTES)}")
    if 8 + length > file_size:
        refuse("is truncated inside its header")

    tensors, name = [], "the list of tensors"
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # shared, as large MoE models repeat them
    try:
        entries = msgspec.json.decode(store.read(file, 8, length), type=dict[str, msgspec.Raw])
        notes = entries.pop(name := "__metadata__", b"null")
        metadata = msgspec.json.decode(notes, type=dict[str, str] | None) or {}
        decode = msgspec.json.Decoder(_Entry).decode
        for name, raw in entries.items():
            entry = decode(raw)
            start, stop = entry.data_offsets
            if entry.dtype not in BITS:
                refuse(f"gives {name!r} the unknown type {entry.dtype[:20]!r}")
            if math.prod(entry.shape) * BITS[entry.dtype] != (stop - start) * 8:
                refuse(f"gives {name!r} {stop - start} bytes, which does not fit its shape")
            dtype, shape = sys.intern(entry.dtype), shapes.setdefault(entry.shape, entry.shape)
            tensors.append(Tensor(name, dtype, shape, file, 8 + length + start, stop - start))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        refuse(f"has a broken header ({name[:200]}: {error})")

    tensors.sort(key=lambda tensor: (tensor.start, tensor.size))
    end = 8 + length
    for tensor in tensors:
        if tensor.start != end:
            refuse(f"has a broken header: {tensor.name!r} overlaps another tensor or follows a gap")
        end += tensor.size
    if end != file_size:
        fault = "is truncated" if file_size < end else "is too long"
        refuse(f"{fault}: it has {file_size} bytes and should have {end}")
    return Header(tensors, metadata)


def encode_header(tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of a file that holds these tensors in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for tensor in tensors:
        entries[tensor.name] = _Entry(tensor.dtype, tensor.shape, (end, end + tensor.size))
        end += tensor.size
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
