model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: batch.jsonl
engine_args:
  tokenizer-revision: main
  dtype: float32
