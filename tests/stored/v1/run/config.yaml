model: m
api_base_url: http://127.0.0.1:8123/v1
dataset_path: batch.jsonl
num_inference_servers: 2
apply_udf: shout
completions_kwargs:
  temperature: 0.5
  max_tokens: 8
