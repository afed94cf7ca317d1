#!/bin/bash
# Adds each of the job's nodes to a pool, for as long as the job runs. It takes `p2p join`'s flags.
#   sbatch -N 2 slurm/join.sbatch --invite-file ~/invitation
#SBATCH --job-name=p2p-join
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --time=08:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --mincpus=4
#SBATCH --requeue
#SBATCH --signal=TERM@120

set -euo pipefail
source "${P2P_SITE:-slurm/site.sh}"  # submit from the checkout, or set P2P_SITE

# SIGTERM, at preemption or two minutes before the time limit, hands the layers over.
# With no leader for half an hour, the nodes go back to the cluster.
export P2P_REJOIN_TIMEOUT="${P2P_REJOIN_TIMEOUT:-1800}"
trap : TERM
p2p srun -- p2p join "$@"
