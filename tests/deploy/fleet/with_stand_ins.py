"""The `p2p` command, with stand-ins for replicas, and with its fixed waits made short."""

import sys
from pathlib import Path

from p2p.cli.main import program
from p2p.deploy.cluster import replica
from p2p.deploy.fleet import control, run, scaling
from p2p.deploy.fleet import replica as probes
from p2p.deploy.fleet.launchers import local, slurm
from p2p.serve import refusals

replica.P2P = (sys.executable, "-I", "-S", str(Path(__file__).with_name("stand_in.py")))
run._STEP_S, run._SAVE_EVERY_S = 0.05, 0.1
probes._PROBE_EVERY_S, probes._PROBE_GAP_S = 0.1, 0.02
control._LAST_WORDS_S, control._STEADY_S = 1.5, 0.5
scaling._FIRST_BACKOFF_S = 0.5
local._KILL_AFTER_S = 0.5
slurm.SlurmLauncher.look_every_s = 0.3
refusals.BROKEN_WAIT_S, refusals.RETRY_AFTER_S = 2, 1
program()
