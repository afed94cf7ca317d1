"""`p2p ...` on a machine that says it is $SLOWER times as slow as it measured.

Equal machines on a busy host can measure far enough apart for one to take the other's place.
"""

import os

from msgspec.structs import replace

from p2p.cli.main import program
from p2p.node.pool.crew import Crew

measure = Crew.measure


def modestly(crew, devices):
    slower = float(os.environ["SLOWER"])
    return tuple(replace(m, bytes_per_s=m.bytes_per_s / slower) for m in measure(crew, devices))


if __name__ == "__main__":
    Crew.measure = modestly
    program()
