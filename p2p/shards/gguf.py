"""Refuses a GGUF file, with the name of the safetensors repo that it was made from.

vLLM reads GGUF only through a plugin that has kernels for CUDA alone, and wants the whole file.
"""

import re

from p2p.errors import P2PError
from p2p.shards.store import Store

HEAD_BYTES = 256 * 1024  # the general keys come before the tokenizer
# A quantizer's own record comes first. The base model may be the one before a fine-tune.
_KEYS = (
    "general.source.huggingface.repository",
    "general.source.repo_url",
    "general.source.url",
    "general.base_model.0.repo_url",
)
# After a key: the type of a string, its length, and the text.
_VALUE = rb"\x08\0\0\0(.)\0{7}"
_REPO = re.compile(rb"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)/?")


def check(store: Store) -> None:
    files = [name for name in store.sizes if name.endswith((".safetensors", ".gguf"))]
    if files and all(name.endswith(".gguf") for name in files):
        size = min(store.sizes[files[0]], HEAD_BYTES)
        raise refusal(store.name, store.read(files[0], 0, size) if size else b"")


def refusal(name: str, head: bytes) -> P2PError:
    advice = "the model's safetensors version"
    for key in _KEYS:
        found = re.search(re.escape(key.encode()) + _VALUE, head, re.DOTALL)
        if found and (repo := _REPO.fullmatch(head[found.end() :][: found[1][0]])):
            relation = "base model" if "base_model" in key else "source"
            advice = f"--model {repo[1].decode()}, which the file names as its {relation}"
            break
    return P2PError(
        f"{name} has only GGUF weights, which vLLM cannot load by stage. Use {advice}. "
        "An AWQ or GPTQ version is about as small."
    )
