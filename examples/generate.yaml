# uv run generate.py --config examples/generate.yaml --prompt-file examples/prompts.txt
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
chat: true
temperature: 0.3
max_tokens: 200
max_model_len: 2048
engine_args:
  enable_prefix_caching: false
