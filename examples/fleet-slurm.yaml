# On a login node: uv run p2p fleet --config examples/fleet-slurm.yaml
# Export HF_TOKEN and VLLM_API_KEY first: jobs inherit them.
name: qwen
model: Qwen/Qwen3-14B
stages: 2                # a node each
tensor_parallel_size: 2
engine_args:
  max_model_len: 8192

launcher: slurm
partition: gpu
time_limit: 04:00:00     # a successor starts 15 minutes before it
cpus_per_node: 16
gres_per_node: gpu:2

min_replicas: 0
max_replicas: 4
target_requests: 64
scale_down_after_s: 600
