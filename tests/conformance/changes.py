"""What a tiny config needs beyond the usual shrinking."""

# Models that share another's class.
VARIANTS = {"Kimi-K2": "DeepseekV3ForCausalLM"}

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Published configs say this of their routers, and Transformers takes it for granted.
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DEEPSEEK = {"rope_parameters": _YARN, **_ROUTER}
_EXPERTS = {"num_experts": 8, "moe_intermediate_size": 64}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32}


def _in_three_parts(*sections, **more):
    """A rotation by time, height and width."""
    rotation = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rotation | more}


_THIRDS = _in_three_parts(4, 6, 6)
_INTERLEAVED = _in_three_parts(6, 5, 5, mrope_interleaved=True)

# By the model type of the language model, or by the name of a variant.
CHANGES = {
    "Kimi-K2": {"model_type": "kimi_k2", "n_group": 1, **_DEEPSEEK},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _INTERLEAVED["rope_parameters"]}},
    "cosmos3_edge_text": _in_three_parts(6, 5, 5),
    "deepseek_v2": {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "ernie4_5_vl_moe_text": _in_three_parts(6, 6, 4) | {"moe_intermediate_size": [64, 64]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, **_EXPERTS},
    "glm4v_moe_text": _in_three_parts(2, 3, 3, partial_rotary_factor=0.5),
    "glm4v_text": _THIRDS,
    "glm_ocr_text": _THIRDS,
    "hy_v4_vl_text": _in_three_parts(2, 3, 3),
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "paddleocr_vl_text": _THIRDS,
    "qwen2_5_omni_text": _THIRDS,
    "qwen2_5_vl_text": _THIRDS,
    "qwen2_vl_text": _THIRDS,
    "qwen3_omni_moe_text": _INTERLEAVED,
    "qwen3_vl_moe_text": _INTERLEAVED,
    "qwen3_vl_text": _INTERLEAVED,
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 64, "indexer_compress_ratio": 4},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_headdim": 32}
    | {"kv_channels": 32, "num_query_groups": 4, "hybrid_layer_ids": [1, 3, 5]},
    "zaya": {"num_experts_per_tok": 1},
}
