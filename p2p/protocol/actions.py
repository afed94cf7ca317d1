"""What the ring's state machine asks its node to do."""

from typing import NamedTuple

from p2p.protocol.audit_messages import Case
from p2p.protocol.messages import Message, Plan

SCHEDULER = "scheduler"  # stands where a node's id would, for the process beside the leader


class Send(NamedTuple):
    to: str
    message: Message


class Load(NamedTuple):
    """Start a worker for this stage, in place of any that it has."""

    stage: int
    split: tuple[int, ...]


class Seek(NamedTuple):
    """Whether to look for missing nodes, and help others to find theirs."""

    is_on: bool


class Heed(NamedTuple):
    """In a pool: the leader has said this."""

    message: Message


class Judge(NamedTuple):
    """In a pool: have the auditor check these requests."""

    plan: Plan
    cases: list[Case]
    is_urgent: bool  # a member has failed, and so answers are in doubt


class Expel(NamedTuple):
    """In a pool: put this member out for good."""

    node: str


class Say(NamedTuple):
    text: str
    is_warning: bool


class Exit(NamedTuple):
    failure: str | None


Action = Send | Load | Seek | Heed | Judge | Expel | Say | Exit
