"""A model's sizes, from its safetensors headers or else from its config."""

import re
from dataclasses import dataclass, replace
from typing import Any

from p2p.errors import P2PError
from p2p.planning.matrices import Matrices, measure, measure_layer
from p2p.planning.precision import VALUE_BYTES, Part, Precision, stated_precision
from p2p.shards.architectures import ADDS_RESIDUAL, PASSES_ONE
from p2p.shards.config import Config
from p2p.shards.cpu_limits import what_needs_a_gpu
from p2p.shards.layout import Layout
from p2p.shards.plan import kv_bytes_per_token, kv_sources

MAX_SETTING = 2**31

# A scale of two bytes goes with each 32 values.
_INT8_BYTES = 34 / 32
# Their MLP has two matrices. That of every other model has a gate as well.
_UNGATED = "bloom falcon gpt2 gpt_bigcode gpt_neox gptj mpt nemotron opt phi starcoder2"
_RECURRENT = ("mamba", "ssm_", "linear_conv", "linear_attn", "conv_L", "state_size", "lru_width")
_UNEVEN = ("block_configs", "per_layer_config")
_OF_EXPERTS = re.compile("moe|expert")
_EXPERT_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_CHOSEN = ("num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_EVERY_NTH_IS_FULL = {"gemma2": 2, "gemma3_text": 6}


@dataclass(frozen=True)
class Layer:
    matrices: tuple[Matrices, ...]
    kv_bytes: int  # for each token of context
    kv_heads: int
    attention_flops: int  # for one token to attend to one other
    window: int | None
    owns_kv: bool

    def seen(self, context: float) -> float:
        return min(context, self.window or context)


@dataclass(frozen=True)
class Model:
    config: Config
    precision: Precision
    layers: tuple[Layer, ...]
    width: int
    mlp_width: int  # the widest that a token passes through
    vocabulary: int
    context: int | None
    architecture: str
    embeddings: Matrices
    head: Matrices
    is_tied: bool
    everywhere: Matrices  # what each stage holds besides
    # Why the sizes are the config's, if they are not the headers'.
    no_headers: str | None = None

    def outside_layers(self, is_first: bool, is_last: bool) -> list[Matrices]:
        has_head = is_last and not (is_first and self.is_tied)
        return [self.everywhere] + [self.embeddings] * is_first + [self.head] * has_head

    @property
    def parameters(self) -> int:
        inner = sum(part.count for layer in self.layers for part in layer.matrices)
        return inner + sum(part.count for part in self.outside_layers(True, True))

    @property
    def has_experts(self) -> bool:
        return any(value for key, value in self.config.text.items() if _OF_EXPERTS.search(key))

    @property
    def needs_a_gpu(self) -> bool:
        return what_needs_a_gpu(self.config.whole) is not None

    def in_float32(self) -> "Model":
        def wide(part: Matrices) -> Matrices:
            return replace(part, precision=Precision(bits=32)) if part.precision.bits > 15 else part

        return replace(
            self,
            layers=tuple(
                replace(
                    layer, matrices=tuple(map(wide, layer.matrices)), kv_bytes=2 * layer.kv_bytes
                )
                for layer in self.layers
            ),
            embeddings=wide(self.embeddings),
            head=wide(self.head),
            everywhere=wide(self.everywhere),
        )

    def activation_bytes(self, int8: bool) -> float:
        """What one token takes on a link."""
        is_one = self.architecture in PASSES_ONE or (int8 and self.architecture in ADDS_RESIDUAL)
        return self.width * (1 if is_one else 2) * (_INT8_BYTES if int8 else VALUE_BYTES)


def from_config(config: Config, where: str, no_headers: str) -> Model:
    """Refuses a model whose sizes a config does not settle."""
    reader = _Reader(config, where)
    precision = stated_precision(config)
    uneven = next((key for key in _UNEVEN if config.text.get(key)), None)
    if uneven or precision is None:
        fault = (
            f'describes layers of different sizes ("{uneven}")'
            if uneven
            else "has a quantization that the estimate cannot read, or several"
        )
        raise P2PError(
            f"{where} {fault}, so its sizes must come from the weights' headers. Give the whole "
            f"model's folder or Hub name ({no_headers})."
        )
    hints = (key for key, value in config.text.items() if value)
    if config.text.keys().isdisjoint(_EXPERT_COUNT) and any(map(_OF_EXPERTS.search, hints)):
        reader.need(*_EXPERT_COUNT)
    layers = [reader.layer(n, reader.matrices(n, precision)) for n in range(config.num_layers)]
    return replace(reader.model(precision, layers), no_headers=no_headers)


def from_headers(config: Config, where: str, layout: Layout) -> Model:
    reader = _Reader(config, where)
    if any(".experts." in tensor.name for layer in layout.layers for tensor in layer):
        reader.need(*_EXPERT_COUNT)
    layers = []
    for number, tensors in enumerate(layout.layers):
        own = _Reader(config.of_layer(number), where)
        layers.append(own.layer(number, measure_layer(tensors, config, own.experts, own.used)))
    parts = [part for layer in layers for part in layer.matrices]
    bits = 8 * sum(part.size for part in parts) / max(1, sum(part.count for part in parts))
    precision = stated_precision(config)
    if precision is None or (precision.bits == 16) != (bits > 15.5):
        precision = Precision(f"{bits:.1f} bits a weight", bits)

    says_tied = any(part.get("tie_word_embeddings") for part in (config.whole, config.text))
    is_tied = says_tied or not layout.head
    return replace(
        reader.model(precision, layers),
        embeddings=measure(layout.first, config),
        head=measure(layout.first if is_tied else layout.head, config),
        is_tied=is_tied,
        everywhere=measure(layout.everywhere_for_text, config),
    )


def roughly(config: Config, layout: Layout) -> Model:
    """From its tensors' sizes alone: enough to place a model that `from_headers` refuses."""
    layers = []
    for number, tensors in enumerate(layout.layers):
        kv_bytes = kv_bytes_per_token(layout, config, "", range(number, number + 1)) or 0
        layers.append(Layer((measure(tensors, config),), kv_bytes, 1, 2 * kv_bytes, None, True))
    width = config.number("hidden_size", "n_embd", "d_model") or 4096
    return Model(
        config,
        Precision(),
        tuple(layers),
        width,
        4 * width,
        config.number("vocab_size") or 0,
        config.number("max_position_embeddings", "n_positions", "seq_length"),
        "",
        embeddings=measure(layout.first, config),
        head=measure(layout.head or layout.first, config),
        is_tied=not layout.head,
        everywhere=measure(layout.everywhere_for_text, config),
    )


class _Reader:
    """Reads a layer's sizes in the spellings that models use."""

    def __init__(self, config: Config, where: str) -> None:
        if key := next((key for key in config.text if key.startswith(_RECURRENT)), None):
            raise P2PError(
                f'{where} describes recurrent layers ("{key[:40]}"), which the estimate does not '
                "cover. `p2p shard --dry-run` gives each stage's weights."
            )
        self.config, self.where = config, where
        self.kind = str(config.text.get("model_type"))
        self.borrowers = kv_sources(config)
        self.width = self.need("hidden_size", "n_embd", "d_model")
        self.heads = self.need("num_attention_heads", "n_head", "n_heads")
        inner = self.get("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
        self.mlp_width = self.get("intermediate_size_mlp") or inner or 4 * self.width
        self.experts = self.get(*_EXPERT_COUNT)
        self.chosen = self.experts and self.need(*_EXPERTS_CHOSEN)
        self.used = min(1.0, self.chosen / self.experts) if self.experts else 1.0
        self.expert_width = self.get("moe_intermediate_size") or inner or self.mlp_width

    def get(self, *keys: str) -> int:
        """The first of these settings that is above zero, or zero."""
        for key in keys:
            value = self.config.text.get(key) or 0
            if type(value) is not int or value > MAX_SETTING:
                raise P2PError(
                    f'{self.where}: "{key}" is {repr(value)[:40]}, but the estimate needs one '
                    f"whole number up to {MAX_SETTING}, without quotes."
                )
            if value > 0:
                return value
        return 0

    def need(self, *keys: str) -> int:
        if value := self.get(*keys):
            return value
        raise P2PError(f'{self.where} does not give "{keys[0]}". Add it to a copy of the file.')

    def model(self, precision: Precision, layers: list[Layer]) -> Model:
        names = self.config.whole.get("architectures")
        vocabulary = self.need("vocab_size", "padded_vocab_size")
        table = Matrices(vocabulary * self.width, Precision())
        return Model(
            self.config,
            precision,
            tuple(layers),
            self.width,
            max(self.mlp_width, self.chosen * self.expert_width),
            vocabulary,
            self.get("max_position_embeddings", "n_positions", "seq_length") or None,
            str(names[0]) if isinstance(names, list) and names else "",
            embeddings=table,
            head=table,
            is_tied=not self.config.is_untied,
            everywhere=Matrices(0, Precision()),
        )

    def layer(self, number: int, matrices: tuple[Matrices, ...]) -> Layer:
        _, kv_values, kv_heads, flops = self._attention() if self.config.attends else (0, 0, 1, 0)
        owns_kv = number not in self.borrowers
        return Layer(
            matrices, kv_values * VALUE_BYTES, kv_heads, flops, self._window(number), owns_kv
        )

    def matrices(self, number: int, precision: Precision) -> tuple[Matrices, ...]:
        weights = self._attention()[0]
        per_unit = self.width * (2 if self.kind in _UNGATED.split() else 3)
        counts: dict[Part, int] = {"attention": weights, "mlp": per_unit * self.mlp_width}
        if self._has_experts(number):
            shared = self.get("n_shared_experts") or self.kind == "llama4_text"
            width = self.get("shared_expert_intermediate_size") or shared * self.expert_width
            counts["mlp"] = per_unit * width + self.width * self.experts
            counts["experts"] = per_unit * self.expert_width * self.experts
        return tuple(
            Matrices(count, precision.of(number, part), self.used if part == "experts" else 1.0)
            for part, count in counts.items()
        )

    def _attention(self) -> tuple[int, int, int, int]:
        """Weights, KV values for each token, KV heads, and operations for a pair of tokens."""
        width, heads = self.width, self.heads
        if latent := self.get("kv_lora_rank"):
            rotary, plain = self.get("qk_rope_head_dim"), self.need("qk_nope_head_dim")
            value, rank = self.need("v_head_dim"), self.get("q_lora_rank")
            queries = heads * (plain + rotary)
            weights = rank * (width + queries) if rank else width * queries
            weights += width * (latent + rotary + heads * value) + latent * heads * (plain + value)
            return weights, latent + rotary, 1, 2 * heads * (2 * latent + rotary)
        size = self.get("head_dim") or max(1, width // heads)
        kv_heads = self.get("num_key_value_heads", "multi_query_group_num", "num_kv_heads") or heads
        text = self.config.text
        if text.get("multi_query") and not text.get("new_decoder_architecture"):
            kv_heads = 1
        return (
            2 * width * size * (heads + kv_heads),
            2 * kv_heads * size,
            kv_heads,
            4 * heads * size,
        )

    def _has_experts(self, number: int) -> bool:
        dense: Any = self.config.text.get("mlp_only_layers")
        step = self.get("decoder_sparse_step", "interleave_moe_layer_step") or 1
        return (
            self.experts > 0
            and number >= self.get("first_k_dense_replace")
            and (number + 1) % step == 0
            and not (isinstance(dense, list) and number in dense)
        )

    def _window(self, number: int) -> int | None:
        if kinds := self.config.per_layer("layer_types"):
            key = _WINDOW_KEYS.get(kinds[number])
            return (key and self.get(key)) or None
        if self.config.text.get("use_sliding_window") is False:
            return None
        period = self.config.number("sliding_window_pattern") or _EVERY_NTH_IS_FULL.get(self.kind)
        if number < self.get("max_window_layers") or (period and (number + 1) % period == 0):
            return None
        return self.get("sliding_window") or None
