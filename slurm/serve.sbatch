#!/bin/bash
# An OpenAI server, with a stage on each node. It takes the flags of `p2p serve`.
#   sbatch -N 2 slurm/serve.sbatch --model M
#SBATCH --job-name=p2p-serve
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --time=08:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --mincpus=4

set -euo pipefail
source "${P2P_SITE:-slurm/site.sh}"  # submit from the checkout, or set P2P_SITE

# Only a server with a key listens to the rest of the cluster.
if [ -n "${VLLM_API_KEY:-}" ]; then export P2P_HOST="${P2P_HOST:-0.0.0.0}"; fi
run_stages serve "$@"
