#!/bin/bash
# `p2p batch submit` writes this from config.yaml, so make any change there.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --export=ALL
#SBATCH --chdir=/srv/example
#SBATCH --output=/srv/example/run/logs/client/%j.log
#SBATCH --dependency=singleton
#SBATCH --requeue
#SBATCH --signal=B:USR1@120

set -euo pipefail
export HF_HUB_OFFLINE=1
exec /srv/example/.venv/bin/python -P -m p2p batch part --run-dir=/srv/example/run "$@"
