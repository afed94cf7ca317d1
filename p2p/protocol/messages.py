"""Every message between nodes, workers and the scheduler, and its encoding.

A frame is a header and one MessagePack value. Tags are numbers, so renaming a class changes nothing
on the wire. Any other change to this file needs a new version.
"""

import struct
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from p2p.errors import FatalError, P2PError
from p2p.protocol.audit_messages import AuditMessage
from p2p.protocol.pool_messages import Hold, PoolMessage
from p2p.protocol.speculation import MAX_DRAFT_TOKENS
from p2p.protocol.stamps import Bytes, StageTime
from p2p.protocol.wire import Count, Epoch, Name, Seconds, Wire

PROTOCOL_VERSION = 10

Scalar = bool | int | float | str | list[str] | None
BlockIds = tuple[list[Count], ...]  # a list for each KV cache group

# All that the scheduler can ask of a stage, other than to run a step.
Method = Literal[
    "configure",
    "load",
    "adopt_block_sizes",
    "get_kv_cache_layer_configs",
    "set_mamba_block_size",
    "extensible_kv_cache_unsupported_reason",
    "disable_extensible_kv_cache",
    "get_supported_kv_cache_layouts",
    "set_kv_cache_layout",
    "determine_available_memory",
    "update_max_model_len",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "extend_kv_cache",
    "set_reasoning",
    "use_adapters",
    "add_adapter",
    "set_key",
]


class ProtocolError(P2PError):
    """A peer sent something that this protocol does not allow."""


class Array(Wire):
    dtype: str
    shape: tuple[Count, ...]
    data: memoryview


class Offer(Wire):
    """What a node has for a stage."""

    vllm_version: str
    kind: Literal["shard", "whole", "renumbered"]
    index: Count | None
    count: Count | None
    num_layers: Count
    split: tuple[Count, ...] | None
    revision: str | None
    checkpoint_dtype: str
    fingerprint: str
    layers_fingerprint: str | None
    # Values as text, only ever compared and printed.
    config: dict[str, str]
    options: dict[str, str]
    shares_device: bool
    digest: str | None = None  # a closer fingerprint, where the stage can give one
    as_shard: "Offer | None" = None  # the same, if its name rightly calls it a prime-vllm shard
    has_draft_head: bool = False
    wants_draft_head: bool = True  # rank 0's word counts


class Hello(Wire, tag=1):
    """A node has all its links, and waits for a plan."""

    offers: list[Offer]


class Stage(Wire):
    node: Name
    layers: Count
    shares_device: bool = False
    # In a pool: which of the node's devices, and its room for KV cache.
    device: Count = 0
    kv_bytes: Bytes = 0
    has_draft_head: bool = False  # on fixed ranks: the model's own is here, and may be used


Stages = tuple[Stage, ...]


def holds(stages: Stages) -> list[tuple[str, Hold]]:
    """Each stage's node, and the job of its worker."""
    stops = accumulate(stage.layers for stage in stages)
    return [
        (stage.node, Hold(stage.device, stop - stage.layers, stop, stage.kv_bytes))
        for stage, stop in zip(stages, stops, strict=True)
    ]


class Plan(Wire, tag=2):
    """Which node holds which layers, in the order that steps go."""

    epoch: Epoch
    stages: tuple[Stage, ...]
    kept_tokens: Count = 0  # see evidence.kept_tokens. With none, it is not audited

    @property
    def split(self) -> tuple[int, ...]:
        return tuple(stage.layers for stage in self.stages)


Errand = Literal["measuring", "auditing"]


class Assignment(Wire, tag=3):
    """From a node to its worker, first of all. It never crosses a link."""

    split: tuple[int, ...]
    folder: str  # the model's config, tokenizer and remote code
    tensors: dict[str, tuple[str, str]]  # each one's file, and its name there
    speculation: dict[str, Any] | None
    # In a pool, a worker takes all before it for one stage, and all after it for another.
    hold: Hold | None = None
    settings: dict[str, Any] = msgspec.field(default_factory=dict)  # that differ from its node's
    has_draft_head: bool = False  # for the scheduler: the last stage's
    errand: Errand | None = None  # for a pool's worker that holds no layers


class Setup(Wire):
    """The arguments of `configure`: the leader's model-wide engine options."""

    options: dict[str, Scalar]
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_DRAFT_TOKENS)] = 0
    limits: dict[str, Count] = msgspec.field(default_factory=dict)  # see options.LIMITS
    drafts_by_mtp: bool = False


class Call(Wire, tag=4):
    method: Method
    args: bytes


class Reply(Wire, tag=5):
    value: bytes


class NewRequest(Wire):
    id: str
    token_ids: list[Count]  # the prompt, then whatever was generated before a preemption
    prompt_len: Count
    num_computed_tokens: Count
    replay_start: Count
    block_ids: BlockIds
    sampling: bytes | None  # None for a stage in the middle
    adapter: str | None = None


class RunningRequests(Wire):
    """Parallel lists, one entry for each request that the stages already hold."""

    ids: list[str]
    block_ids: list[BlockIds | None]
    num_computed_tokens: list[Count]
    num_output_tokens: list[Count]


class Sampled(Wire):
    """What a request gained in a step: the drafts that were accepted, and one token more."""

    tokens: list[Count]
    num_rejected: Count


class Anchor(NamedTuple):
    """Where a request's tokens in a step begin, whatever it ran before, and the first of them."""

    position: Count
    token: Count


class Suggestion(Wire):
    """What a draft model expects after a path of drafts, which follows a true token."""

    request_id: str
    after: Count  # that token's position
    path: Annotated[list[Count], msgspec.Meta(max_length=1024)]
    tokens: dict[Count, Annotated[float, msgspec.Meta(ge=0, le=1)]]  # each with its chance


class Grammar(Wire):
    request_ids: list[str]
    shape: tuple[Count, Count]
    deflated_mask: bytes


class Step(Wire, tag=6):
    """One scheduled batch: all that a stage needs to run it."""

    number: int
    new: list[NewRequest]
    running: RunningRequests
    num_tokens: dict[str, Count]
    finished: list[str]
    preempted: list[str]
    blocks_to_zero: list[Count] | None
    block_copies: list[tuple[Count, Count]] | None
    grammar: Grammar | None
    activations: dict[str, Array]
    times: list[StageTime]
    # Draft tokens to check, which `num_tokens` counts.
    drafts: dict[str, list[Count]] = msgspec.field(default_factory=dict)
    drafts_wanted: Count = 0  # of the last stage's drafter, for each request's next step
    skip_drafts: bool = False  # no request here will have a next step to use them in
    # From the results that came back since the last step, whether or not their requests go on.
    sampled: dict[str, Sampled] = msgspec.field(default_factory=dict)
    # By KV cache group and request: where a recurrent state is to be kept, and in which block.
    checkpoints: dict[Count, dict[str, tuple[Count, Count]]] | None = None
    anchors: dict[str, Anchor] = msgspec.field(default_factory=dict)
    is_window: bool = False  # of one request's tree, others of which may be in flight
    sealed: bytes = b""  # its text, for the last stage alone
    # In a pool that audits: the leader's signature on the schedule, and the sender's on the rows.
    vouched: bytes = b""
    signed: bytes = b""


class Logprobs(Wire):
    token_ids: Array
    values: Array
    ranks: Array
    row_starts: list[Count] | None


class Result(Wire, tag=7):
    """What the last stage sampled in a step. It names no request if it skipped a window."""

    number: int
    request_ids: list[str]
    tokens: list[list[Count]]
    logprobs: Logprobs | None
    prompt_logprobs: dict[str, Logprobs]
    prompt_token_logprobs: dict[str, Array]
    times: list[StageTime]
    drafts: list[list[Count]] = msgspec.field(default_factory=list)  # for all requests, or none
    draft_s: Seconds = 0.0  # the part of the last stage's work that went to its drafter
    suggestions: list[Suggestion] = msgspec.field(default_factory=list)


class Drafted(Wire, tag=15):
    """From the last stage, between results."""

    suggestion: Suggestion


class Finish(Wire, tag=8):
    """The run ended well."""


class Abort(Wire, tag=9):
    """The ring is broken. The reason names the stage at fault, and is passed on unchanged."""

    reason: str
    # Who then waits for the ring to form again: all, those that have seen it run, or no one.
    # A stage that was "stopped" went on purpose, and all wait for it too.
    kind: Literal["left", "stopped", "failed", "final"] = "failed"
    culprit: Count | None = None


class Ready(Wire, tag=10):
    """Every stage has started, and steps may follow."""

    epoch: Epoch


class Report(Wire, tag=11):
    """How a stage and its link to the next are doing."""

    host: Name = ""
    device: Name = ""
    requests: Count = 0
    peak_bytes: Bytes = 0
    peak_device_bytes: Bytes = 0
    direct: bool = True
    rtt_s: Seconds = 0.0
    bytes_per_s: Bytes = 0
    block_bytes: Bytes = 0  # of its KV cache
    drafts_ahead: bool = False  # whether it sends Drafted


class Done(Wire, tag=12):
    """From a worker to its node, for a step that gave nothing to pass on."""


class Refusal(Wire, tag=13):
    """From the scheduler: a newcomer does not fit the ring that has run."""

    epoch: Epoch
    reason: str


class Pardon(Wire, tag=14):
    """A request was to blame for the workers that crashed, so their restarts do not count."""


Routed = Call | Reply | Step | Result | Drafted | Report
Control = Hello | Plan | Assignment | Finish | Abort | Ready | Done | Refusal | Pardon
Message = Routed | Control | PoolMessage | AuditMessage
ROUTED = get_args(Routed)  # A node passes these on by their headers, unread.


class Header(NamedTuple):
    kind: type
    epoch: int
    stage: int  # that a step or a call goes to, or that an answer comes from


_HEADER = struct.Struct(">HBQH")  # the protocol's version first, whatever else changes
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Message)}
_DECODERS = {kind: msgspec.msgpack.Decoder(kind) for kind in _KINDS.values()}
_encoder = msgspec.msgpack.Encoder()


def encode(message: Message, epoch: int = 0, stage: int = 0) -> tuple[bytes, bytes]:
    """The parts of the message's frame."""
    header = _HEADER.pack(PROTOCOL_VERSION, message.__struct_config__.tag, epoch, stage)
    return header, _encoder.encode(message)


def header_of(frame: bytes | memoryview) -> Header:
    """The errors here read on from "rank 1 sent rank 0"."""
    if len(frame) > 2 and (version := frame[0] << 8 | frame[1]) != PROTOCOL_VERSION:
        raise ProtocolError(
            f"a message of protocol version {version}, and not {PROTOCOL_VERSION}. "
            "Install the same p2p-vllm on both."
        )
    if len(frame) < _HEADER.size or frame[2] not in _KINDS:
        raise ProtocolError("a bad message.")
    _, tag, epoch, stage = _HEADER.unpack_from(frame)
    return Header(_KINDS[tag], epoch, stage)


def decode(frame: bytes | memoryview) -> Any:
    """The message in a frame. Its arrays are views of the frame."""
    try:
        return _DECODERS[header_of(frame).kind].decode(frame[_HEADER.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a bad message: {error}.") from None


def farewell(rank: int, error: BaseException) -> Abort:
    reason = str(error) if "rank " in str(error) else f"rank {rank} stopped: {error}"
    return Abort(reason, "final" if isinstance(error, FatalError) else "failed", rank)
