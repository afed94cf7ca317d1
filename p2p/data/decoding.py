"""From a path to text, however the file was saved."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import BinaryIO

from p2p.errors import P2PError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20

_EXPORT = 'Export it as JSON Lines with a "prompt" key, or as text with one prompt a line.'
_OTHER_SUFFIXES = {".csv", ".tsv", ".yaml", ".yml", ".toml", ".xml", ".html"}
_OTHER_STARTS = {
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): (
        "is compressed. Unpack it, or pipe it in with --prompt-file -."
    ),
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): f"is an archive or an office document. {_EXPORT}",
    (b"PAR1\x15", b"ARROW1\0"): f"is a Parquet or Arrow table. {_EXPORT}",
    (b"{\\rtf", b"%PDF-"): f"is a formatted document. {_EXPORT}",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


def read_text(path: str, name: str) -> str:
    """The text at `path` ("-" is standard input), with "\\n" ending its lines."""
    try:
        if path != "-":
            with Path(path).expanduser().open("rb") as file:
                _refuse_suffix(path, name)
                data = _read_bytes(file, name)
        elif sys.stdin is None:
            raise P2PError("standard input is closed. Pipe the prompts in, or name a file.")
        else:
            data = _read_bytes(sys.stdin.buffer, name)
    except OSError as error:
        raise P2PError(f"cannot read the prompt file {name}: {error.strerror}.") from None
    return decode(data, name)


def _refuse_suffix(path: str, name: str) -> None:
    suffix = Path(path).suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise P2PError(f"{name} is {suffix[1:].upper()}, which is not a prompt format. {_EXPORT}")


def _read_bytes(file: BinaryIO, name: str) -> bytearray:
    if file.isatty():
        log.warning("Type the prompts, one a line, then press Ctrl-D.")
    data = bytearray()
    size = os.fstat(file.fileno()).st_size  # 0 for a pipe
    ended = False
    while max(size, len(data)) <= MAX_FILE_BYTES:
        if ended:
            return data
        chunk = file.read(_CHUNK_BYTES)
        data += chunk
        # A terminal reports its end of input only once, so a short read is the last.
        ended = len(chunk) < _CHUNK_BYTES
    raise P2PError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB. Split it into runs.")


def decode(data: bytearray, name: str) -> str:
    for starts, problem in _OTHER_STARTS.items():
        if data.startswith(starts):
            raise P2PError(f"{name} {problem}")
    # Finds UTF-16 and UTF-32 by their byte order mark, or by the zeros of the first characters.
    encoding = json.detect_encoding(bytes(data[:4])).removesuffix("-sig")
    try:
        text = _unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise P2PError(
            f"{name} line {line}: the byte 0x{data[error.start]:02x} is not "
            f"{encoding.upper()} text. Save the file as UTF-8."
        ) from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise P2PError(f"{name} line {line}: a NUL byte, which is not text. Save it as UTF-8.")
    # Windows' `copy a+b` ends a file with Ctrl-Z.
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
