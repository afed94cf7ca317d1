"""Replicas as SLURM jobs, one each. A job's comment says whose replica it is."""

from contextlib import suppress

from p2p import files
from p2p.deploy.cluster import script, slurm
from p2p.deploy.cluster.replica import serve_command
from p2p.deploy.cluster.variables import escape
from p2p.deploy.fleet.config import MAX_REPLICAS, Config
from p2p.deploy.fleet.home import Home
from p2p.deploy.fleet.launchers import Job

_WAITING = ("PENDING", "CONFIGURING")
_HOLDING_DEVICES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")


class SlurmLauncher:
    look_every_s = 5.0
    most = 2 * MAX_REPLICAS

    def __init__(self, config: Config, home: Home) -> None:
        self._config, self._home = config, home
        self._nodes = config.nodes or config.stages
        self.devices = self._nodes * (config.gpus_per_node or config.cpus_per_node or 1)
        self._ids: dict[str, str] = {}
        self._ended: dict[str, str] = {}  # the ids that the last look no longer found
        self._alive: set[str] = set()

    def start(self, name: str) -> Job:
        config, folder = self._config, self._home.folder(name)
        flags = [f"--stages={config.stages}"] * (self._nodes == 1) + config.flags
        command = serve_command(config.model, flags, folder, self._nodes, "0.0.0.0")
        options = {
            "job-name": f"{config.job_name or self._home.name}-{name}",
            "comment": self._home.tag + name,
            "output": script.log_path(folder, self._home.log(name).name),
            "no-requeue": None,
        }
        path = folder / "job.sh"
        as_text = {name: text and escape(text) for name, text in config.env_vars.items()}
        config = config.model_copy(update={"env_vars": as_text})
        files.replace(path, script.render(config, self._nodes, command, options).encode())
        self._ids[name] = slurm.submit(path)
        return Job(f"job {self._ids[name]}", waits_for="submitted")

    def stop(self, name: str) -> None:
        slurm.cancel([self._ids[name]])

    def look(self) -> dict[str, Job]:
        tag = self._home.tag
        queued = {job.comment.removeprefix(tag): job for job in slurm.queue(tag)}
        self._ended = {name: job for name, job in self._ids.items() if name not in queued}
        self._ids = {name: job.id for name, job in queued.items()}
        self._alive = {name for name, job in queued.items() if job.state == "RUNNING"}
        return {name: _job(job) for name, job in queued.items()}

    def is_alive(self, name: str) -> bool:
        return name in self._alive

    def ending(self, name: str) -> str:
        job, state = (self._ids | self._ended).get(name), ""
        with suppress(slurm.SlurmError):
            state = slurm.condition(job)[0] if job else ""
        return f"job {job} has ended" + (f" as {state}" if state not in ("", "COMPLETING") else "")


def _job(job: slurm.Queued) -> Job:
    if job.state in _WAITING:
        return Job(f"job {job.id}", waits_for=job.reason.strip("()"))
    where = f"job {job.id}, {job.reason}"
    return Job(where, left_s=job.left_s, is_ending=job.state not in _HOLDING_DEVICES)
