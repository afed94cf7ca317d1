"""Stages for tests: as threads of this process, as processes, or played by hand on raw iroh."""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from p2p.transport.identity import id_of, key_from_seed
from p2p.transport.mesh import Mesh
from p2p.transport.options import LinkOptions

PATIENCE_S = 30


def seed_id(seed):
    return id_of(key_from_seed(seed))


def free_ports(count):
    sockets = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(count)]
    for each in sockets:
        each.bind(("0.0.0.0", 0))
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def ring_options(size, first_seed=0, host="127.0.0.1"):
    """Options for each rank of a ring in which a stage is given only the next one."""
    ports = free_ports(size)
    names = [f"{seed_id(first_seed + rank)}@{host}:{ports[rank]}" for rank in range(size)]
    return [
        {
            "rank": rank,
            "world_size": size,
            "seed": first_seed + rank,
            "port": ports[rank],
            "relay": "off",
            "peers": names[(rank + 1) % size],
        }
        for rank in range(size)
    ]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class ThreadStage:
    """Starts joining at once. `events` holds (rank, frame) and (rank, reason), in order."""

    def __init__(self, on_frame=None, **fields):
        self.options = LinkOptions(**fields)
        self.events = queue.Queue()
        self.mesh = Mesh(self.options, on_frame or self._record, self._record)
        self.joining = Future()
        threading.Thread(target=self._join, daemon=True).start()

    def _record(self, rank, what):
        self.events.put((rank, what))

    def _join(self):
        try:
            self.joining.set_result(self.mesh.join())
        except Exception as error:
            self.joining.set_exception(error)

    def next_event(self):
        return self.events.get(timeout=PATIENCE_S)

    def error(self):
        return str(self.joining.exception(PATIENCE_S))

    def stop(self):
        self.mesh.close()


def assert_linked(stages):
    """All have joined, and every link carries a frame each way."""
    for stage in stages:
        stage.joining.result(PATIENCE_S)
    by_rank = {stage.options.rank: stage for stage in stages}
    for rank, stage in by_rank.items():
        for other in stage.options.linked_ranks:
            token = os.urandom(8)
            stage.mesh.send(other, token)
            assert by_rank[other].next_event() == (rank, token)


class ProcessStage:
    def __init__(self, log, prefix=(), **fields):
        self.log = log
        commands, writer = os.pipe()
        self._commands = os.fdopen(writer, "w")
        script = Path(__file__).with_name("stage.py")
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, script, json.dumps(fields, default=str), str(commands)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[commands],
                start_new_session=True,
            )
        os.close(commands)
        self.events = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.events.put(json.loads(line))
        self.events.put({"event": "exit"})

    def expect(self, name):
        event = self.events.get(timeout=PATIENCE_S)
        assert event["event"] == name, (event, self.log.read_text())
        return event

    def tell(self, *command):
        print(json.dumps(command), file=self._commands, flush=True)

    def ask(self, *command):
        self.tell(*command)
        return self.expect(command[0])

    def finish(self):
        self._commands.close()
        return self.process.wait(PATIENCE_S)

    def stop(self):
        self.process.kill()
        self.finish()
