"""What the estimate predicts for a case of `p2p bench`."""

import math
from pathlib import Path

from p2p.cli.estimate.probe import probe_cpu
from p2p.cli.estimate.reading import read_model
from p2p.errors import P2PError
from p2p.planning.devices import Device
from p2p.planning.placement import Deployment, estimate
from p2p.planning.precision import VALUE_BYTES
from p2p.planning.throughput import Link, Load, Predicted, Speed
from p2p.shards.locate import locate
from p2p.shards.plan import Split, split_text


def predict_case(
    model: Path | str,
    *,
    requests: int,
    prompt_tokens: float,
    output_tokens: int,
    split: Split | None = None,
    stages: int = 2,
    rtt_ms: float = 0,
    mbit_s: float | None = None,
    activations: str = "exact",
    cpu: Device | None = None,
    emulated_step_ms: float | None = None,
    emulated_width: int = 5120,
) -> Speed:
    """Stages on one core each, at the default cut; or emulated ones, if their step is given."""
    link = Link(rtt_ms / 1e3, mbit_s * 1e6 if mbit_s else math.inf)
    load = Load(requests, max(1, round(prompt_tokens)), output_tokens)
    if emulated_step_ms is not None:
        spent = {"step time": emulated_step_ms / 1e3}
        ring = Predicted([lambda _: spent] * stages, link, emulated_width * VALUE_BYTES, load)
        return ring.speed(requests)

    split = split or locate(str(model), 0, stages).split
    assert split is not None
    devices = [cpu or probe_cpu()] * len(split)
    deployment = Deployment(read_model(str(model)), devices, link, load, activations == "int8")
    if speed := estimate(deployment, split).speed:
        return speed
    raise P2PError(f"{model}, cut {split_text(split)}, does not fit this machine's free memory.")
