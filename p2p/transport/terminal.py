"""Asks the person at the terminal for the next stage."""

import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from p2p.transport.options import LinkError


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def say(self, text: str) -> None:
        os.write(self._descriptor, text.encode())

    def ask(self, question: str, give_up: Callable[[], bool]) -> str | None:
        """The next line that is typed, or None once `give_up` is true."""
        self.say(question)
        while not give_up():
            if select.select([self._descriptor], [], [], 0.1)[0]:
                if line := os.read(self._descriptor, 65536):
                    return line.decode(errors="replace").strip()
                self.say("\n")
                raise LinkError("no next stage was given. Type its ticket, or set IROH_PEER_ID.")
        self.say("\n")
        return None


@contextmanager
def open_terminal() -> Iterator[Terminal | None]:
    """The terminal, even if stdin carries prompts. None if nobody could answer there."""
    try:
        name = os.ttyname(0) if os.isatty(0) else "/dev/tty"
        descriptor = os.open(name, os.O_RDWR | os.O_NOCTTY)
    except OSError:
        # After `su`, the terminal that stdin holds may not be opened again by its name.
        descriptor = os.dup(0) if os.isatty(0) else -1
    if descriptor < 0:
        yield None
        return
    try:
        yield None if _in_background(descriptor) else Terminal(descriptor)
    finally:
        os.close(descriptor)


def _in_background(descriptor: int) -> bool:
    """A background job that reads from its terminal is stopped without a word."""
    try:
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:
        return False
