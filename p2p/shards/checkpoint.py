"""A model in a store, known by its config and its headers alone."""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from p2p.errors import P2PError
from p2p.shards import side_files
from p2p.shards.config import Config, read_config
from p2p.shards.files import as_utf8
from p2p.shards.headers import Tensor, read_header
from p2p.shards.layout import Layout, UnknownLayout, find_layout, in_draft_head
from p2p.shards.store import Store
from p2p.shards.weight_files import INDEX, find_weight_files

MAX_TENSORS = 1_000_000

FINGERPRINT_SAMPLES = 96
DIGEST_SAMPLES = 4096
SAMPLE_BYTES = 512

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: Config
    tensors: list[Tensor]  # in the order of their files and bytes
    metadata: dict[str, dict[str, str]]  # by file
    layout: Layout

    @cached_property
    def side_files(self) -> list[str]:
        return side_files.find_side_files(self.store, self.store.sizes)

    def read_side_file(self, name: str) -> bytes:
        data = self.store.read_whole(name, side_files.MAX_BYTES)
        return as_utf8(data) if name.endswith(".json") else data

    def check_side_files(self) -> None:
        for name in self.side_files:
            self.store.check_size(name, side_files.MAX_BYTES)

    def without_draft_head(self) -> "Checkpoint":
        """The same model, none of whose stages holds its MTP head."""
        if not (unused := {t for t in self.layout.last if in_draft_head(t.name, self.layout)}):
            return self
        used = [tensor for tensor in self.tensors if tensor not in unused]
        return replace(self, layout=find_layout(used, self.config, self.store.name))

    @cached_property
    def dtype(self) -> str:
        """The config's word for it, or else the type of most floating-point bytes."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            if tensor.dtype in _FLOATS:
                sizes[_FLOATS[tensor.dtype]] += tensor.size
        return self.config.dtype or max(sizes, key=sizes.__getitem__, default="float32")

    @cached_property
    def fingerprint(self) -> str:
        return self.fingerprint_of(self.tensors)

    def fingerprint_of(self, tensors: Sequence[Tensor]) -> str:
        return _sampled(tensors, FINGERPRINT_SAMPLES, self.store.read)

    @cached_property
    def digest(self) -> str | None:
        return self.digest_of(self.tensors)

    def digest_of(self, tensors: Sequence[Tensor]) -> str | None:
        """A fingerprint that also sees a fine-tune of the head, or of one layer.

        None if the samples are on a Hub that is out of reach.
        """
        if len(tensors) <= FINGERPRINT_SAMPLES:
            return self.fingerprint_of(tensors)
        store, key = self.store, f"digest of {len(tensors)} tensors"
        if known := store.recall(key):
            return known.decode()
        if not all(map(store.can_read, {tensor.file for tensor in tensors})):
            return None
        digest = _sampled(tensors, DIGEST_SAMPLES, lambda *part: b"".join(store.stream(*part)))
        store.remember(key, digest.encode())
        return digest


def _sampled(
    tensors: Sequence[Tensor], samples: int, read: Callable[[str, int, int], bytes]
) -> str:
    """A hash of these tensors' names, types and shapes, and of samples of their bytes.

    It does not depend on how the tensors are spread over files. Stages compare it with the
    one in a manifest, so a change here needs a new manifest version.
    """
    digest = hashlib.sha256()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        digest.update(msgspec.json.encode((tensor.name, tensor.dtype, tensor.shape)))

    def order(tensor: Tensor) -> tuple[bool, bytes]:
        # Experts come last, or they would crowd out the attention that adapters tune.
        is_expert = len(re.findall(r"\.\d+(?=\.)", tensor.name)) > 1
        return is_expert, hashlib.sha256(tensor.name.encode()).digest()

    def sample(tensor: Tensor) -> bytes:
        size = min(tensor.size, SAMPLE_BYTES)
        return read(tensor.file, tensor.start + (tensor.size - size) // 2, size)

    with ThreadPoolExecutor(8) as pool:
        for data in pool.map(sample, heapq.nsmallest(samples, tensors, key=order)):
            digest.update(data)
    return digest.hexdigest()[:32]


def read_checkpoint(store: Store, *, to_cut: bool = True) -> Checkpoint:
    """Unless it is `to_cut`, a model need not have layers that can be told apart."""
    config = read_config(store)
    files, promised = find_weight_files(store)
    tensors: dict[str, Tensor] = {}
    metadata = {}
    with ThreadPoolExecutor(4) as pool:
        for file, header in zip(
            files, pool.map(lambda f: read_header(store, f), files), strict=True
        ):
            metadata[file] = header.metadata
            for tensor in header.tensors:
                if promised.get(tensor.name, file) != file:
                    continue
                if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise P2PError(
                        f"{store.name} has {tensor.name!r} in both {other.file} and {file}. "
                        "Move the file that does not belong out of the folder."
                    )
            if len(tensors) > MAX_TENSORS:
                raise P2PError(f"{store.name} has over {MAX_TENSORS} tensors, which is the limit.")
    for name, file in promised.items():
        if name not in tensors:
            raise P2PError(
                f"{store.where(file)} lacks the tensor {name!r}, which {INDEX} places there. "
                "Copy or download the model again."
            )
    listed = list(tensors.values())
    try:
        layout = find_layout(listed, config, store.name)
    except UnknownLayout:
        if to_cut:
            raise
        layout = Layout("", [[] for _ in range(config.num_layers)], [], [], everywhere=listed)
    return Checkpoint(store, config, listed, metadata, layout)
