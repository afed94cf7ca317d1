"""A rank above 0 that `--stages` started. Its assignment comes on standard input."""

import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from p2p import logs
from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.node import process, rank
from p2p.settings import Settings
from p2p.transport.options import LinkError


@dataclass(frozen=True)
class Assignment:
    settings: dict[str, Any]
    share: Share
    parent: int


def main() -> int:
    assignment = msgspec.json.decode(sys.stdin.buffer.read(), type=Assignment)
    process.die_with_parent(assignment.parent)
    assignment.share.take()
    settings = Settings(**assignment.settings)
    logs.configure(settings.log_level, settings.rank)
    try:
        rank.follow(settings, assignment.share)
    except LinkError as error:
        print(f"[rank {settings.rank}] error: {error}", file=sys.stderr)
        return 1
    except (P2PError, KeyboardInterrupt):
        return 1  # Rank 0 has been told why, and prints it to the same terminal.
    return 0


if __name__ == "__main__":
    process.run(main)
