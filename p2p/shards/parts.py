"""A whole model as small files that any cut is made of, none with tensors of two layers."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from blake3 import blake3

from p2p.files import write_whole
from p2p.shards.checkpoint import Checkpoint
from p2p.shards.files import MIB, progress
from p2p.shards.headers import BITS, Tensor, encode_header
from p2p.shards.store import Cache, Store
from p2p.shards.write import FILES_AT_ONCE, WeightFile, in_portions

# Wrong bytes show only at a part's end. One tensor may be larger.
PART_BYTES = 256 * MIB
# What building the layers takes. Tokenizers and chat templates are not among them.
_CONFIGS = re.compile(r"(?!tokenizer)(\w+_)?config\.json|params\.json")


@dataclass(frozen=True)
class Source:
    """Where a part's bytes are."""

    store: Store
    file: WeightFile
    layers: tuple[int, ...]  # a stage with any of these needs it; every stage, if there are none

    @property
    def is_here(self) -> bool:
        return all(map(self.store.is_here, {tensor.file for tensor in self.file.tensors}))

    def stream(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        return self.file.stream(self.store, start, stop)


def weight_parts(checkpoint: Checkpoint) -> list[Source]:
    """The same on any machine that reads the same checkpoint."""
    layout, last = checkpoint.layout, checkpoint.config.num_layers - 1
    needed: dict[Tensor, tuple[int, ...]] = dict.fromkeys(layout.everywhere, ())
    for number, tensors in [(0, layout.first), (last, layout.last), *enumerate(layout.layers)]:
        for tensor in tensors:
            needed[tensor] = (*needed.get(tensor, ()), number)
    groups: dict[tuple[tuple[int, ...], bool], list[Tensor]] = defaultdict(list)
    first = set(layout.first)
    for tensor, layers in needed.items():
        groups[layers, tensor in first].append(tensor)

    parts: list[Source] = []
    for (layers, is_first), tensors in sorted(groups.items()):
        # Wider types go first, so that every tensor starts at a multiple of its element's size.
        tensors.sort(key=lambda tensor: (-BITS[tensor.dtype], tensor.file, tensor.start))
        for some in in_portions(tensors, PART_BYTES):
            name = f"{'embeddings' if is_first else 'part'}-{len(parts):05}.safetensors"
            header = encode_header(some, checkpoint.metadata[some[0].file])
            parts.append(Source(checkpoint.store, WeightFile(name, header, some), layers))
    return parts


def config_parts(checkpoint: Checkpoint, with_code: bool) -> list[Source]:
    return [
        Source(checkpoint.store, WeightFile(name, checkpoint.read_side_file(name), []), ())
        for name in checkpoint.side_files
        if _CONFIGS.fullmatch(name) or (with_code and name.endswith(".py"))
    ]


def whole_file(store: Store, file: str, name: str, layers: tuple[int, ...]) -> Source:
    size = store.sizes[file]
    return Source(
        store, WeightFile(name, b"", [Tensor(file, "U8", (size,), file, 0, size)]), layers
    )


def hashes(sources: list[Source], cache: Cache) -> list[str | None]:
    """None for a part that is not on this machine. A file is read again only if it was touched."""

    def hash_of(source: Source) -> str | None:
        if not source.is_here:
            return None
        paths = sorted({source.store.folder / tensor.file for tensor in source.file.tensors})
        states = [
            (p.resolve(), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths
        ]
        key = hashlib.sha256(repr(states).encode() + source.file.header).hexdigest()[:32]
        note = cache.own / "hashed-v1" / key
        with suppress(OSError):
            if len(known := note.read_text(errors="replace")) == 64:
                bar.update(source.file.size)
                return known
        digest = blake3()
        for chunk in source.stream():
            digest.update(chunk)
            bar.update(len(chunk))
        with suppress(OSError):  # a read-only cache costs time, not correctness
            write_whole(note, digest.hexdigest().encode())
        return digest.hexdigest()

    total = sum(source.file.size for source in sources if source.is_here)
    with progress("hashing the model", total) as bar, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return list(pool.map(hash_of, sources))
