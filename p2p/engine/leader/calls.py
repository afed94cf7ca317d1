"""vLLM's start-up calls to the stages, kept so that they can be made again in each new epoch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from p2p.engine import values
from p2p.engine.kv_room import ALLOCATING
from p2p.engine.leader.ring import Ring, RingBroken, StageLost
from p2p.errors import P2PError
from p2p.protocol import messages, sealing
from p2p.protocol.messages import Call, Method, ProtocolError, Reply
from p2p.shards.adapters import Adapter
from p2p.shards.plan import layers_of

# On fixed ranks, a newcomer must answer these as the stage before it did.
_DESCRIBING = ("load", "get_kv_cache_layer_configs", "extensible_kv_cache_unsupported_reason")
_TASKS = {"configure": "fetch its weights", "load": "load its weights"}


class _Made(NamedTuple):
    call: Call
    answers: list[bytes]  # packed, since vLLM changes some of them as it plans


class Calls:
    def __init__(self, ring: Ring, model_config: Any) -> None:
        self._ring, self._model_config = ring, model_config
        self._adapters: Sequence[Adapter] | None = None
        self._made: list[_Made] = []
        self._turns: list[list[int]] = []
        self.kv_blocks: dict[int, int] = {}  # that each stage holds, if it has a cache
        self.join()

    def ask(self, method: Method, args: tuple[Any, ...]) -> list[Any]:
        """Every stage's answer."""
        call = Call(method, values.pack(args))
        [answers] = self._through_losses(lambda: self._exchange([call]))
        self._made.append(_Made(call, list(map(values.pack, answers))))
        return answers

    def give(self, adapters: Sequence[Adapter]) -> None:
        """From now on, each plan's stages are sent their parts of these, and its ends a key."""
        self._adapters = adapters
        self._through_losses(self._hand_out)

    def _through_losses(self, work: Callable[[], Any]) -> Any:
        while True:
            try:
                return work()
            except StageLost:
                self.join()
            except ProtocolError as error:
                self._ring.lose(error)
                self.join()

    def _hand_out(self) -> None:
        """Unlike the other calls, these differ by stage, and no spare may see them."""
        if self._adapters is None:
            return
        ring = self._ring
        if ring.stages > 2 and not self._model_config.requires_raw_input_tokens:
            call = Call("set_key", values.pack((sealing.new_key(),)))
            self._send_each(dict.fromkeys([0, ring.stages - 1], call), "take their key")
        if self._adapters:
            self._send_adapters(self._adapters)

    def _send_each(self, calls: dict[int, Call], task: str) -> None:
        for stage, call in calls.items():
            self._ring.send(stage, call)
        while calls:
            stage = self._ring.receive(Reply, waiting_for=f"the stages to {task}").stage
            if calls.pop(stage, None) is None:
                raise ProtocolError(f"rank {stage} answered a call that was not made.")

    def _send_adapters(self, adapters: Sequence[Adapter]) -> None:
        ring, digests = self._ring, {each.name: each.digest for each in adapters}
        assert ring.joined is not None
        [lacking] = self._exchange([Call("use_adapters", values.pack((digests,)))])
        split = ring.joined.split
        for adapter in adapters:
            calls = {}
            for stage, names in enumerate(lacking):
                if type(names) is list and adapter.name in names:
                    part = adapter.part(layers_of(split, stage), sum(split))
                    given = adapter.name, adapter.digest, adapter.config, part
                    calls[stage] = Call("add_adapter", values.pack(given))
            self._send_each(calls, f"load the adapter {adapter.name}")

    def answers(self, method: Method) -> list[Any]:
        """What the stages of the present plan said to the latest such call."""
        packed = next(made for made in reversed(self._made) if made.call.method == method).answers
        return [values.unpack(each, self._model_config) for each in packed]

    @property
    def frames(self) -> tuple[bytes, ...]:
        """Every call so far, of an epoch that no plan has."""
        return tuple(b"".join(messages.encode(made.call)) for made in self._made)

    def join(self) -> None:
        """Return when there is a new plan, whose stages have answered every call so far."""
        ring = self._ring
        while True:
            # Stages that share a GPU go one by one, or each would measure the other's memory.
            take_turns = any(stage.shares_device for stage in ring.join().stages)
            stages, self.kv_blocks = range(ring.stages), {}
            self._turns = [[stage] for stage in stages] if take_turns else [list(stages)]
            try:
                self._repeat()
                return self._hand_out()
            except StageLost:
                continue
            except RingBroken:
                raise
            except P2PError as error:
                ring.refuse(str(error))

    def _repeat(self) -> None:
        for batch in self._batches():
            for made, answers in zip(batch, self._exchange([m.call for m in batch]), strict=True):
                packed = list(map(values.pack, answers))
                if made.call.method in _DESCRIBING and not self._ring.is_pool:
                    for stage in (n for n, each in enumerate(packed) if each != made.answers[n]):
                        raise P2PError(
                            f"the new rank {stage} needs another kind of KV cache than the one it "
                            "replaces. Start it with the same options, on the same kind of device."
                        )
                made.answers[:] = packed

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

    def _exchange(self, calls: Sequence[Call]) -> list[list[Any]]:
        """For each call, the answers by stage."""
        answers: list[list[Any]] = [[] for _ in range(self._ring.stages)]
        for stages in self._turns:
            for stage in stages:
                for call in calls:
                    self._ring.send(stage, call)
            while late := [stage for stage in stages if len(answers[stage]) < len(calls)]:
                method = calls[len(answers[late[0]])].method
                names = " and ".join(f"rank {stage}" for stage in late)
                task = _TASKS.get(method, f"finish {method}")
                stage, reply, *_ = self._ring.receive(Reply, waiting_for=f"{names} to {task}")
                if stage not in late:
                    raise P2PError(f"rank {stage} answered a call that was not made.")
                answers[stage].append(self._read(stage, calls[len(answers[stage])], reply))
        return [list(each) for each in zip(*answers, strict=True)]

    def _read(self, stage: int, call: Call, reply: Reply) -> Any:
        answer = values.unpack(reply.value, self._model_config)
        if call.method in ALLOCATING and answer is not None:
            if type(answer) is not int or answer < 1:
                raise ProtocolError(f"rank {stage} did not say how many KV blocks it holds.")
            self.kv_blocks[stage] = answer
        return answer
