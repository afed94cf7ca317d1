"""A step of the running job that has all of the job's CPUs and GPUs on its nodes.

Left to itself, srun repeats what the job asked for, which is not what it was given: `--exclusive`
brings GPUs that nobody asked for, and `--gpus=3` is no count for any one node.
"""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from p2p.deploy.cluster import slurm
from p2p.errors import P2PError

# The job's request, which srun would read. Each narrows the step, or clashes with its options.
_REQUEST = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"),
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_TRES_PER_TASK"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_GPU_BIND", "SLURM_TRES_BIND"),
    *("SLURM_EXACT", "SLURM_DISTRIBUTION"),
)


def run(command: Sequence[str], node: str | None = None) -> NoReturn:
    """Becomes srun, with a task on each node. One on `node` alone shares it with other steps."""
    if "SLURM_JOB_ID" not in os.environ:
        raise P2PError("this is not a SLURM job. Run it under sbatch or salloc.")
    gpus = slurm.gpus_by_node(os.environ["SLURM_JOB_ID"])
    if node is not None and node not in gpus:
        raise P2PError(f"{node} is not one of this job's nodes ({', '.join(gpus)}).")
    counts = list(gpus.values()) if node is None else [gpus[node]]
    options = [f"--nodes={len(counts)}", f"--ntasks={len(counts)}", "--ntasks-per-node=1"]
    options += ["--whole", "--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1"]
    if node is not None:
        options += [f"--nodelist={node}", "--overlap"]
    if len(set(counts)) > 1:
        options.append(f"--gpus={sum(counts)}")
    elif counts[0]:
        options.append(f"--gres=gpu:{counts[0]}")  # every select plugin knows this form
    kept = {name: value for name, value in os.environ.items() if name not in _REQUEST}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and would pass on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe("srun", ["srun", *options, "--", *command], kept)
    except OSError as error:
        raise P2PError(f"cannot run srun: {error.strerror}.") from None
