"""The leader's end of its auditor: a process that lives for one batch of requests."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise

from p2p.errors import P2PError
from p2p.node.pool.crew import Crew
from p2p.node.pool.model import Shared
from p2p.node.pool.stock import Stock
from p2p.planning.precision import activation_bits
from p2p.protocol import messages
from p2p.protocol.actions import Judge
from p2p.protocol.audit_messages import Batch, Borrow, Verdict
from p2p.protocol.messages import Abort, holds
from p2p.protocol.pool_messages import Hold
from p2p.settings import Settings
from p2p.shards.plan import possible_cuts

SLICE_BYTES = 128 * 2**20  # of stored weights, unless one layer is larger
# A GPU may round activations or its KV cache to so many bits, as the auditor's CPU never does.
_ROUNDING = {8: 0.06, 4: 0.25}


def batch_of(
    shared: Shared,
    settings: Settings,
    setup: bytes,
    is_cpu: Callable[[str, int], bool],
    order: Judge,
) -> Batch:
    stages, given = holds(order.plan.stages)[:-1], settings.engine_options
    cache = str(given.get("kv_cache_dtype", "auto"))
    bits = [activation_bits(shared.sizes.config), *(n for n in _ROUNDING if f"p{n}" in cache)]
    bits += [8] * bool(given.get("quantization") or "int8" in cache)
    floor = _ROUNDING.get(min(bits), 0.0)
    return Batch(
        setup,
        [list(pairwise(_edges(shared, hold.layers))) for _, hold in stages],
        [node == stages[0][0] for node, _ in stages],
        [0.0 if is_cpu(node, hold.device) else floor for node, hold in stages],
        shared.sizes.has_experts,
        order.cases,
        order.is_urgent,
    )


def _edges(shared: Shared, layers: range) -> Iterator[int]:
    catalog, start = shared.catalog, layers.start
    yield start
    cuts = [cut for cut in possible_cuts(shared.sizes.config) if start < cut < layers.stop]
    for cut, following in pairwise([*cuts, layers.stop]):
        if (
            sum(catalog.parts[n].size for n in catalog.parts_for(range(start, following)))
            > SLICE_BYTES
        ):
            yield (start := cut)
    yield layers.stop


def judge(crew: Crew, stock: Stock, batch: Batch) -> list[Verdict]:
    """It blocks."""
    with crew.errand(0, "auditing") as auditor:
        auditor.send(messages.encode(batch))
        try:
            while isinstance(said := messages.decode(auditor.receive()[0]), Borrow):
                hold = Hold(0, said.start, said.stop, 0)
                stock.borrow(stock.catalog.parts_for(hold.layers))
                auditor.send(messages.encode(crew.assign(stock, hold)))
        finally:
            with suppress(P2PError):
                stock.borrow([])
    if isinstance(said, Abort):
        raise P2PError(said.reason.replace("rank 0", "the auditor"))
    return list(said.verdicts)
