"""What vLLM's models pass from one stage to the next, by the name of their class."""

# These pass on two tensors, and the next layer uses nothing but their sum.
ADDS_RESIDUAL = frozenset(
    """
    DeepseekV2ForCausalLM DeepseekV3ForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM
    Gemma3ForConditionalGeneration Glm4MoeForCausalLM GptOssForCausalLM MistralForCausalLM
    KimiK25ForConditionalGeneration Llama4ForCausalLM Llama4ForConditionalGeneration
    MiniMaxM2ForCausalLM MixtralForCausalLM Qwen3ForCausalLM Qwen3MoeForCausalLM
    Qwen3NextForCausalLM Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration
    """.split()  # noqa: SIM905
)

# The commonest of those that pass on one tensor. Most others pass on two.
PASSES_ONE = frozenset(
    """
    GemmaForCausalLM GPT2LMHeadModel GPTNeoXForCausalLM LlamaForCausalLM Olmo2ForCausalLM
    Olmo3ForCausalLM OlmoeForCausalLM Phi3ForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM
    SeedOssForCausalLM SmolLM3ForCausalLM Starcoder2ForCausalLM
    """.split()  # noqa: SIM905
)
