"""The modules with which Sentence Transformers makes one vector of a model's output."""

import msgspec

from p2p.errors import P2PError
from p2p.shards.files import MIB, as_utf8, is_inside, parse_object
from p2p.shards.store import Store

MODULES = "modules.json"
ONE_STAGE_ONLY = (
    "a pooling model, such as one for embeddings, runs on one stage only, and in no pool. For "
    "more devices, use --tensor-parallel-size or several replicas."
)
_LIMITS = "sentence_bert_config.json"
_FILES = {"Pooling": ("config.json",), "Dense": ("config.json", "model.safetensors")}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def module_files(store: Store) -> list[str]:
    if MODULES not in store.sizes:
        return []
    try:
        modules = msgspec.json.decode(as_utf8(store.read_whole(MODULES, MIB)), type=list[_Module])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise P2PError(f"{store.where(MODULES)} is not a list of modules ({error}).") from None
    return [f"{m.path}/{file}" for m in modules for file in _FILES.get(m.type.split(".")[-1], ())]


def max_length(store: Store) -> int | None:
    """Of a text, in tokens. vLLM takes it over the config's."""
    if _LIMITS not in store.sizes:
        return None
    stated = parse_object(store.read_whole(_LIMITS, MIB), store.where(_LIMITS))
    return length if type(length := stated.get("max_seq_length")) is int else None


def is_embedder(store: Store) -> bool:
    """Refuses one that lacks a module, since vLLM would give other vectors and no error."""
    named = module_files(store)
    for name in named:
        if not (name in store.sizes or (is_inside(name) and store.is_here(name))):
            raise P2PError(
                f"{store.where(name[:200])} is missing, though {MODULES} needs it. Copy or "
                "download the whole model, with its folders."
            )
    return bool(named)
