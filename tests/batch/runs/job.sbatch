#!/bin/bash
# `p2p batch submit` writes this from config.yaml, so make any change there.
#SBATCH --job-name=score
#SBATCH --partition=gpu
#SBATCH --account="a b"
#SBATCH --qos=long
#SBATCH --time=1-00:00:00
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --gres=gpu:h100:4
#SBATCH --exclude="n[1-2]"
#SBATCH --dependency=afterok:7,singleton
#SBATCH --exclusive
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --export=ALL
#SBATCH --chdir="/TMP/it's $HOME 100%"
#SBATCH --output="/TMP/it's $HOME 100%%/run/logs/client/%j.log"
#SBATCH --requeue
#SBATCH --signal=B:USR1@120

set -euo pipefail
export NOTE='say "'${x:-}'"'
export HF_HUB_OFFLINE=1
exec PYTHON -P -m p2p batch part '--run-dir=/TMP/it'"'"'s $HOME 100%/run' "$@"
