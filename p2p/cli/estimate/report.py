"""An estimate as plain values, and as text."""

import math
from dataclasses import asdict
from typing import Any

from p2p.planning.placement import Deployment, Estimate
from p2p.planning.stage import Stage
from p2p.shards.files import size_text
from p2p.shards.plan import split_text

FORMAT_VERSION = 1


def as_values(deployment: Deployment, found: Estimate) -> dict[str, Any]:
    model = deployment.model
    return {
        "version": FORMAT_VERSION,
        "parameters": model.parameters,
        "weights": model.precision.name,
        "sizes_from": "config" if model.no_headers else "headers",
        "activation_bytes_per_token": round(model.activation_bytes(deployment.int8)),
        "fits": found.speed is not None,
        "layers": list(found.split),
        "stages": [
            {
                "device": _device_name(stage),
                "weight_bytes": round(stage.weight_bytes),
                "kv_cache_bytes": round(stage.kv_room),
            }
            for stage in found.stages
        ],
        "kv_tokens": found.kv_tokens,
        "requests_at_once": found.at_once,
        "speed": found.speed and asdict(found.speed),
        "notes": _notes(deployment, found),
    }


def as_text(deployment: Deployment, found: Estimate) -> str:
    model, load, link = deployment.model, deployment.load, deployment.link
    billions = model.parameters / 1e9
    lines = [
        f"{billions:.{1 if billions >= 1 else 3}f} billion parameters, {model.precision.name}, "
        f"{len(model.layers)} layers",
        f"{'stage':>5}  {'device':>12}  {'layers':>7}  {'weights':>10}  {'KV cache':>10}",
    ]
    for rank, stage in enumerate(found.stages):
        layers = f"{stage.layers[0]}-{stage.layers[-1]}"
        room = size_text(stage.kv_room) if stage.kv_room > 0 else "none"
        weights = size_text(stage.weight_bytes)
        lines.append(
            f"{rank:>5}  {_device_name(stage):>12}  {layers:>7}  {weights:>10}  {room:>10}"
        )

    rows = {"cut": f"--layers {split_text(found.split)}"}
    each = f"{load.prompt_tokens:,} tokens of prompt and {load.output_tokens:,} of answer"
    rows["requests"] = f"{load.requests:,}, with {each}"
    if len(found.stages) > 1:
        rate = "no cap" if math.isinf(link.bits_per_s) else f"{link.bits_per_s / 1e6:,g} Mbit/s"
        token = size_text(model.activation_bytes(deployment.int8))
        rows["link"] = f"{link.rtt_s * 1e3:g} ms round trip, {rate}, {token} a token"
    if speed := found.speed:
        rows |= {
            "fits": f"yes: KV cache for {found.kv_tokens:,} tokens",
            "running at once": f"{found.at_once:,}",
            "tokens per second": _rounded(speed.tokens_per_s),
            "time per token": f"{_rounded(speed.ms_per_token)} ms",
            "first token, alone": f"{_rounded(speed.ttft_ms)} ms",
            "limited by": speed.limit,
        }
    else:
        rows["fits"] = f"no: {_why_not(deployment, found)}"
    lines += [f"{label + ':':20}{value}" for label, value in rows.items()]
    return "\n".join([*lines, *(f"note: {note}" for note in _notes(deployment, found))])


def _rounded(value: float) -> str:
    """Three digits are more than an estimate is good for."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _device_name(stage: Stage) -> str:
    device = stage.device
    return device.name if device.count == 1 else f"{device.count}x{device.name}"


def _why_not(deployment: Deployment, found: Estimate) -> str:
    rooms = [stage.kv_room for stage in found.stages]
    if (least := min(rooms)) <= 0:
        return (
            f"rank {rooms.index(least)} lacks {size_text(-least)} for its weights. "
            "Add a stage, or use a quantized model."
        )
    return (
        f"the KV cache holds {found.kv_tokens:,} tokens, and one request has "
        f"{deployment.load.length:,}. Add a stage, or shorten the requests."
    )


def _notes(deployment: Deployment, found: Estimate) -> list[str]:
    model, load, devices = deployment.model, deployment.load, deployment.devices
    notes = []
    if model.no_headers:
        notes.append(f"sizes assume the usual layers for this config: {model.no_headers}.")
    if model.context and load.length > model.context:
        notes.append(f"these requests are longer than the model's {model.context:,} positions.")
    elif found.speed and any(s.kv_bytes(model.context or 0) > s.kv_room for s in found.stages):
        notes.append(f"{model.context:,} positions do not fit. Run with --max-model-len auto.")
    if found.speed and found.at_once < min(load.requests, deployment.max_running or load.requests):
        notes.append("the KV cache makes some requests wait for others to end.")
    if any(device.count > 1 for device in devices):
        notes.append("give a stage of several GPUs --tensor-parallel-size.")
    needs_gpu = model.precision.bits < 16 or model.config.number("kv_lora_rank")
    if needs_gpu and any(device.is_cpu for device in devices):
        notes.append("a CPU stage cannot run quantized weights or latent attention.")
    if not all(device.is_cpu for device in devices):
        notes.append("GPU figures come from datasheets, and have not been checked on a GPU.")
    return notes
