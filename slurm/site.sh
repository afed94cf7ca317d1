# This cluster's settings, which every job script here reads first. Edit them.
# Keep tokens out of this file: export them in the shell that submits, and jobs inherit them.

# module load cuda

# Where `p2p` is: by default, this checkout's environment (make it once with `uv sync`).
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"

# export HF_HOME="$SCRATCH/huggingface"   # models, where every node sees them
# export HF_HUB_OFFLINE=1                 # if compute nodes have no internet
# export P2P_INTERFACE=ib0                # link stages through this interface alone

# A stage takes all of its node's GPUs, unless -tp says otherwise.
export P2P_TENSOR_PARALLEL_SIZE="${P2P_TENSOR_PARALLEL_SIZE:-auto}"

# A folder that every node sees. Stages meet in a private one inside it.
shared_folder="$SLURM_SUBMIT_DIR"

# What follows is the same on every cluster.

run_stages() {
    P2P_RENDEZVOUS=$(mktemp -d "$shared_folder/.p2p-$SLURM_JOB_ID-XXXXXX")
    export P2P_RENDEZVOUS
    trap 'rm -rf "$P2P_RENDEZVOUS"' EXIT
    # These would beat SLURM's own numbering.
    unset RANK WORLD_SIZE LOCAL_RANK
    p2p srun -- p2p "$@"
}

echo "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"
if ! command -v p2p >/dev/null; then
    echo "error: p2p is not installed. Run \`uv sync\` in the checkout, or edit ${BASH_SOURCE[0]}." >&2
    exit 1
fi

p2p srun -- sh -c '
    names=$(nvidia-smi --query-gpu=name,memory.total --format=csv,noheader 2>/dev/null | sort -u)
    echo "node $SLURMD_NODENAME: $SLURM_CPUS_ON_NODE CPUs, GPUs ${CUDA_VISIBLE_DEVICES:-none}" $names'
