"""A stage with no model, as a process: `python stage.py OPTIONS_JSON`.

It prints one JSON line for each event, echoes frames that start with `?`, and takes one command
a line on the descriptor named by its second argument.
"""

import ctypes
import json
import logging
import os
import queue
import sys
import time
from dataclasses import asdict
from pathlib import Path

from p2p.errors import P2PError
from p2p.transport.mesh import Mesh
from p2p.transport.options import LinkOptions


def report(event, **details):
    os.write(1, json.dumps({"event": event, **details}).encode() + b"\n")


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    fields = json.loads(sys.argv[1])
    paths = {name: Path(fields[name]) for name in ("rendezvous", "key_file") if name in fields}
    echoes = queue.Queue()

    def on_frame(rank, frame):
        if frame[:1] == b"?":
            mesh.send(rank, b"!", frame[1:])
        elif frame[:1] == b"!":
            echoes.put(frame)
        else:
            report("frame", rank=rank, size=len(frame))

    def echo(rank, size):
        payload, started = os.urandom(size), time.perf_counter()
        mesh.send(rank, b"?", payload)
        frame = echoes.get()
        report("echo", seconds=time.perf_counter() - started, same=bytes(frame[1:]) == payload)

    def hold_gil(seconds):
        report("holding")
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))
        report("released")

    commands = {
        "echo": echo,
        "hold_gil": hold_gil,
        "send": lambda rank, size: mesh.send(rank, bytes(size)),
        "status": lambda rank: report("status", **asdict(mesh.status(rank))),
    }
    options = LinkOptions(**fields | paths)
    with Mesh(options, on_frame, lambda rank, why: report("lost", rank=rank, reason=why)) as mesh:
        mesh.join()
        report("joined")
        for line in os.fdopen(int(sys.argv[2])):
            name, *arguments = json.loads(line)
            commands[name](*arguments)


if __name__ == "__main__":
    try:
        main()
    except P2PError as error:
        report("error", message=str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
