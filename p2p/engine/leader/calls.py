"""vLLM's start-up calls to the stages, kept so that a stage that joins later can be given them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from p2p.engine import values
from p2p.engine.stage.kv_room import ALLOCATING, kv_bytes
from p2p.errors import P2PError
from p2p.protocol.messages import Abort, Call, Method, ProtocolError, Reply
from p2p.transport.channel import Channel, RingBroken, StageLost

# A newcomer must answer these as the stage before it did.
_DESCRIBING = ("load", "get_kv_cache_layer_configs", "extensible_kv_cache_unsupported_reason")


class _Made(NamedTuple):
    call: Call
    answers: dict[int, bytes]  # packed, since vLLM changes some of them as it plans


class Calls:
    def __init__(self, channel: Channel, take_turns: bool, convene: Callable[[], None]) -> None:
        """`convene` waits until the stages have met again and agree."""
        self._channel, self._convene = channel, convene
        followers = range(1, channel.stages)
        # Stages that share a GPU go one by one, or each would measure the other's memory.
        self._take_turns = take_turns
        self._turns = [[rank] for rank in followers] if take_turns else [list(followers)]
        self._made: list[_Made] = []
        self.kv_block_bytes = [0] * channel.stages
        self.kv_blocks: dict[int, int] = {}  # that each stage above 0 holds, if it has a cache
        self.processes: dict[int, int] = {}  # which one last answered for each rank

    def ask(self, method: Method, args: tuple[Any, ...], own: Callable[[], Any]) -> list[Any]:
        """Every stage's answer. `own` gives rank 0's."""
        call = Call(method, values.pack(args))
        is_sent = not self._take_turns
        if is_sent:
            self._send([call], self._turns[0])
        answers = {0: own()}
        while len(answers) < self._channel.stages:
            try:
                for ranks in self._turns:
                    if not is_sent:
                        self._send([call], ranks)
                    answers |= self._gather([call], ranks)[0]
            except StageLost:
                answers, is_sent = {0: answers[0]}, False
                self.repeat()
        self._made.append(_Made(call, {r: values.pack(a) for r, a in answers.items() if r}))
        if method == "initialize_from_config":
            self.kv_block_bytes = [kv_bytes(config) // config.num_blocks for config in args[0]]
        return [answers[rank] for rank in range(self._channel.stages)]

    def repeat(self) -> None:
        """After a loss: return when every stage is back, and has answered every call so far."""
        channel = self._channel
        while True:
            try:
                self._convene()
                for ranks in self._turns:
                    self._repeat_to(ranks)
                return
            except StageLost:
                continue
            except RingBroken:
                raise
            except P2PError as error:
                # A newcomer that does not fit stops. The stages that have run wait for another.
                channel.lose(Abort(str(error)))
                if not channel.has_run:
                    raise

    def _repeat_to(self, ranks: Sequence[int]) -> None:
        for batch in self._batches():
            calls = [made.call for made in batch]
            self._send(calls, ranks)
            for made, answers in zip(batch, self._gather(calls, ranks), strict=True):
                for rank, answer in answers.items():
                    self._check(made, rank, answer)

    def _batches(self) -> Iterator[list[_Made]]:
        """Calls that can be sent without waiting for answers, which saves round trips.

        A newcomer is checked before it allocates its KV cache.
        """
        batch: list[_Made] = []
        for made in self._made:
            batch.append(made)
            if made.call.method == "determine_available_memory" or made is self._made[-1]:
                yield batch
                batch = []

    def _check(self, made: _Made, rank: int, answer: Any) -> None:
        if made.call.method in _DESCRIBING and values.pack(answer) != made.answers[rank]:
            raise P2PError(
                f"the new rank {rank} needs another kind of KV cache than the one it replaces. "
                "Start it with the same options, on the same kind of device."
            )

    def _send(self, calls: Sequence[Call], ranks: Sequence[int]) -> None:
        for rank in ranks:
            for call in calls:
                self._channel.send(rank, call)

    def _gather(self, calls: Sequence[Call], ranks: Sequence[int]) -> list[dict[int, Any]]:
        """For each call, the answers by rank."""
        answers: list[dict[int, Any]] = [{} for _ in calls]
        while late := [rank for rank in ranks if rank not in answers[-1]]:
            method = calls[sum(late[0] in each for each in answers)].method
            task = "fetch and load weights" if method == "load" else f"finish {method}"
            names = " and ".join(f"rank {rank}" for rank in late)
            received = self._channel.receive(Reply, waiting_for=f"{names} to {task}")
            rank, reply = received.sender, received.message
            if rank not in late:
                raise P2PError(f"rank {rank} answered a call that was not made.")
            call, unanswered = next(
                pair for pair in zip(calls, answers, strict=True) if rank not in pair[1]
            )
            unanswered[rank] = answer = values.unpack(reply.value)
            self.processes[rank] = reply.process
            if call.method in ALLOCATING and answer is not None:
                if type(answer) is not int or answer < 1:
                    raise ProtocolError(f"rank {rank} did not say how many KV blocks it holds.")
                self.kv_blocks[rank] = answer
        return answers
