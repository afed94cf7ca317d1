"""When each token leaves the engine."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from p2p.engine.leader.generator import Generator


@contextmanager
def arrivals(generator: "Generator") -> Iterator[dict[str, list[float]]]:
    """For each request, the `perf_counter` of each token. Tokens of one trip share theirs."""
    core = generator.engine.engine_core
    get_output = core.get_output
    times: dict[str, list[float]] = defaultdict(list)

    def stamped() -> Any:
        batch = get_output()
        now = [time.perf_counter()]
        for output in batch.outputs:
            if output.new_token_ids:
                times[output.request_id] += now * len(output.new_token_ids)
        return batch

    core.get_output = stamped
    try:
        yield times
    finally:
        del core.get_output
