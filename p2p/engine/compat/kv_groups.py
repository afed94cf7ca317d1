"""Groups the KV cache's layers across stages whose tensor-parallel sizes differ."""

from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec


def group_layers(config: VllmConfig, stages: list[dict[str, Any]]) -> list[KVCacheGroup]:
    """vLLM's groups, as if every stage had pages of one size.

    A worker's page holds only its own heads. vLLM would take smaller pages for another kind of
    layer and give them groups of their own, whose blocks every other stage must set aside too.
    """
    specs = {name: layer.spec for layers in stages for name, layer in layers.items()}
    pages = [{layer.spec.page_size_bytes for layer in layers.values()} for layers in stages]
    sizes = set().union(*pages)
    if (
        len(sizes) < 2
        or any(len(own) > 1 for own in pages)
        or any(type(spec) not in (AttentionSpec, MambaSpec) for spec in specs.values())
        or config.model_config.supports_kv_cache_grouping
    ):
        return list(get_global_kv_cache_groups(config, stages))

    alike = [
        {
            name: replace(layer, spec=replace(layer.spec, page_size_padded=max(sizes)))
            for name, layer in layers.items()
        }
        for layers in stages
    ]
    return [
        replace(
            group,
            kv_cache_specs={
                name: replace(spec, page_size_padded=specs[name].page_size_padded)
                for name, spec in group.kv_cache_specs.items()
            },
        )
        for group in get_global_kv_cache_groups(config, alike)
    ]
