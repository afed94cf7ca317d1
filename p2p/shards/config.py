"""What a model's config.json says about its layers, in the spellings that models use."""

from dataclasses import dataclass, replace
from typing import Any

from p2p.errors import P2PError
from p2p.shards import gguf
from p2p.shards.files import MIB, parse_object
from p2p.shards.store import Store

MAX_CONFIG_BYTES = 16 * MIB
MAX_LAYERS = 512

_LAYER_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_TEXT_MODEL = ("text_config", "llm_config", "language_config", "thinker_config")


@dataclass(frozen=True)
class Config:
    whole: dict[str, Any]
    text: dict[str, Any]  # the language model's part of `whole`, which may be all of it
    layers_key: str
    num_layers: int

    def number(self, *keys: str) -> int | None:
        """The first of these settings that is a positive whole number."""
        values = (self.text.get(key) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    @property
    def dtype(self) -> str | None:
        values = (c.get(key) for c in (self.whole, self.text) for key in ("dtype", "torch_dtype"))
        return next((v.removeprefix("torch.") for v in values if isinstance(v, str)), None)

    @property
    def is_untied(self) -> bool:
        """True only where the config says so: left unsaid, it depends on the model's class."""
        said = {bool(c[k]) for c in (self.whole, self.text) if (k := "tie_word_embeddings") in c}
        return said == {False}

    def per_layer(self, *keys: str) -> list[str] | None:
        """The first of these settings that has one entry for each layer."""
        for key in keys:
            value = self.text.get(key)
            if isinstance(value, list | str) and len(value) == self.num_layers:
                return [str(entry) for entry in value]
        return None

    def of_layer(self, layer: int) -> "Config":
        """The settings of one layer, where layers differ. With no attention it has no KV heads."""
        own: dict[str, Any] = {}
        if isinstance(listed := self.text.get("per_layer_config"), dict):
            for key, value in listed.items():
                if key.lstrip("0") == str(layer).lstrip("0") and isinstance(value, dict):
                    own |= value
        blocks = self.text.get("block_configs")
        block = blocks[layer] if isinstance(blocks, list) and layer < len(blocks) else None
        if isinstance(block, dict) and isinstance(attention := block.get("attention"), dict):
            if attention.get("no_op") or attention.get("replace_with_linear"):
                own["num_key_value_heads"] = 0
            elif type(group := attention.get("n_heads_in_group")) is int and group > 0:
                own["num_key_value_heads"] = (self.number("num_attention_heads") or 0) // group
            elif heads := attention.get("num_key_value_heads"):
                own["num_key_value_heads"] = heads
        return replace(self, text=self.text | own) if own else self

    @property
    def attends(self) -> bool:
        return self.text.get("num_key_value_heads") != 0


def read_config(store: Store) -> Config:
    gguf.check(store)
    if "config.json" not in store.sizes:
        raise P2PError(
            f"{store.name} has no config.json. Give a model in the Transformers format, "
            "or a shard of one."
        )
    where = store.where("config.json")
    return parse_config(
        parse_object(store.read_whole("config.json", MAX_CONFIG_BYTES), where), where
    )


def parse_config(whole: dict[str, Any], where: str) -> Config:
    text = whole
    while inner := next(
        (text[key] for key in _TEXT_MODEL if isinstance(text.get(key), dict)), None
    ):
        text = inner
    if whole.get("is_encoder_decoder") is True:
        raise P2PError(f"{where} describes an encoder-decoder model. Only decoders can be cut.")
    key = next((key for key in _LAYER_COUNT if text.get(key) is not None), None)
    if key is None:
        # Some hybrid models state only each layer's kind.
        for key in ("layers_block_type", "layer_types"):
            if isinstance(kinds := text.get(key), list) and 0 < len(kinds) <= MAX_LAYERS:
                return Config(whole, text, "num_hidden_layers", len(kinds))
        raise P2PError(f'{where} does not say how many layers there are ("num_hidden_layers").')
    count = text[key]
    if type(count) is not int or not 0 < count <= MAX_LAYERS:
        raise P2PError(
            f'{where}: "{key}" is {repr(count)[:40]}, '
            f"but should be a whole number from 1 to {MAX_LAYERS}, without quotes."
        )
    return Config(whole, text, key, count)
