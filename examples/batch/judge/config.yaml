# Answers each question, judges the answer, and tries again if it fails.
job_name: judge
time_limit: "00:30:00"
# Add what your cluster needs, such as:
# partition: gpu
# gres_per_node: gpu:1

model: HuggingFaceTB/SmolLM2-135M-Instruct
engine_args:
  max-model-len: 2048

dataset_path: questions.jsonl
system: Answer in one sentence.
apply_udf: answer_and_judge
apply_udf_kwargs:
  tries: 3

completions_kwargs:  # for each turn that gives no value of its own
  temperature: 0.7
  max_tokens: 48
