"""How long a pool's planner takes for 64 nodes and 126 layers: python -m benchmarks.planner"""

import random
import time

from p2p.cli.estimate.reading import read_model
from p2p.planning.pool import PoolPlacer
from p2p.protocol.pool_messages import Catalog, Machine, Path, Presence
from p2p.protocol.standing import Member
from p2p.shards.files import GIB


def main() -> None:
    model, rng = read_model("examples/models/llama-3.1-405b-fp8.json"), random.Random(0)
    places = {str(number): complex(rng.random(), rng.random()) for number in range(64)}
    members = {}
    for name, place in places.items():
        size, speed = rng.choice([24, 48, 80]) * GIB, rng.uniform(0.5, 3)
        machine = Machine("", False, 1, size, size, speed * 8e11, speed * 1e14, speed * 1e14)
        paths = {other: Path(0.1 * abs(place - at), 1e8) for other, at in places.items()}
        presence = Presence("", machines=(machine,), paths=paths, disk_bytes=2**50)
        members[name] = Member(name, presence=presence)
    for requests in (1, 256):
        placer = PoolPlacer(model, Catalog("", "", 126, [], None, {}, None, "exact"), "0", 8192)
        started = time.perf_counter()
        stages = placer.best(members, requests) or ()
        took = f"{time.perf_counter() - started:.2f} s, for {len(stages)} stages"
        print(f"a load of {requests}: {took}")


if __name__ == "__main__":
    main()
