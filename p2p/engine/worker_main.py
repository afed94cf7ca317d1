"""A worker's process, up to the point where it needs vLLM."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress

from p2p import logs
from p2p.engine import environment
from p2p.engine.failures import explained
from p2p.engine.stage.siblings import Siblings
from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.machine.priority import give_way
from p2p.node.holding import Seat
from p2p.node.pipe import Pipe
from p2p.node.process import set_title
from p2p.protocol import messages, options
from p2p.protocol.audit_messages import Verdicts
from p2p.protocol.messages import Assignment, Message
from p2p.protocol.pool_messages import Presence

SeatFor = Callable[[int, Assignment], Seat]  # takes the node's number for the worker


def run_worker(seat_for: SeatFor, leads: bool, number: int, node: socket.socket) -> None:
    """Until the node ends it. `leads` is whether that node is the leader."""
    pipe = Pipe(node)
    set_title(f"worker-{number}")
    with suppress(EOFError):
        assignment = messages.decode(pipe.receive()[0])
        seat = seat_for(number, assignment)
        (Share(gpu="") if assignment.errand == "auditing" else seat.share).take()
        if assignment.errand is None:
            return _run(pipe, seat, assignment, leads)
        try:
            with explained(0, assignment.errand):
                said = _measure(seat) if assignment.errand == "measuring" else _audit(pipe, seat)
        except P2PError as error:
            said = messages.farewell(0, error)
        pipe.send(messages.encode(said))


def _run(pipe: Pipe, seat: Seat, assignment: Assignment, leads: bool) -> None:
    settings, stage = seat.settings, seat.settings.rank
    logs.configure(settings.log_level, None if assignment.hold else stage)
    environment.prepare(stage, assignment.split, settings.log_level)

    def give_up(error: P2PError) -> None:
        pipe.send(messages.encode(messages.farewell(stage, error)))

    def follow_first(siblings: Siblings, index: int) -> None:
        set_title(f"worker-{stage}.{index}")
        from p2p.engine.stage.tensor_parallel import follow_first_worker

        follow_first_worker(seat, assignment, siblings, index)

    try:
        # They are forked before anything has touched a device.
        siblings = Siblings(stage, options.workers(settings.engine_options), follow_first)
        siblings.watch(give_up)
        with explained(stage, "starting"):
            from p2p.engine.stage.loop import StageLoop
        StageLoop(pipe, seat, assignment, siblings, leads, give_up).run()
    except P2PError as error:
        give_up(error)


def _measure(seat: Seat) -> Message:
    environment.prepare(0, (), seat.settings.log_level)
    from p2p.engine.stage import probe

    return Presence("", machines=(probe.measure(),))


def _audit(pipe: Pipe, seat: Seat) -> Message:
    set_title("auditor")
    if not (ordered := messages.decode(pipe.receive()[0])).is_urgent:
        give_way()
    environment.prepare(0, (), seat.settings.log_level)
    if not environment.is_debug():
        logging.disable(logging.WARNING)  # The stages have said the same.
    from p2p.engine.audit import batch

    return Verdicts(batch.judge(pipe, seat.settings, ordered))
