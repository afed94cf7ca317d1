"""A terminal, with the test as the person at it."""

import os
import pty
import re
import select

PATIENCE_S = 120


class Console:
    def __init__(self):
        self._screen, self._terminal = pty.openpty()
        self._shown = ""

    @property
    def prefix(self):
        """Runs a command at this terminal, if it starts as the leader of a new session."""
        return ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(self._terminal)]

    def wait_for(self, pattern):
        while not (match := re.search(pattern, self._shown)):
            assert select.select([self._screen], [], [], PATIENCE_S)[0], self._shown
            self._shown += os.read(self._screen, 4096).decode()
        self._shown = self._shown[match.end() :]
        return match[0].strip()

    def type(self, text):
        os.write(self._screen, text.encode())

    def ticket(self):
        return self.wait_for(r"endpoint\w+\s")

    def paste(self, ticket):
        self.wait_for(r"Paste rank \d's ticket: ")
        self.type(f" {ticket} \n")
