"""What a pool's leader and its members tell each other. Part of the protocol, like `messages`.

Each message but `Failure` and `Broken` states all that holds now, so the latest alone counts.
"""

from typing import Annotated, Literal

import msgspec

from p2p.protocol.stamps import Bytes
from p2p.protocol.wire import Count, Epoch, Name, Seconds, Value, Wire

MAX_MEMBERS = 128
MAX_DEVICES = 16  # of one member
MAX_PARTS = 100_000
MAX_WANTED_BYTES = 4 * 2**20

Text = Annotated[str, msgspec.Meta(max_length=2000)]
Rate = Annotated[float, msgspec.Meta(ge=1, le=1e18)]
Address = Annotated[str, msgspec.Meta(max_length=300)]


class Machine(Value, frozen=True):
    """The CPU, a GPU or a tensor-parallel group, as its member measured it."""

    name: Name
    is_cpu: bool
    count: Annotated[int, msgspec.Meta(ge=1, le=64)]
    usable_bytes: Bytes  # of each GPU
    offered_bytes: Bytes  # for weights and KV cache, in all
    bytes_per_s: Rate
    flops: Rate
    attention_flops: Rate


class Hold(Value, frozen=True):
    """A worker's job. It does not depend on the rest of the plan, so a worker can outlive that."""

    device: Count
    start: Count
    stop: Count
    kv_bytes: Bytes

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)

    def __str__(self) -> str:
        return f"layers {self.start} to {self.stop - 1}"


class Path(Value, frozen=True):
    """From a member to another. With no round trip, it cannot be reached."""

    rtt_s: Seconds | None
    bytes_per_s: Rate | None = None  # of what comes back
    direct: bool = True


class Place(Value, frozen=True):
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=32)] = ()
    relay: Address | None = None


class Part(Value, frozen=True):
    """One of the files that a model is handed out in."""

    name: Annotated[
        str, msgspec.Meta(pattern=r"\A(draft/)?\w[\w.-]{0,99}\.(json|py|safetensors)\Z")
    ]
    size: Bytes
    # None if only the Hub has its bytes.
    blake3: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None
    layers: tuple[Count, ...]  # a stage with any of these needs it; every stage, if there are none

    def is_for(self, layers: range) -> bool:
        return not self.layers or any(layer in layers for layer in self.layers)


class Catalog(Wire, tag=20):
    """The model, as data."""

    id: Name
    name: Text
    num_layers: Count
    parts: Annotated[list[Part], msgspec.Meta(max_length=MAX_PARTS)]
    commit: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")] | None  # if it is on the Hub
    options: dict[str, str]  # see options.handed_out
    speculation: dict[str, int | str] | None
    activations: Literal["exact", "int8"]

    def parts_for(self, layers: range) -> list[int]:
        return [number for number, part in enumerate(self.parts) if part.is_for(layers)]


class Presence(Wire, tag=21):
    """From a member, whenever any of it changes."""

    catalog: Name
    place: Place = Place()
    machines: Annotated[tuple[Machine, ...], msgspec.Meta(max_length=MAX_DEVICES)] | None = None
    disk_bytes: Bytes = 0  # for weights
    parts: frozenset[Count] = frozenset()  # that it has on disk
    paths: Annotated[dict[Name, Path], msgspec.Meta(max_length=MAX_MEMBERS)] = {}  # noqa: RUF012
    running: tuple[Hold, ...] = ()
    obeyed: Count = 0  # the latest orders whose weights it has, and whose workers have loaded
    is_leaving: bool = False
    problem: Text = ""  # why it can hold no layers for now
    # Only ever shown.
    doing: Text = ""
    done_bytes: Bytes = 0
    total_bytes: Bytes = 0
    fetched_bytes: Bytes = 0
    complaint: Text = ""  # the latest, of another member


class Entry(Wire):
    name: Name
    place: Place
    parts: bytes  # a bit for each, set if it has that part


class Directory(Wire, tag=22):
    """Who is in the pool, by id. A member takes calls from these alone."""

    members: Annotated[dict[Name, Entry], msgspec.Meta(max_length=MAX_MEMBERS)]


class Orders(Wire, tag=23):
    """What a member is to hold and run."""

    number: Count = 0
    fetch: tuple[Hold, ...] = ()  # whose weights it is to have
    run: tuple[Hold, ...] = ()  # its workers. Any other is to end
    calls: tuple[bytes, ...] = ()  # frames that load a worker before it is in a plan
    stock: tuple[Count, ...] = ()  # parts to keep against a loss, as far as its disk allows
    next_nodes: tuple[Name, ...] = ()  # that it passes steps to, or soon will
    role: Text = ""


class Failure(Wire, tag=24):
    """A member's worker has ended."""

    hold: Hold
    reason: str
    kind: Literal["left", "stopped", "failed", "final"]


class Broken(Wire, tag=25):
    """A member has lost its link with this stage."""

    epoch: Epoch
    stage: Count
    reason: Text


class Dismissal(Wire, tag=26):
    """The member is to end, with an error unless it had asked to go."""

    error: Text | None


class Startup(Wire, tag=27):
    """From the scheduler: the frames that take any worker through vLLM's start-up."""

    calls: tuple[bytes, ...]
    max_model_len: Count


class Pace(Wire, tag=28):
    """From the scheduler: its load, and the mean of the steps since it last said."""

    epoch: Epoch
    requests: Count
    context: float
    tokens: float
    sampled: float
    busy_s: list[float]  # by stage


class Want(Wire, tag=29):
    """On a link of its own: some bytes of a part, or with no part, zeros by which to time it."""

    catalog: Name
    part: Count | None
    start: Bytes
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_WANTED_BYTES)]


PoolMessage = (
    Catalog | Presence | Directory | Orders | Failure | Broken | Dismissal | Startup | Pace | Want
)
