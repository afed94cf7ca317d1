# A batch run. Set `model` and `dataset_path`; an empty value is not set.
# Relative paths start at this file's folder. Keep tokens and keys out of this file: export them
# in the shell that submits.
#
#   p2p batch validate --config THIS_FILE
#   p2p batch create --config THIS_FILE --output RUN
#   p2p batch submit --run-dir RUN

# --- Each job. Edit these in RUN/config.yaml to resume with other resources. ---
job_name:
partition:
account:
qos:
cpus_per_node: 16
memory_per_node: "0"  # "0" is all of the node's; or 200G
gres_per_node: gpu:4  # or gpu:h100:8
time_limit: "12:00:00"  # a job saves its work and requeues itself just before
additional_sbatch_args:
  # exclude: node[01-04]
  # exclusive:
env_activation_command:  # a shell line that each job runs first, such as: module load cuda
env_vars:  # these and the paths below may use $NAME
  HF_HUB_OFFLINE: "1"  # download the model and the data first
max_restarts: 3  # of a part that keeps crashing

# --- Size ---
num_inference_servers: 1  # replicas: jobs that run at once
num_nodes_per_inference_server: 1  # a replica is a pipeline with a stage on each node
num_data_shards:  # parts, a job each; one for each replica by default

# --- Server ---
model:  # a Hub name, a folder, or a folder of shards
engine_args:  # flags of `p2p serve`; a stage uses all of its node's GPUs by default
  # max-model-len: 8192
  # data-parallel-size: auto  # a replica on each GPU, for a model that fits one
  # trust-remote-code: true
# For another server, give a shell line that every node runs, and where the first node listens.
# The line may use $MASTER_NODE, a free $SERVER_PORT and $SLURM_*. A URL alone is a running server.
inference_server_command:
api_base_url:  # such as http://localhost:$SERVER_PORT/v1
health_check_max_wait_minutes: 30  # for the model to load
health_check_interval_seconds: 20

# --- Data ---
dataset_path:  # a file, a folder, or a dataset's name on the Hub
dataset_type:  # jsonl, csv, text, parquet, hf or hf-disk; told from the path by default
dataset_kwargs:  # for the loader
  # split: train
id_column_name:  # such as id
input_column_name:  # such as prompt or messages
api_type:  # chat-completion, completion or embedding; told from each row by default
system:  # a system message for the rows that have none
apply_udf:  # a function in udf_file that takes a row and returns it
apply_udf_kwargs:
udf_file: udf.py

# --- Requests ---
completions_kwargs:
  # temperature: 0
  # max_tokens: 512
  # extra_body: {top_k: 20}
max_connections:  # of each replica; enough to fill it by default
max_retries: 3
max_consecutive_failures: 20  # after which the job counts as crashed
request_timeout_seconds: 3600

# --- Output ---
output_path:  # a folder for this run alone; RUN/results by default
output_format: parquet  # or jsonl
