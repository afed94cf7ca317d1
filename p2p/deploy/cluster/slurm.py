"""SLURM's commands. None needs slurmdbd, and their output is asked for field by field."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from p2p.deploy.cluster.resources import seconds
from p2p.errors import P2PError

_TIMEOUT_S = 120
# An allocation's settings, and defaults that would beat a script's own or hide jobs from us.
_NOT_INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_", "PMI_", "PMIX_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_SITE_DEFAULTS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_CONSTRAINT": "constraint",
}
_OF_THIS_MACHINE = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK"),
)
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* .*?GRES=(.*)$", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)")


class SlurmError(P2PError):
    """A command failed. After sbatch, that does not prove that no job was made."""


@dataclass(frozen=True)
class Queued:
    """A job, or one task of an array, that has not yet left the queue."""

    id: str  # 12, or 12_3
    index: int | None  # in its array
    state: str  # PENDING, RUNNING, COMPLETING, ...
    left_s: int | None  # None without a time limit
    reason: str  # why it waits, or its nodes
    comment: str


def submit(script: Path, options: Sequence[str] = (), arguments: Sequence[str] = ()) -> str:
    """The new job's id. It inherits this process's variables, but nothing of its allocation."""
    text = script.read_text(errors="replace")
    site = {
        variable: os.environ[variable]
        for variable, name in _SITE_DEFAULTS.items()
        if variable in os.environ and f"#SBATCH --{name}=" not in text
    }
    printed = _run(["sbatch", "--parsable", *options, str(script.absolute()), *arguments], site)
    job = printed.strip().rpartition("\n")[2].partition(";")[0]
    if not job.isdecimal():
        raise SlurmError(f"sbatch printed no job id: {printed.strip()[:200]!r}.")
    return job


def queue(tag: str) -> list[Queued]:
    """This user's jobs whose --comment starts with `tag`.

    SLURM keeps the tag, so a job is found even if its submitter died before noting its id.
    """
    fields = "%i|%K|%T|%L|%R|%k"
    printed = _run(["squeue", "-h", "-r", "--all", "-u", str(os.getuid()), "-o", fields])
    rows = [line.split("|", 5) for line in printed.splitlines() if line.count("|") >= 5]
    return [
        Queued(job, int(index) if index.isdecimal() else None, state, seconds(left), why, comment)
        for job, index, state, left, why, comment in rows
        if comment.startswith(tag)
    ]


def condition(job: str) -> tuple[str, str]:
    """A job's state and its reason. An ending job is COMPLETING; TimeLimit tells why."""
    printed = _run(["squeue", "-h", "--states=all", "-j", job, "-o", "%T|%r"])
    state, _, reason = printed.strip().partition("|")
    return state, reason


def gpus_by_node(job: str) -> dict[str, int]:
    """What a running job was given. No command prints that as a field of its own."""
    # The id of an array's last task is the whole array's too.
    records = re.split(r"^JobId=", _run(["scontrol", "--details", "show", "job", job]), flags=re.M)
    own = next((record for record in records if record.startswith(f"{job} ")), "")
    gpus = {
        node: sum(map(int, _GPUS.findall(gres.strip())))
        for nodes, gres in _SHARE.findall(own)
        for node in _run(["scontrol", "show", "hostnames", nodes]).split()
    }
    if not gpus:
        raise SlurmError(f"scontrol lists no nodes for job {job}. Is it running?")
    return gpus


def cancel(jobs: Iterable[str]) -> None:
    if ids := list(jobs):
        _run(["scancel", "--quiet", *ids])


def requeue(job: str) -> None:
    """SLURM then ends the job, with SIGTERM and later SIGKILL."""
    _run(["scontrol", "requeue", job])


def inherited() -> dict[str, str]:
    """This process's variables, without those of its own allocation or machine."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT
        or not (name.startswith((*_NOT_INHERITED, "SBATCH_")) or name in _OF_THIS_MACHINE)
    }


def _run(command: list[str], variables: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            env=inherited() | dict(variables or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH. Run this on a SLURM cluster.") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {_TIMEOUT_S} s.") from None
    if done.returncode != 0:
        said = " ".join(done.stderr.split()) or f"exit code {done.returncode}"
        raise SlurmError(f"{command[0]} failed: {said}")
    return done.stdout
