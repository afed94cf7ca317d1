#!/bin/bash
# Answers prompts, with a stage on each node. It takes the flags of generate.py.
#   sbatch -N 2 slurm/generate.sbatch --model M --prompt-file F
#SBATCH --job-name=p2p-generate
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --mincpus=4

set -euo pipefail
source "${P2P_SITE:-slurm/site.sh}"  # submit from the checkout, or set P2P_SITE

# A requeued job goes on from what it had written.
run_stages generate --output-file "results-$SLURM_JOB_ID.jsonl" ${SLURM_RESTART_COUNT:+--resume} "$@"
