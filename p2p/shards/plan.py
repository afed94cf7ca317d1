"""Where to cut. Pure functions of a layout and a config."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from p2p.errors import P2PError
from p2p.shards.config import Config
from p2p.shards.headers import Tensor
from p2p.shards.layout import Layout

Split = tuple[int, ...]  # each stage's layer count

_LAYER_KINDS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_STATELESS = {"mlp", "moe", "-", "E"}
_WITHOUT_KV = {"mamba", "linear_attention", "conv", "recurrent", "M", *_STATELESS}
# The head and the sampler run for each generated token and for none of a prompt's. Neither load is
# the rule.
_SAMPLED_SHARE = 0.75
# For a stage's weights and one longest request's KV cache: a quarter of vLLM's smallest GPUs.
_FITS_ANY_DEVICE = 1 << 30


def layers_of(split: Split, stage: int) -> range:
    return range(sum(split[:stage]), sum(split[: stage + 1]))


def split_text(split: Split) -> str:
    return ",".join(map(str, split))


def kv_sources(config: Config) -> dict[int, int]:
    """For each layer that reads the KV cache of an earlier one, that earlier one."""
    count = config.num_layers
    if config.text.get("use_cla") and (group := config.number("cla_share_factor")):
        return {layer: layer - layer % group for layer in range(count) if layer % group}
    if stated := config.per_layer("kv_source_layers"):
        sources = {layer: int(text) for layer, text in enumerate(stated) if text.isdecimal()}
        return {layer: source for layer, source in sources.items() if source < layer}
    if isinstance(listed := config.text.get("kv_source_layer_ids"), list):
        # Layers with a compressed cache read that of the nearest source at or below them.
        ratios = config.text.get("compress_ratios")
        nearest = accumulate((layer if layer in listed else -1 for layer in range(count)), max)
        uses = zip(nearest, ratios if isinstance(ratios, list) else [], strict=False)
        return {at: source for at, (source, ratio) in enumerate(uses) if ratio and -1 < source < at}
    own = max(count - (config.number("num_kv_shared_layers") or 0), 0)
    kinds = config.per_layer("layer_types") or [""] * count
    latest = {kind: layer for layer, kind in enumerate(kinds[:own])}
    return {layer: latest.get(kinds[layer], 0) for layer in range(own, count)}


def possible_cuts(config: Config) -> list[int]:
    """The layers, after layer 0, with which a stage may start."""
    barred = {cut for to, source in kv_sources(config).items() for cut in range(source + 1, to + 1)}
    return [cut for cut in range(_first_cut(config), config.num_layers) if cut not in barred]


def _first_cut(config: Config) -> int:
    """Qwen3-VL adds its images to the first layers, which vLLM wants on the first stage."""
    vision = config.whole.get("vision_config")
    added = vision.get("deepstack_visual_indexes") if isinstance(vision, dict) else None
    return max(len(added), 1) if isinstance(added, list) else 1


def good_cuts(config: Config, stages: int = 2) -> list[int]:
    """Those of them that part no layer from its attention indexer, if they are enough.

    Else the indexer's choices would cross the link too: 8 KiB a token.
    """
    stated = config.per_layer("indexer_types", "index_topk_pattern")
    every, offset = config.number("index_topk_freq") or 1, config.text.get("index_skip_topk_offset")
    offset = offset if type(offset) is int else 2

    def borrows(layer: int) -> bool:
        return (
            stated[layer] in ("shared", "S") if stated else max(layer - offset + 1, 0) % every > 0
        )

    possible = possible_cuts(config)
    good = [cut for cut in possible if not borrows(cut)]
    return good if len(good) >= stages - 1 else possible


def stateless_layers(config: Config) -> set[int]:
    """Those with neither attention nor recurrence. vLLM cannot run a stage of such alone."""
    kinds = config.per_layer(*_LAYER_KINDS) or [""] * config.num_layers
    return {
        n for n, kind in enumerate(kinds) if kind in _STATELESS or not config.of_layer(n).attends
    }


def check_split(split: Split, config: Config) -> None:
    if not split or min(split) < 1:
        raise P2PError(f"the split {split_text(split)} leaves a stage with no layer.")
    if sum(split) != config.num_layers:
        raise P2PError(
            f"the split {split_text(split)} adds up to {sum(split)} layers, "
            f"but the model has {config.num_layers}."
        )
    possible = possible_cuts(config)
    for cut in accumulate(split[:-1]):
        if cut < (first := _first_cut(config)):
            raise P2PError(
                f"the split {split_text(split)} gives the first stage {cut} layers, and vLLM needs "
                f"{first} there, to which this model adds its images."
            )
        if cut not in possible:
            layer, source = next((k, v) for k, v in kv_sources(config).items() if v < cut <= k)
            raise P2PError(
                f"the split {split_text(split)} parts layer {layer} from layer {source}, whose KV "
                f"cache it reads. A stage of this model can start only at layer "
                f"{', '.join(map(str, [0, *possible]))}."
            )
    stateless = stateless_layers(config)
    for stage in range(len(split)):
        if stateless.issuperset(layers_of(split, stage)):
            raise P2PError(
                f"the split {split_text(split)} gives stage {stage} no attention or recurrent "
                "layer, and vLLM needs one on each. Give it more layers, or use fewer stages."
            )


def balance(layout: Layout, config: Config, shares: Sequence[float]) -> Split:
    """The split whose fullest stage, in bytes for its share, is least full."""

    def outside(stage: int) -> int:
        return _size(layout.outside_layers(stage == 0, stage == len(shares) - 1))

    return _even_out(layout, config, shares, outside)


def default_split(layout: Layout, config: Config, dtype: str, stages: int) -> Split:
    """The cut of a whole model: even in time where memory cannot matter, else even in bytes."""
    by_bytes = balance(layout, config, [1] * stages)
    each = range(config.num_layers)
    # A hybrid model's layers differ in time per byte, so their bytes say little of time.
    if not all(kv_bytes_per_token(layout, config, dtype, range(n, n + 1)) for n in each):
        return by_bytes
    head = max((tensor.size for tensor in layout.last), default=0)
    # The time of a matrix product goes by its weights, and the embeddings are only looked up.
    by_time = _even_out(
        layout, config, [1] * stages, lambda stage: _SAMPLED_SHARE * head * (stage == stages - 1)
    )
    context = config.number("max_position_embeddings", "n_positions", "seq_length") or 0

    def need(stage: int) -> int:
        layers = layers_of(by_time, stage)
        per_token = kv_bytes_per_token(layout, config, dtype, layers) or 0
        return _size(layout.of_stage(layers)) + context * per_token

    return by_time if max(map(need, range(stages))) <= _FITS_ANY_DEVICE else by_bytes


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def _even_out(
    layout: Layout, config: Config, shares: Sequence[float], outside: Callable[[int], float]
) -> Split:
    """`outside` is a stage's load besides its layers' bytes."""
    below = [0, *accumulate(map(_size, layout.layers))]
    extra = [outside(stage) for stage in range(len(shares))]
    return least_peak(
        config,
        shares,
        lambda stage, layers: extra[stage] + below[layers.stop] - below[layers.start],
    )


def least_peak(
    config: Config, shares: Sequence[float], load: Callable[[int, range], float]
) -> Split:
    """The split whose most loaded stage, for its share, has least."""
    count, stages = config.num_layers, len(shares)
    if stages > count:
        raise P2PError(f"cannot cut {count} layers into {stages} stages. Use at most {count}.")
    edges = [0, *good_cuts(config, stages), count]
    if stages >= len(edges):
        raise P2PError(
            f"cannot cut this model into {stages} stages: layers that share a KV cache must stay "
            f"together, which leaves at most {len(edges) - 1}."
        )

    stateless = stateless_layers(config)

    def size_of(stage: int, layers: range) -> float:
        return math.inf if stateless.issuperset(layers) else load(stage, layers)

    # For each edge, the best way for the stages so far to reach it. The sum of squares evens
    # out the stages that are not the fullest.
    best: dict[int, tuple[float, float, Split]] = {0: (0.0, 0.0, ())}
    for stage, share in enumerate(shares):
        is_last = stage == stages - 1
        stops = [count] if is_last else edges[stage + 1 : len(edges) - stages + stage + 1]
        reached = {}
        for stop in stops:
            sizes = {start: size_of(stage, range(start, stop)) for start in best if start < stop}
            peak, squares, start = min(
                (max(best[start][0], size / share), best[start][1] + size * size / share, start)
                for start, size in sizes.items()
            )
            reached[stop] = peak, squares, (*best[start][2], stop - start)
        best = reached
    check_split(best[count][2], config)
    return best[count][2]


def _kv_values(config: Config) -> int | None:
    """For one token in one layer."""
    if not config.attends:
        return 0
    heads = config.number("num_attention_heads", "n_head", "n_heads")
    if latent := config.number("kv_lora_rank"):
        return latent + (config.number("qk_rope_head_dim") or 0)
    if heads and (hidden := config.number("hidden_size", "n_embd", "d_model")):
        kv_heads = config.number("num_key_value_heads", "multi_query_group_num", "num_kv_heads")
        if config.text.get("multi_query") and not config.text.get("new_decoder_architecture"):
            kv_heads = 1
        return 2 * (kv_heads or heads) * (config.number("head_dim") or hidden // heads)
    return None


def kv_bytes_per_token(layout: Layout, config: Config, dtype: str, layers: range) -> int | None:
    """The KV cache that one token takes in these layers; None if the config does not tell."""
    values = {layer: _kv_values(config.of_layer(layer)) for layer in layers}
    if None in values.values():
        return None
    kinds = config.per_layer(*_LAYER_KINDS)

    def has_cache(layer: int) -> bool:
        if kinds:
            return kinds[layer] not in _WITHOUT_KV
        # A_log is a parameter of state-space layers, which some models pair with attention.
        names = " ".join(tensor.name for tensor in layout.layers[layer])
        return "A_log" not in names or ".self_attn." in names

    borrowers = kv_sources(config)
    cached = (values[layer] or 0 for layer in layers if has_cache(layer) and layer not in borrowers)
    return sum(cached) * (4 if dtype == "float32" else 2)
