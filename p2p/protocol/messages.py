"""Every message that stages exchange, and its encoding.

A frame is two bytes of protocol version and one MessagePack value. Tags are numbers, so renaming
a class changes nothing on the wire. Any other change to this file needs a new version.
"""

from typing import Annotated, Literal

import msgspec

from p2p.errors import P2PError
from p2p.protocol.speculation import MAX_DRAFT_TOKENS
from p2p.protocol.stamps import Bytes, StageTime
from p2p.protocol.wire import Count, Seconds, Wire

PROTOCOL_VERSION = 4
MAX_NAME_CHARS = 100

Scalar = bool | int | float | str | None
BlockIds = tuple[list[Count], ...]  # a list for each KV cache group

# All that rank 0 can ask of another stage, other than to run a step.
Method = Literal[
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
    "get_supported_tasks",
    "reset_mm_cache",
    "reset_encoder_cache",
]

# Rank 0 answers these alone: vLLM reads only the first answer, and requests hold no media.
ANSWERED_BY_RANK_0 = ("get_supported_tasks", "reset_mm_cache", "reset_encoder_cache")


class ProtocolError(P2PError):
    """A peer sent something that this protocol does not allow."""


class Array(Wire):
    dtype: str
    shape: tuple[Count, ...]
    data: memoryview


class Hello(Wire, tag=1):
    """What a stage holds and runs. Rank 0 and each other rank swap these first."""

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
    as_shard: "Hello | None" = None  # the same, if its name rightly calls it a prime-vllm shard


class Plan(Wire, tag=2):
    """The stages agree, and may fetch their weights."""

    split: tuple[Count, ...]


class Setup(Wire, tag=3):
    """Rank 0's model-wide engine options."""

    options: dict[str, Scalar]
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_DRAFT_TOKENS)] = 0
    limits: dict[str, Count] = msgspec.field(default_factory=dict)  # see options.LIMITS


class Call(Wire, tag=4):
    method: Method
    args: bytes


class Reply(Wire, tag=5):
    value: bytes
    process: Count = 0  # drawn at random by each process, so rank 0 can tell one that started again


class NewRequest(Wire):
    id: str
    token_ids: list[Count]  # the prompt, then whatever was generated before a preemption
    prompt_len: Count
    num_computed_tokens: Count
    replay_start: Count
    block_ids: BlockIds
    sampling: bytes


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
    # Guesses to check, which `num_tokens` counts.
    drafts: dict[str, list[Count]] = msgspec.field(default_factory=dict)
    drafts_wanted: Count = 0  # of the last stage's drafter, for each request's next step
    skip_drafts: bool = False  # no request here will have a next step to use them in
    # From the results that came back since the last step, whether or not their requests go on.
    sampled: dict[str, Sampled] = msgspec.field(default_factory=dict)


class Logprobs(Wire):
    token_ids: Array
    values: Array
    ranks: Array
    row_starts: list[Count] | None


class Result(Wire, tag=7):
    """What the last stage sampled in a step."""

    number: int
    request_ids: list[str]
    tokens: list[list[Count]]
    logprobs: Logprobs | None
    prompt_logprobs: dict[str, Logprobs]
    prompt_token_logprobs: dict[str, Array]
    times: list[StageTime]
    drafts: list[list[Count]] = msgspec.field(default_factory=list)  # for all requests, or none
    draft_s: Seconds = 0.0  # the part of the last stage's work that went to its drafter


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


class Report(Wire, tag=11):
    """How a stage and its link to the next are doing. Only ever shown."""

    host: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]
    device: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]
    requests: Count
    peak_bytes: Bytes
    peak_device_bytes: Bytes
    direct: bool = True
    rtt_s: Seconds = 0.0
    bytes_per_s: Bytes = 0


Message = Hello | Plan | Setup | Call | Reply | Step | Result | Finish | Abort | Ready | Report

_VERSION = PROTOCOL_VERSION.to_bytes(2, "big")
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> tuple[bytes, bytes]:
    """The parts of the message's frame."""
    return _VERSION, _encoder.encode(message)


def decode(frame: bytes | memoryview, sender: int, receiver: int, stages: int) -> Message:
    """The message in a frame. Its arrays are views of the frame."""
    if len(frame) > 2 and frame[:2] != _VERSION:
        raise ProtocolError(
            f"stages disagree on the protocol version: rank {receiver} has {PROTOCOL_VERSION}, "
            f"rank {sender} has {int.from_bytes(frame[:2], 'big')}. "
            "Install the same p2p-vllm on both."
        )
    try:
        message: Message = _decoder.decode(frame[2:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"rank {sender} sent rank {receiver} a bad message: {error}") from None
    if not _may_send(message, sender, receiver, stages):
        name = type(message).__name__
        raise ProtocolError(f"rank {sender} may not send rank {receiver} a {name} message.")
    return message


def _may_send(message: Message, sender: int, receiver: int, stages: int) -> bool:
    match message:
        case Step():
            return sender == receiver - 1
        case Result():
            return sender == stages - 1 and receiver == 0
        case Plan() | Setup() | Call() | Ready():
            return sender == 0
        case Reply() | Report():
            return receiver == 0
        case Hello():
            return 0 in (sender, receiver)
        case Finish():
            return receiver != 0
        case Abort():
            return True
