"""What a stage runs on. Every constant that the estimate assumes of a device is here."""

import re
from dataclasses import dataclass, replace

from p2p.errors import P2PError
from p2p.protocol.pool_messages import Machine
from p2p.shards.files import GIB

MAX_GPUS = 64

# What kernels reach of a datasheet's figures, and what vLLM takes of a GPU's memory.
_BANDWIDTH_SHARE = 0.8
_COMPUTE_SHARE = 0.65
_MEMORY_SHARE = 0.92


@dataclass(frozen=True)
class Overheads:
    """Seconds that go to neither weights nor KV cache."""

    step_s: float
    handover_s: float  # for a step that comes or goes by a link
    layer_s: float  # for each layer of a step
    request_s: float  # for each request of a step, on every stage
    schedule_s: float  # for each request of a step, on rank 0
    sample_s: float  # and on the last stage
    all_reduce_s: float = 0.0  # twice a layer, on a stage of several GPUs


GPU_OVERHEADS = Overheads(1e-3, 0, 30e-6, 3e-6, 10e-6, 3e-6, 10e-6)
CPU_OVERHEADS = Overheads(3e-3, 1e-3, 30e-6, 60e-6, 100e-6, 80e-6)
# Attention's rate over the matrix product's. On AVX2 both multiply in float32, so they are nearer.
CPU_ATTENTION_SHARE, AVX2_ATTENTION_SHARE = 0.25, 0.6


@dataclass(frozen=True)
class Device:
    """One GPU's or CPU's sustained rates, and how many of them the stage has."""

    name: str
    memory_bytes: float  # what vLLM may take
    bytes_per_s: float
    flops: float
    flops_8_bit: float
    attention_flops: float
    overheads: Overheads
    peer_bytes_per_s: float = 25e9  # to the stage's other GPUs: PCIe 4.0, unless there is NVLink
    count: int = 1
    is_cpu: bool = False
    offered_bytes: float | None = None  # to a pool, for weights and KV cache


def measured(machine: Machine) -> Device:
    return Device(
        machine.name,
        machine.usable_bytes,
        machine.bytes_per_s,
        machine.flops,
        machine.flops,
        machine.attention_flops,
        CPU_OVERHEADS if machine.is_cpu else GPU_OVERHEADS,
        count=machine.count,
        is_cpu=machine.is_cpu,
        offered_bytes=machine.offered_bytes,
    )


def gpu(
    name: str, gib: float, gb_per_s: float, tflops: float, fp8: bool = False, nvlink_gb_s: float = 0
) -> Device:
    """From datasheet figures. `tflops` is for dense 16-bit products that add up in float32."""
    flops = tflops * 1e12 * _COMPUTE_SHARE
    device = Device(
        name,
        gib * GIB * _MEMORY_SHARE,
        gb_per_s * 1e9 * _BANDWIDTH_SHARE,
        flops,
        flops * (2 if fp8 else 1),
        flops,
        GPU_OVERHEADS,
    )
    one_way = nvlink_gb_s * 1e9 / 2 * _BANDWIDTH_SHARE
    return replace(device, peer_bytes_per_s=one_way or device.peer_bytes_per_s)


PRESETS = {
    device.name: device
    for device in (
        gpu("rtx3090", 24, 936, 71),
        gpu("rtx4090", 24, 1008, 165, fp8=True),
        gpu("l40s", 45, 864, 362, fp8=True),
        gpu("a100", 80, 2039, 312, nvlink_gb_s=600),
        gpu("h100", 80, 3350, 989, fp8=True, nvlink_gb_s=900),
        gpu("h200", 140, 4800, 989, fp8=True, nvlink_gb_s=900),
    )
}

_NUMBER = r"([0-9]{1,6}(?:\.[0-9]{1,6})?)"


def parse_gpus(text: str) -> Device:
    """A preset or `GIB:GB_PER_S:TFLOPS`, after an optional count: `4xh100`, `16:450:60`."""
    found = re.fullmatch(r"(?:([0-9]{1,4})[x\u00d7*])?(.*)", re.sub(r"[\s_-]", "", text.lower()))
    assert found is not None
    count, name = int(found[1] or 1), found[2]
    if not 0 < count <= MAX_GPUS:
        raise P2PError(f"a stage can have from 1 to {MAX_GPUS} GPUs, not {count}.")
    numbers = None if "-" in text else re.fullmatch(":".join([_NUMBER] * 3), name)
    if numbers and all(figures := [float(number) for number in numbers.groups()]):
        return replace(gpu(name, figures[0], figures[1], figures[2]), count=count)
    if name in PRESETS:
        return replace(PRESETS[name], count=count)
    raise P2PError(
        f"{text[:40]!r} is no device. Give cpu, one of {', '.join(PRESETS)}, or GiB of memory, "
        "GB/s and TFLOPS, all above zero, as in 16:450:60. For several GPUs in a stage: 4xh100."
    )
