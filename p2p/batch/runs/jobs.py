"""A run's jobs in SLURM's queue: one for each part.

A run has a *lane* for each replica. A lane's jobs share a name and depend on `singleton`, so SLURM
runs them one at a time. Unlike an array's `%` limit, that holds across any number of submits, and
for any number of parts.
"""

import time
from collections import Counter
from dataclasses import dataclass

from p2p import files
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import Run, part_name
from p2p.deploy.cluster import script, slurm
from p2p.deploy.cluster.replica import P2P
from p2p.deploy.cluster.resources import seconds
from p2p.errors import P2PError

WARNING_S = 120
# SLURM may send the warning a minute early, which would leave a shorter job no time to work.
_SHORTEST_WARNED_S = 300
_CANCEL_WAIT_S = 120
_HEADER = "#!/bin/bash\n"
_REMARK = "# `p2p batch submit` writes this from config.yaml, so make any change there.\n"


@dataclass(frozen=True)
class Live:
    part: int
    lane: str
    job: slurm.Queued

    @property
    def is_ending(self) -> bool:
        return self.job.state == "COMPLETING"


def live(run: Run) -> list[Live]:
    """SLURM's queue is the only record of jobs, so a killed `submit` leaves nothing to mend."""
    found = []
    for job in slurm.queue(tag := _tag(run)):
        part, _, lane = job.comment.removeprefix(tag).partition(":")
        found.append(Live(int(part), lane, job))
    return found


def write_script(run: Run, config: Config) -> None:
    after = config.options.get("dependency")
    if after and "?" in after:
        raise P2PError("additional_sbatch_args: a run's dependency cannot hold `?`. Use commas.")
    options: dict[str, str | None] = {
        "chdir": str(config.base),
        "output": script.log_path(run.client_logs, "%j.log"),
        "dependency": f"{after},singleton" if after else "singleton",
        "requeue": None,
    }
    limit = seconds(config.time_limit)
    if not limit:
        options["signal"] = f"B:USR1@{WARNING_S}"
    elif limit >= _SHORTEST_WARNED_S:
        options["signal"] = f"B:USR1@{min(WARNING_S, limit // 10)}"
    command = [*P2P, "batch", "part", f"--run-dir={run.folder}"]
    nodes = config.num_nodes_per_inference_server
    text = script.render(config, nodes, command, options, config.env_activation_command)
    files.replace(run.script_file, (_HEADER + _REMARK + text.removeprefix(_HEADER)).encode())


def lane_loads(run: Run, config: Config, queued: list[Live]) -> Counter[str]:
    """How many jobs each of the config's lanes has before it."""
    name = f"{config.job_name or run.folder.name}-{run.key[:6]}"
    loads = Counter({f"{name}-{lane}": 0 for lane in range(config.num_inference_servers)})
    for each in queued:
        if each.lane in loads:
            loads[each.lane] += 1
        elif not each.is_ending:
            raise P2PError(
                f"job {each.job.id} was submitted with another job_name or more replicas, so too "
                "many would run at once. Run `p2p batch cancel` first: it loses no answers."
            )
    return loads


def start(run: Run, part: int, lane: str, retry_failed: bool) -> str:
    options = [
        f"--job-name={lane}",
        f"--comment={_tag(run)}{part}:{lane}",
        f"--output={script.log_path(run.client_logs, f'{part_name(part)}-%j.log')}",
    ]
    arguments = [f"--part={part}", *["--retry-failed"] * retry_failed]
    return slurm.submit(run.script_file, options, arguments)


def cancel(run: Run) -> int:
    """How many jobs there were. They are gone on return, so a `submit` can follow at once."""
    seen: set[str] = set()
    deadline = time.monotonic() + _CANCEL_WAIT_S
    with run.alone():
        # A job that was just putting itself back in the queue is caught on the next look.
        for look in range(1, 1000):
            if not (found := live(run)):
                break
            if time.monotonic() > deadline:
                raise P2PError(f"SLURM is still ending job {found[0].job.id}. Look again later.")
            seen.update(each.job.id for each in found)
            # Waiting jobs go first, or each would start as the one before it ends.
            slurm.cancel(each.job.id for each in found if each.job.state == "PENDING")
            slurm.cancel(each.job.id for each in found if not each.is_ending)
            time.sleep(min(3, 0.1 * look))
    return len(seen)


def _tag(run: Run) -> str:
    return f"p2p-batch:{run.key}:"
