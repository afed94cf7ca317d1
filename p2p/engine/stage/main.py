"""A worker's process, up to the point where it needs vLLM."""

import socket
from collections.abc import Sequence
from contextlib import suppress

from p2p import logs
from p2p.engine import environment
from p2p.engine.failures import explained
from p2p.engine.stage.siblings import Siblings
from p2p.errors import P2PError
from p2p.node.holding import Holding
from p2p.node.pipe import Pipe
from p2p.node.process import set_title
from p2p.protocol import messages, options


def run_worker(holdings: Sequence[Holding], leads: bool, stage: int, node: socket.socket) -> None:
    """Until the node ends it. `leads` is whether that node is the leader."""
    holding = next(each for each in holdings if each.settings.rank == stage)
    settings, pipe = holding.settings, Pipe(node)
    set_title(f"worker-{stage}")
    holding.share.take()
    logs.configure(settings.log_level, stage)

    def give_up(error: P2PError) -> None:
        pipe.send(messages.encode(messages.farewell(stage, error)))

    with suppress(EOFError):
        assignment = messages.decode(pipe.receive()[0])
        environment.prepare(stage, assignment.split, settings.log_level)

        def follow_first(siblings: Siblings, index: int) -> None:
            set_title(f"worker-{stage}.{index}")
            from p2p.engine.stage.tensor_parallel import follow_first_worker

            follow_first_worker(holding, assignment, siblings, index)

        try:
            # They are forked before anything has touched a device.
            siblings = Siblings(stage, options.workers(settings.engine_options), follow_first)
            siblings.watch(give_up)
            with explained(stage, "starting"):
                from p2p.engine.stage.loop import StageLoop
            StageLoop(pipe, holding, assignment, siblings, leads, give_up).run()
        except P2PError as error:
            give_up(error)
