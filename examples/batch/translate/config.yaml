# Translates sentences. The answer is begun for the model, and ends at the closing quote.
job_name: translate
time_limit: "00:30:00"
# Add what your cluster needs, such as:
# partition: gpu
# gres_per_node: gpu:1

model: HuggingFaceTB/SmolLM2-135M-Instruct
engine_args:
  max-model-len: 2048

dataset_path: sentences.csv
id_column_name: id
input_column_name: messages
api_type: chat-completion
apply_udf: ask_for_translation
apply_udf_kwargs:
  language: French

completions_kwargs:
  temperature: 0
  max_tokens: 48
  stop: ['"']
  extra_body:
    continue_final_message: true
