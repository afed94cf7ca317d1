# Gives each document a score from 0 to 5.
job_name: annotate
time_limit: "00:30:00"
# Add what your cluster needs, such as:
# partition: gpu
# gres_per_node: gpu:1

model: HuggingFaceTB/SmolLM2-135M-Instruct
engine_args:
  max-model-len: 2048

dataset_path: documents.jsonl
id_column_name: id
input_column_name: messages
api_type: chat-completion
apply_udf: ask_for_score
apply_udf_kwargs:
  max_characters: 4000

completions_kwargs:
  temperature: 0
  max_tokens: 4
  extra_body:
    structured_outputs:  # the model can write nothing else
      choice: ["0", "1", "2", "3", "4", "5"]
