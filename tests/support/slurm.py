"""A real SLURM cluster: munge, a controller and four nodes, in namespaces that end with it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.serving import eventually

NODES = 4
GPUS = 2
MAX_ARRAY_SIZE = 8

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_CONFIG = """\
ClusterName={name}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=100000,bf_interval=1
ReturnToService=2
KillWait=10
MessageTimeout=30
MaxArraySize={array_size}
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=16000 Gres=gpu:{gpus}
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
# Daemons that stay in the foreground, under a shell that is its namespace's first process.
_START = """\
set -e
hostname localhost
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \\
    --pid-file="$PWD/munged.pid" --seed-file="$PWD/munged.seed" &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
for node in "$@"; do slurmd -D -N "$node" & done
wait
"""


class Cluster:
    """Its nodes are NAME1 to NAME4. `prefix` puts it, and its commands, on an emulated host."""

    def __init__(self, name="n", prefix=()):
        for program in ("munged", "slurmctld", "slurmd", "sbatch"):
            assert shutil.which(program, path=_PATH), f"no {program}: see scripts/test-all.sh"
        self.name, self._prefix = name, list(prefix)
        self.nodes = [f"{name}{number}" for number in range(1, NODES + 1)]

    def __enter__(self):
        # A short path, since sockets lie in it.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._configure()
        # With no address but 127.0.0.1, getaddrinfo gives SLURM none at all.
        self.run("ip", "address", "replace", "127.0.0.2/32", "dev", "lo")
        namespaces = ["unshare", "--mount-proc", "--uts", "--pid", "--fork", "--kill-child"]
        orphaned = ["setpriv", "--pdeathsig", "KILL"]
        with (self.folder / "daemons.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*self._prefix, *orphaned, *namespaces, "sh", "-c", _START, "sh", *self.nodes],
                env={"PATH": _PATH} | self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            eventually(self._is_up, 30)
        except AssertionError:
            log = (self.folder / "daemons.log").read_text()
            self.__exit__()
            raise AssertionError(f"SLURM did not start:\n{log[-3000:]}") from None
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command, env=None, cwd=None, check=True):
        """What the command printed."""
        done = subprocess.run(
            [*self._prefix, *map(str, command)],
            env=os.environ
            | {"PATH": _PATH}
            | self.env
            | {k: str(v) for k, v in (env or {}).items()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def jobs(self):
        """The state of each job or array task in the queue, by id."""
        return dict(map(str.split, self.run("squeue", "-h", "-r", "-o", "%i %T").splitlines()))

    def ending(self, job):
        """Waits for a job to leave the queue, and returns its state."""
        eventually(lambda: job not in self.jobs())
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip()

    def wait_until_empty(self):
        eventually(lambda: not self.jobs())

    def clear(self):
        if jobs := self.jobs():
            self.run("scancel", "--quiet", "--full", "--signal=KILL", *jobs, check=False)
            self.run("scancel", "--quiet", *jobs, check=False)
            self.wait_until_empty()

    def _configure(self):
        folder, port = self.folder, 6817
        nodes = [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port + number}"
            for number, node in enumerate(self.nodes, 1)
        ]
        sizes = {"array_size": MAX_ARRAY_SIZE, "gpus": GPUS}
        (folder / "slurm.conf").write_text(
            _CONFIG.format(
                name=self.name, port=port, folder=folder, nodes="\n".join(nodes), **sizes
            )
        )
        devices = ["/dev/null", "/dev/zero"][:GPUS]
        (folder / "gres.conf").write_text("".join(f"Name=gpu File={each}\n" for each in devices))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

    def _is_up(self):
        assert self._process.poll() is None
        if not (self.folder / "slurmctld.pid").exists():
            return False
        states = self.run("sinfo", "-h", "-N", "-o", "%t", check=False).split()
        return states == ["idle"] * NODES
