# uv run p2p fleet --config examples/fleet.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
launcher: local
min_replicas: 0
max_replicas: 2
