#!/bin/bash
# Downloads a model and cuts it, with no GPU. It takes the flags of shard.py.
#   sbatch slurm/shard.sbatch --model M --num-shards 2 --local-dir DIR
#SBATCH --job-name=p2p-shard
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G

set -euo pipefail
source "${P2P_SITE:-slurm/site.sh}"  # submit from the checkout, or set P2P_SITE

exec p2p shard "$@"
