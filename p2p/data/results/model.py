"""The origin of a model's answers: its weights, the files beside them, and its options."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from itertools import chain
from operator import xor
from pathlib import Path
from typing import Any

from blake3 import blake3
from tqdm import tqdm

from p2p import files
from p2p.data.results import options
from p2p.data.results.origin import ABSENT, Origin, digest
from p2p.errors import P2PError
from p2p.shards import side_files
from p2p.shards.adapters import read_adapters
from p2p.shards.checkpoint import read_checkpoint
from p2p.shards.files import MIB, as_utf8, disk_errors, parse_object, progress
from p2p.shards.manifest import WEIGHT_FILE, find_manifest
from p2p.shards.naming import open_store
from p2p.shards.store import Cache, Store, open_folder

_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_ABOUT_SAVING = ("transformers_version", "_name_or_path", "name_or_path", "_commit_hash")
_BESIDE_WEIGHTS = {
    **{name: re.escape(name) for name in _CONFIGS},
    "chat template": r"chat_template\.(jinja|json)|additional_chat_templates/.*",
    "tokenizer": r"tokenizer\.json",
}
# Of the files that an option or a command names, those that a server reads and does not write.
_READ = re.compile(r".*\.(jinja2?|j2|tmpl|json|ya?ml|toml|sh|py|gguf|safetensors|bin|pth?)")
_LARGE_BYTES = 64 * MIB
_NOT_SETTINGS = ("model", "revision", "config")


@disk_errors()
def of_pipeline(settings: Mapping[str, Any], every_byte: bool = True) -> Origin:
    """`settings` has a stage's settings and any other options, each under its flag's name."""
    given = options.spelt({**settings.get("engine_args", {}), **settings})
    given.pop("engine-args", None)
    cache = Cache.at(given.get("download-dir"))
    revision = None if given.get("revision") is None else str(given["revision"])
    store = open_store(str(given["model"]), revision, cache, "shard_0")
    chosen = options.deciding({k: v for k, v in given.items() if k not in _NOT_SETTINGS})
    facts = _beside_weights(store) | _weights(store, cache, every_byte)
    named = given.get("lora-modules")  # A Hub name says nothing of its adapter's content.
    for adapter in (
        read_adapters(tuple(named), given.get("download-dir")) if type(named) is list else ()
    ):
        facts[f"adapter {adapter.name}"] = adapter.digest
    return Origin(facts | named_files(chosen), options.recorded(chosen))


def of_another_server(model: str, revision: str | None, uses_this_cache: bool) -> dict[str, str]:
    """As much as can be seen here of a model that it may load. Nothing is downloaded."""
    folder, cache = Path(model).expanduser(), Cache.at(None)
    with suppress(P2PError, OSError, ValueError):
        if uses_this_cache and not folder.exists():
            from huggingface_hub import try_to_load_from_cache

            found = try_to_load_from_cache(model, "config.json", cache.hub, revision)
            folder = Path(found).parent if isinstance(found, str) else folder
        if not (model and folder.is_dir()):
            return {}
        store = open_store(str(folder), None, cache, "shard_0")
        with suppress(P2PError):
            return _beside_weights(store) | _weights(store, cache, every_byte=True)
        return {"model's files": _files(folder, _read_in(folder), cache)}
    return {}


def named_files(given: Mapping[str, Any]) -> dict[str, str]:
    """The content of templates, scripts, tokenizers and adapters that these options name."""
    facts, cache = {}, Cache.at(None)
    for name, value in given.items():
        for word in value if isinstance(value, list) else [value]:
            if name == "stop" or not isinstance(word, str):
                continue
            with suppress(P2PError, OSError, ValueError, RuntimeError):
                path = Path(word.rpartition("=")[2] or "\0").expanduser()
                if path.is_dir() and re.search("tokenizer|config|lora", name):
                    facts[f"folder {path}"] = _files(path, _read_in(path), cache)
                elif path.is_file() and ("template" in name or _READ.fullmatch(path.name)):
                    facts[f"file {path}"] = _files(path.parent, [path.name], cache)
    return facts


def _beside_weights(store: Store) -> dict[str, str]:
    kinds = {
        kind: [name for name in store.sizes if re.fullmatch(pattern, name)]
        for kind, pattern in _BESIDE_WEIGHTS.items()
    }
    # A cache may hold only some of a commit's files, and the commit stands for the rest.
    if not store.revision:
        named = set(chain(*kinds.values()))
        kinds["code or other tokenizer files#"] = [
            name
            for name in side_files.find_side_files(store, store.sizes)
            if name not in named and not side_files.FOR_READERS.fullmatch(name)
        ]
    return {
        f"model's {kind}": digest({n: _content(store, n) for n in names}) if names else ABSENT
        for kind, names in kinds.items()
    }


def _content(store: Store, name: str) -> Any:
    data = store.read_whole(name, side_files.MAX_BYTES)
    if name in _CONFIGS:
        config = parse_object(data, store.where(name))
        return {key: value for key, value in config.items() if key not in _ABOUT_SAVING}
    return blake3(as_utf8(data) if name.endswith(".json") else data).hexdigest()


def _weights(store: Store, cache: Cache, every_byte: bool) -> dict[str, str]:
    """A sample that any cut of them shares, and the surest sign of the rest that there is here."""
    if manifest := find_manifest(store):
        facts, commit = {"model's weights": manifest.fingerprint}, manifest.revision
        sampled = manifest.digest
        beside = store.folder.parent.glob("shard_*") if store.folder.name == "shard_0" else ()
        for shard in [store, *(open_folder(path) for path in beside if path.is_dir())]:
            with suppress(P2PError):  # Its own stage says what is wrong with it.
                if own := find_manifest(shard):
                    hashes = [v.blake3 for k, v in own.files.items() if WEIGHT_FILE.fullmatch(k)]
                    facts[f"model's weights#shard {own.index} of {own.split}"] = digest(hashes)
    else:
        checkpoint = read_checkpoint(store, to_cut=False)
        facts, commit = {"model's weights": checkpoint.fingerprint}, store.revision
        sampled = None if commit else checkpoint.digest
        if every_byte and not commit:
            spans = [(t.file, t.name, t.start, t.size) for t in checkpoint.tensors]
            facts["model's weights#every byte"] = _hashed(store, spans, cache)
    known = {"model's weights#every tensor": sampled, "model's --revision#": commit}
    return facts | {name: value for name, value in known.items() if value}


def _read_in(folder: Path) -> list[str]:
    return sorted(filter(_READ.fullmatch, open_folder(folder).sizes))


def _files(folder: Path, names: list[str], cache: Cache) -> str:
    spans = [(name, name, 0, (folder / name).stat().st_size) for name in names]
    return _hashed(Store(str(folder), folder, {}, None), spans, cache)


def _hashed(store: Store, spans: list[tuple[str, str, int, int]], cache: Cache) -> str:
    """Of named spans of files, however they are spread. They are read again only once touched."""
    paths = sorted({(store.folder / file).resolve() for file, *_ in spans})
    stamps = [(path, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in paths]
    kept = cache.own / "digests-v1" / digest([stamps, spans])
    with suppress(OSError):
        return kept.read_text("ascii")

    def of_span(span: tuple[str, str, int, int]) -> int:
        file, name, start, size = span
        hasher = blake3(name.encode())
        for chunk in store.stream(file, start, size):
            hasher.update(chunk)
            bar.update(len(chunk))
        return int.from_bytes(hasher.digest(8))

    pool, total = ThreadPoolExecutor(8), sum(size for *_, size in spans)
    try:
        with _progress(store, total) as bar:
            found = f"{reduce(xor, pool.map(of_span, spans), 0):016x}"
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if total >= _LARGE_BYTES:
        with suppress(OSError):  # A read-only cache costs only time.
            files.write_whole(kept, found.encode())
    return found


def _progress(store: Store, total: int) -> tqdm:
    return progress(f"hashing {store.name}", total) if total >= _LARGE_BYTES else tqdm(disable=True)
