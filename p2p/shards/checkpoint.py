"""A model in a store, known by its config and its headers alone."""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import msgspec

from p2p.errors import P2PError
from p2p.shards.config import Config, read_config
from p2p.shards.files import MIB, as_utf8, is_inside, parse_object
from p2p.shards.headers import Tensor, read_header
from p2p.shards.layout import Layout, UnknownLayout, find_layout
from p2p.shards.store import TEMPLATES, Store

INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 128 * MIB
MAX_SIDE_FILE_BYTES = 128 * MIB
MAX_TENSORS = 1_000_000

SAMPLES = 96
SAMPLE_BYTES = 512

# A list of what to take, since a training folder also holds optimizer states and logs.
_SIDE_FILE = re.compile(
    rf"({TEMPLATES}/)?("
    r"[^/]+\.(json|txt|jinja|py|md|model|tiktoken|vocab|bpe|spm|codes)"
    r"|(tokenizer\.model|licen[cs]e|notice|copying|use_policy)[^/]*)",
    re.IGNORECASE,
)
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: Config
    tensors: list[Tensor]  # in the order of their files and bytes
    metadata: dict[str, dict[str, str]]  # by file
    layout: Layout

    @property
    def side_files(self) -> list[str]:
        """The config, tokenizer, templates, licence and remote code."""
        names = filter(_SIDE_FILE.fullmatch, self.store.sizes)
        return [name for name in names if not name.endswith((".index.json", "trainer_state.json"))]

    def read_side_file(self, name: str) -> bytes:
        data = self.store.read_whole(name, MAX_SIDE_FILE_BYTES)
        return as_utf8(data) if name.endswith(".json") else data

    def check_side_files(self) -> None:
        for name in self.side_files:
            self.store.check_size(name, MAX_SIDE_FILE_BYTES)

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
        """A digest of these tensors' names, types and shapes, and of samples of their bytes.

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
            return self.store.read(tensor.file, tensor.start + (tensor.size - size) // 2, size)

        with ThreadPoolExecutor(8) as pool:
            for data in pool.map(sample, heapq.nsmallest(SAMPLES, tensors, key=order)):
                digest.update(data)
        return digest.hexdigest()[:32]


def read_checkpoint(store: Store, *, to_cut: bool = True) -> Checkpoint:
    """Unless it is `to_cut`, a model need not have layers that can be told apart."""
    config = read_config(store)
    files, promised = _weight_files(store)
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


def _weight_files(store: Store) -> tuple[list[str], dict[str, str]]:
    """The files of weights, and the file of each tensor where an index gives it."""
    if INDEX in store.sizes:
        promised = _read_index(store)
        files = sorted(set(promised.values()))
        missing = [file for file in files if file not in store.sizes]
        if not missing:
            return files, promised
        # Converters that merge the weights into one file often leave the old index behind.
        if missing != files or "model.safetensors" not in store.sizes:
            raise P2PError(
                f"{store.where(missing[0])} is missing, though {INDEX} lists it. "
                "Copy or download it again."
            )
    if "model.safetensors" in store.sizes:
        return ["model.safetensors"], {}
    files = [name for name in store.sizes if re.fullmatch(r"[^/]+\.safetensors", name)]
    if not files:
        raise P2PError(f"{store.name} {_without_safetensors(store.sizes)}")
    return files, {}


def _read_index(store: Store) -> dict[str, str]:
    where = store.where(INDEX)
    data = as_utf8(store.read_whole(INDEX, MAX_INDEX_BYTES))
    try:
        promised = msgspec.json.decode(data, type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        parse_object(data, where)  # names the line, if the fault is one of syntax
        raise P2PError(f"{where} is not an index of tensors ({error}). Copy it again.") from None
    if not promised:
        raise P2PError(f"{where} lists no tensors. Copy it again.")
    files = {file: file.removeprefix("./") for file in set(promised.values())}
    for file in files.values():
        if not is_inside(file):
            raise P2PError(f"{where} names {file[:200]!r}, which is not a file in its folder.")
    for name, file in promised.items():
        promised[name] = files[file]
    return promised


def _without_safetensors(names: Iterable[str]) -> str:
    suffixes = {name.rpartition(".")[2] for name in names}
    if suffixes & {"bin", "pt", "pth", "ckpt"}:
        return (
            "has only pickled weights, and reading those would run code. If you trust them, "
            "load the model in Transformers and save it with save_pretrained(), "
            "which writes safetensors."
        )
    if "gguf" in suffixes:
        return "has only GGUF weights. Use the model's safetensors version."
    return "has no .safetensors files. Copy or download the model's weights too."
