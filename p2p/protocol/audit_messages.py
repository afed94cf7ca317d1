"""What an audit is made of, on a link and within the leader's machine. Part of the protocol."""

from typing import Annotated, NamedTuple

import msgspec

from p2p.protocol.stamps import Bytes
from p2p.protocol.wire import Count, Epoch, Name, Value, Wire

MAX_WANTED_RUNS = 64


class Form(Value, frozen=True):
    """Of one array of activations, which has a row for each token."""

    name: Name
    dtype: Name
    row_shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=8)]
    row_bytes: Bytes


class Receipt(Wire):
    """A stage's word that it sent these rows in a step. The leader needs only the forms."""

    forms: tuple[Form, ...]
    digests: list[bytes]  # for each array, those of all its rows
    signature: bytes


class Run(NamedTuple):
    """Some of a step's rows."""

    step: int
    row: Count
    rows: Count


class Excerpt(Wire):
    receipt: Receipt
    data: list[bytes]  # a run's rows, of each array


class WantRows(Wire, tag=30):
    """From the leader: what a stage was sent."""

    number: Count
    epoch: Epoch
    stage: Count
    runs: Annotated[list[Run], msgspec.Meta(max_length=MAX_WANTED_RUNS)]


class Rows(Wire, tag=31):
    number: Count
    excerpts: list[Excerpt]  # for each run, or none


class Trace(Wire, tag=32):
    """From the scheduler: a request has ended, and this is where its tokens went."""

    name: str
    first_epoch: Epoch
    epoch: Epoch  # of its runs
    adapter: str | None
    prompt_len: Count
    tokens: bytes  # an array("I")
    runs: bytes  # an array("Q"), of each run and then the position of its first row


class Uncached(Wire, tag=33):
    """To the scheduler: whether new requests are to pass over the prefix cache."""

    is_on: bool


class Case(Wire):
    """One request, as each stage after the first received it."""

    tokens: list[int]
    prompt_len: int
    adapter: str | None
    start: int  # the first position that has a row
    links: list[list[tuple[Form, bytes]]]  # nothing, where its form changed from step to step


class Batch(Wire, tag=34):
    """From the leader's node to its auditor, which then sends Borrow until it has its Verdicts."""

    setup: bytes  # the frame that configures a worker
    slices: list[list[tuple[int, int]]]  # for each stage but the last, layers to load at once
    is_own: list[bool]
    floors: list[float]  # the least error to expect of each stage, whatever the auditor's own
    has_experts: bool
    cases: list[Case]
    is_urgent: bool


class Borrow(Wire, tag=35):
    """The node answers with the Assignment for these layers."""

    start: int
    stop: int


class Verdict(Wire):
    errors: list[float]  # by stage, as multiples of an honest one's. They end with any that failed
    fault: str = ""


class Verdicts(Wire, tag=36):
    verdicts: list[Verdict]


class Settle(Wire, tag=37):
    """From the scheduler: all requests have ended. The node says when their audits have too."""


class Settled(Wire, tag=38):
    failed: list[str]  # the members that were removed, or failed and are not cleared


AuditMessage = WantRows | Rows | Trace | Uncached | Batch | Borrow | Verdicts | Settle | Settled
