"""What a tiny config needs beyond the usual shrinking."""

# Models that share another's class.
VARIANTS = {"Kimi-K2": "DeepseekV3ForCausalLM"}
MODEL_TYPES = {"Kimi-K2": "kimi_k2"}
# vLLM reads it even where it takes no images.
WITH_IMAGE_PROCESSOR = {"GraniteDoclingForConditionalGeneration"}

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
_HALF_TURNED = _in_three_parts(2, 3, 3, partial_rotary_factor=0.5)
_DENSE_FIRST = {"first_k_dense_replace": 1, "mlp_layer_types": ["dense"] + ["sparse"] * 5}
_INTERLEAVED = _in_three_parts(6, 5, 5, mrope_interleaved=True)

# By the model type of the language model, or by the name of a variant.
CHANGES = {
    "Kimi-K2": {"n_group": 1, **_DEEPSEEK},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _INTERLEAVED["rope_parameters"]}}
    | {"tie_word_embeddings": True},
    "cosmos3_edge_text": _in_three_parts(6, 5, 5),
    "deepseek_v2": {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "ernie4_5_vl_moe_text": _in_three_parts(6, 6, 4) | {"moe_intermediate_size": [64, 64]},
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, **_EXPERTS},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": _ROUTER | _DENSE_FIRST,
    "glm4v_moe_text": _HALF_TURNED | {"head_dim": 32, "use_qk_norm": False},
    "glm4v_text": _HALF_TURNED | {"attention_bias": True},
    "glm_ocr_text": _in_three_parts(4, 6, 6, partial_rotary_factor=1.0),
    "gpt_bigcode": {"num_key_value_heads": 1},
    "hunyuan_vl_text": {"rope_parameters": _in_three_parts(4, 4, 4, 4)["rope_parameters"]},
    "hy_v3": _DENSE_FIRST | {"expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "hy_v4_vl_text": _in_three_parts(2, 3, 3),
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "conv_dim": 128, "block_dim": 128},
    "llama4_text": {"attention_chunk_size": 64},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity", "zero_expert_num": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "paddleocr_vl_text": _THIRDS,
    "qwen2_5_omni_text": _THIRDS,
    "qwen2_5_vl_text": _THIRDS,
    "qwen2_vl_text": _THIRDS,
    "qwen3_omni_moe_text": _INTERLEAVED,
    "qwen3_vl_moe_text": _INTERLEAVED | {"norm_topk_prob": True},
    "qwen3_vl_text": _INTERLEAVED,
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 64, "indexer_compress_ratio": 4},
    "step3p5": {"sliding_window": 16},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_headdim": 32}
    | {"kv_channels": 32, "num_query_groups": 4, "hybrid_layer_ids": [1, 3, 5]},
    "zaya": {"num_experts_per_tok": 1},
}

# Where vLLM, split or not, is known to differ from Transformers.
_WIDER = "vLLM's sliding window is one token wider"
DIFFERENCES = {
    "Cohere2ForCausalLM": _WIDER,
    "Cohere2MoeForCausalLM": _WIDER,
    "Cohere2VisionForConditionalGeneration": _WIDER,
    "PhiMoEForCausalLM": "vLLM leaves out the bias of the head",
    "Ministral3ForCausalLM": "vLLM does not scale queries past the original context",
}
