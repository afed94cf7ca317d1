"""The progress bar."""

import os
import pty
import re
import select
import sys
import termios

import pytest

from p2p import logs


@pytest.fixture
def screen():
    """A terminal's file, and a function that waits for a pattern to be drawn on it."""
    shown, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))

    def wait_for(pattern):
        text = b""
        while not re.search(pattern.encode(), text):
            assert select.select([shown], [], [], 20)[0], text
            text += os.read(shown, 4096)

    with os.fdopen(terminal, "w") as file:
        yield file, wait_for
    os.close(shown)


def test_a_terminal_shows_speed_before_a_row_ends_and_counts_earlier_rows(screen, monkeypatch):
    terminal, wait_for = screen
    monkeypatch.setattr(sys, "stderr", terminal)
    with logs.Progress(10, "row", done=6) as bar:
        bar.add_tokens(50)
        wait_for(r"6/10 \[\d\d:\d\d<\?, .*\d tokens/s\]")
        bar.advance("1 failed")
        wait_for(r"7/10 \[\d\d:\d\d<\d\d:\d\d, .*\d tokens/s, 1 failed\]")


def test_a_log_gets_a_plain_line_and_no_bar(capsys):
    logs.configure()
    with logs.Progress(3, "row", done=1) as bar:
        for _ in range(2):
            bar.add_tokens(5)
            bar.advance()
    logged = capsys.readouterr().err
    assert re.fullmatch(r"100%\|#+\| 3/3 \[[^\r\n]* tokens/s\]\n", logged)
