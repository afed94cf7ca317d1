"""Which of a model's small files go with its weights.

Only known names do, since a model's folder may also hold training data, scripts and secrets.
"""

import re
from collections.abc import Collection, Iterator

from p2p.shards import pooling
from p2p.shards.files import MIB
from p2p.shards.store import TEMPLATES, Store

MAX_BYTES = 128 * MIB

FOR_READERS = re.compile(
    r"(?i:readme\.md|(licen[cs]e|notice|copying|use_policy)(\.(md|txt|rst))?)"
    r"|(?!.*KEY)([A-Z_]+[-_])?(LICEN[CS]E|NOTICE)S?([-_][A-Z][A-Za-z0-9-]*)?(\.(md|txt|[A-Z]\w+))?"
)
# These may have an `auto_map`, which names remote code.
_NAMES_CODE = re.compile(r"(tokenizer_|processor_|(video_)?preprocessor_)?config\.json")
_READ_BY_LOADERS = re.compile(
    rf"""
    {_NAMES_CODE.pattern}
    | (generation|audio_tokenizer|hf_quant|quant|quantize|quantization|torchao)_config\.json
    | chat_template\.(jinja|json) | {TEMPLATES}/[^/]+\.jinja
    | (tokenizer(\.[0-9.]+)?|special_tokens_map|added_tokens|vocab|emoji|tekken)\.json
    | (merges|vocab)\.txt | bpe\.codes | [^/]+\.tiktoken
    | (tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\w+)?
    | (modules|config_sentence_transformers|sentence_bert_config)\.json
    """,
    re.VERBOSE,
)
_MISTRAL = re.compile(r"tekken\.json|tokenizer\.model\.v\w+|consolidated.*\.safetensors")

_AUTO_MAP = re.compile(r'"auto_map"\s*:\s*\{([^{}]*)')
_CLASS = re.compile(r'"(\w[\w-]*)\.\w+"')
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+\.(?:(\w+)|[ \t]+import[ \t]+(\([^()]*|[\w, ]+))", re.MULTILINE
)
_QUOTED_FILE = re.compile(
    r"""["'/]([\w.-]{1,200}\.(?:json|txt|jinja|model|vocab|bpe|spm|codes))(?=["'])"""
)


def find_side_files(store: Store, among: Collection[str]) -> list[str]:
    """What Transformers and vLLM read, the remote code that it names, the card and the licence."""
    found = {n for n in among if _READ_BY_LOADERS.fullmatch(n) or FOR_READERS.fullmatch(n)}
    if "params.json" in among and any(map(_MISTRAL.fullmatch, among)):
        found.add("params.json")  # elsewhere the name is that of a training run's settings
    if pooling.MODULES in among:
        found |= {name for name in pooling.module_files(store) if name in among}
    unread = list(filter(_NAMES_CODE.fullmatch, found))
    while unread:
        if (file := unread.pop()) not in store.sizes:
            continue
        named = {name for name in _named_in(store, file) if name in among} - found
        found |= named
        unread += [name for name in named if name.endswith(".py")]
    return sorted(name for name in found if not name.endswith(".index.json"))


def _named_in(store: Store, file: str) -> Iterator[str]:
    """The modules that a config maps classes to; those that code imports, and its data files."""
    text = store.read_text(file, MAX_BYTES)
    if not file.endswith(".py"):
        for entries in _AUTO_MAP.findall(text):
            yield from (f"{module}.py" for module in _CLASS.findall(entries))
        return
    for module, listed in _RELATIVE_IMPORT.findall(text):
        yield from (f"{name}.py" for name in re.findall(r"\w+", module or listed))
    yield from _QUOTED_FILE.findall(text)
