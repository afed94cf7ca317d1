"""Which of a folder's safetensors files are the model, once."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from p2p.errors import P2PError
from p2p.shards.files import MIB, as_utf8, is_inside, parse_object
from p2p.shards.store import Store

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_INDEX_BYTES = 128 * MIB

_NUMBERED = re.compile(r"(.+)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
# Mistral's own copy of the same weights, and an adapter that was merged into them.
_SECOND_COPY = ("consolidated", "adapter_model")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class WeightFiles(NamedTuple):
    names: list[str]
    promised: dict[str, str]  # the file of each tensor, where an index gives it


def find_weight_files(store: Store) -> WeightFiles:
    if INDEX not in store.sizes:
        return WeightFiles(_without_index(store), {})
    promised = _read_index(store)
    files = sorted(set(promised.values()))
    missing = [file for file in files if file not in store.sizes]
    if not missing:
        return WeightFiles(files, promised)
    # A converter that writes other files often leaves the old index behind.
    others = [name for name in _safetensors(store) if not name.startswith(_SECOND_COPY)]
    if missing == files and any(name == SINGLE or _NUMBERED.fullmatch(name) for name in others):
        return WeightFiles(_without_index(store), {})
    fix = f", or delete the index if the weights are {', '.join(others[:8])}"
    raise P2PError(
        f"{store.where(missing[0])} is missing, though {INDEX} lists it. "
        f"Copy or download it again{fix if others and missing == files else ''}."
    )


def misleads_vllm(store: Store, files: Iterable[str]) -> bool:
    """Whether vLLM, which trusts an index and else takes every file, would read other weights."""
    if INDEX in store.sizes:
        return set(_read_index(store).values()) != set(files)
    return any(not name.startswith("consolidated") for name in {*_safetensors(store)} - {*files})


def _safetensors(store: Store) -> list[str]:
    return [name for name in store.sizes if re.fullmatch(r"[^/]+\.safetensors", name)]


def _without_index(store: Store) -> list[str]:
    if SINGLE in store.sizes:
        return [SINGLE]
    if not (files := _safetensors(store)):
        raise P2PError(f"{store.name} {_without_safetensors(store.sizes)}")
    files = [name for name in files if not name.startswith(_SECOND_COPY)] or files
    sets: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for found in filter(None, map(_NUMBERED.fullmatch, files)):
        sets[found[1], int(found[3])][int(found[2])] = found[0]
    for (stem, count), held in sets.items():
        if len(held) < count:
            absent = next(number for number in range(1, count + 1) if number not in held)
            raise P2PError(
                f"{store.name} has {min(held.values())}, but not file {absent} of those {count}. "
                f"Copy or download it again, or move away the {stem} files that do not belong."
            )
    return files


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
    return "has no .safetensors files. Copy or download the model's weights too."
