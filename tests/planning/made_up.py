"""A model and members for the pool's planner, from numbers alone."""

from p2p.planning.model import from_config
from p2p.planning.pool import PoolPlacer
from p2p.protocol.pool_messages import Catalog, Machine, Part, Path, Presence
from p2p.protocol.standing import Member
from p2p.shards.config import parse_config

GIB = 2**30


def llama(layers=32, **more):
    """Each layer takes about 0.41 GiB, and 16 MiB more for a request of 4,096 tokens."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": layers}
    config = sizes | heads | {"tie_word_embeddings": False} | more
    return from_config(parse_config(config, ""), "", "")


def placer(model, leader="lead"):
    count = len(model.layers)
    parts = [Part(f"{n}.safetensors", int(0.41 * GIB), None, (n,)) for n in range(count)]
    return PoolPlacer(model, Catalog("", "", count, parts, None, {}, None, "exact"), leader, 4096)


def gpu(gib, speed=1.0, is_cpu=False):
    rates = 8e11 * speed, 1e14 * speed, 1e14 * speed
    return Machine("GPU", is_cpu, 1, int((gib + 4) * GIB), int(gib * GIB), *rates)


def members(machines, rtt_s=lambda one, other: 0.001):
    """`machines` has a device, or a list of them, by name."""
    return {
        name: Member(
            name,
            presence=Presence(
                "",
                machines=tuple(own) if isinstance(own, list) else (own,),
                disk_bytes=2**50,
                paths={o: Path(rtt_s(name, o), 1e9) for o in {*machines, "lead"} - {name}},
            ),
        )
        for name, own in machines.items()
    }
