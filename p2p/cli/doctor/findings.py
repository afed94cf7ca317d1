"""What a check found, and how it is shown."""

from dataclasses import dataclass
from typing import Literal

from p2p.transport.peers import printable


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "skipped", "warning", "FAILED"]
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.level:<8} {self.subject:<9} {printable(self.text)}"
        return f"{line}\n{'':<8} {'fix':<9} {printable(self.fix)}" if self.fix else line


def ok(subject: str, text: str) -> Finding:
    return Finding("ok", subject, text)


def skipped(subject: str, text: str) -> Finding:
    return Finding("skipped", subject, text)


def warning(subject: str, text: str, fix: str) -> Finding:
    return Finding("warning", subject, text, fix)


def failed(subject: str, text: str, fix: str) -> Finding:
    return Finding("FAILED", subject, text, fix)


def from_error(subject: str, error: Exception) -> Finding:
    """A P2PError gives its cause in the first sentence, and the fix after it."""
    cause, _, fix = str(error).partition(". ")
    return failed(subject, cause, fix)
