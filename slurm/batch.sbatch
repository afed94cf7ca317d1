#!/bin/bash
# Answers a batch file. It takes the flags of `p2p batch run`. An array's tasks split the rows,
# and with -N each task's model spans that many nodes.
#   sbatch [--array=0-3] slurm/batch.sbatch --input F --model M
#SBATCH --job-name=p2p-batch
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --time=12:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --mincpus=4
# Two minutes before the time limit, the worker saves its place and requeues the job.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue

set -euo pipefail
source "${P2P_SITE:-slurm/site.sh}"  # submit from the checkout, or set P2P_SITE

exec p2p batch run "$@"
