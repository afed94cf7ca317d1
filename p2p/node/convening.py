"""How rank 0 and the other ranks come to agree, each time that they meet."""

from contextlib import suppress
from importlib.metadata import version

from p2p.machine.devices import Share
from p2p.node.draft_model import Drafter
from p2p.protocol import handshake, options
from p2p.protocol.messages import Hello, Plan, Setup
from p2p.settings import Settings
from p2p.shards.locate import StageSource
from p2p.transport.channel import Channel, StageLost


def hello(settings: Settings, source: StageSource, drafter: Drafter, share: Share) -> Hello:
    return Hello(
        vllm_version=version("vllm").partition("+")[0],
        kind=source.kind,
        index=source.index,
        count=source.count,
        num_layers=source.num_layers,
        split=source.split,
        revision=source.revision,
        checkpoint_dtype=source.checkpoint_dtype,
        fingerprint=source.fingerprint,
        layers_fingerprint=source.layers_fingerprint,
        config=handshake.comparable_config(source.config, source.kind == "renumbered"),
        options=options.matched(settings.engine_options) | drafter.to_match,
        shares_device=share.stages_on_gpu > 1,
        digest=source.digest(),
        as_shard=hello(settings, source.as_shard, drafter, share) if source.as_shard else None,
    )


class Convener:
    """Rank 0's side. What it has decided once holds for every later meeting."""

    def __init__(self, channel: Channel, own: Hello, layers: tuple[int, ...] | None) -> None:
        self._channel, self._own, self._layers = channel, own, layers
        self.split: tuple[int, ...] = ()
        self.shared_devices: list[bool] = []
        self._setup: Setup | None = None

    def convene(self) -> None:
        """Wait until all stages have met and agree."""
        while True:
            with suppress(StageLost):
                return self._agree()

    def set_up(self, setup: Setup) -> None:
        self._setup = setup
        self._channel.tell_neighbours(setup)

    def _agree(self) -> None:
        channel = self._channel
        channel.join()
        channel.tell_neighbours(self._own)
        by_rank = {0: self._own}
        while len(by_rank) < channel.stages:
            received = channel.receive(Hello)
            by_rank[received.sender] = received.message
        hellos = [by_rank[rank] for rank in sorted(by_rank)]
        split = handshake.agree(hellos, self._layers)
        if self.split not in ((), split):
            raise handshake.Disagreement(
                f"the new stage's shard is of the cut {split}, but rank 0 runs {self.split}."
            )
        self.split, self.shared_devices = split, [each.shares_device for each in hellos]
        channel.tell_neighbours(Plan(split))
        if self._setup is not None:
            channel.tell_neighbours(self._setup)


def attend(channel: Channel, own: Hello) -> Plan:
    """Another rank's side."""
    channel.join()
    channel.send(0, own)
    channel.receive(Hello)
    return channel.receive(Plan).message
