# The batch file as a run of two jobs. Make it first: python build.py > requests.jsonl
job_name: batch-file
time_limit: "00:30:00"
# Add what your cluster needs, such as:
# partition: gpu
# gres_per_node: gpu:1

model: HuggingFaceTB/SmolLM2-135M-Instruct
engine_args:
  max-model-len: 2048

num_inference_servers: 2

dataset_path: requests.jsonl
apply_udf: add_to_system_prompt
apply_udf_kwargs:
  text: If you do not know, say so.

output_format: jsonl
