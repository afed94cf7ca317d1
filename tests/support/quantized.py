"""Tiny checkpoints in each quantized format, packed by other libraries than ours."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file

GROUP = 32
# Left unquantized, on the last stage of any cut.
SKIPPED = "model.layers.5.self_attn.o_proj"
_MATRIX = re.compile(r"(.*\.layers\.\d+\..*_proj\w*)\.weight")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _integers(weight, bits, group, is_symmetric):
    """Codes from 0 up, scales, zero points, and the weight that they stand for."""
    groups, top = weight.unflatten(1, (-1, group or weight.shape[1])), 2**bits - 1
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = (2 * torch.maximum(-low, high) if is_symmetric else high - low) / top
    scales = scales.half().float()
    zeros = torch.full_like(low, top // 2 + 1) if is_symmetric else (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, top)
    restored = ((codes - zeros) * scales).flatten(1)
    return codes.flatten(1).int(), scales[..., 0], zeros[..., 0].int(), restored


def _awq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    codes, scales, zeros, restored = _integers(weight, 4, GROUP, False)
    qweight, qzeros = (awq_pack(each.T, 4, *each.T.shape) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, restored


def _gptq(weight, bits):
    from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

    codes, scales, zeros, restored = _integers(weight, bits, GROUP, True)
    return {
        "qweight": gptq_pack(codes.T, bits, *codes.T.shape),
        "qzeros": pack_cols(zeros.T - 1, bits, *zeros.T.shape),
        "scales": scales.T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // GROUP,
    }, restored


def _w4a16(weight, is_symmetric):
    codes, scales, zeros, restored = _integers(weight, 4, GROUP, is_symmetric)
    stored = {"weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4)}
    if not is_symmetric:
        stored["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return stored | {"weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, restored


def _w8a8(weight):
    codes, scales, _, restored = _integers(weight, 8, None, True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, restored


def _fp8(weight, block, name="weight_scale"):
    """A block of None is the whole matrix, and a width of None its whole width."""
    rows, columns = (
        size or whole for size, whole in zip(block or (0, 0), weight.shape, strict=True)
    )
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)
    scales = scales[0] / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales if block else scales[0, 0]}, codes.float() * spread


def _mxfp4(weight):
    """gpt-oss keeps a layer's experts as [expert, input, output]."""
    groups = weight.mT.unflatten(-1, (-1, 32))
    powers = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**powers)[..., None] - _E2M1).abs().argmin(-1)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    stored = {"blocks": blocks, "scales": (powers[..., 0] + 127).to(torch.uint8)}
    return stored, (_E2M1[codes] * 2**powers).flatten(-2).mT


def _compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", SKIPPED, "re:.*mlp.gate$"],
    }


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_UNQUANTIZED = [SKIPPED, *(f"model.layers.{n}.mlp.gate" for n in range(6))]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _UNQUANTIZED}
_GPTQ = {"quant_method": "gptq", "group_size": GROUP, "desc_act": False, "sym": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
SCHEMES = {
    "awq": (_awq, _AWQ | {"version": "gemm", "modules_to_not_convert": [SKIPPED, "mlp.gate."]}),
    # With no list, vLLM tells from the tensors which layers are quantized.
    "awq-unlisted": (_awq, _AWQ | {"version": "gemm"}),
    "gptq": (lambda w: _gptq(w, 4), _GPTQ | {"bits": 4}),
    "gptq-8": (lambda w: _gptq(w, 8), _GPTQ | {"bits": 8, "dynamic": {f"-:{SKIPPED}": {}}}),
    "fp8": (lambda w: _fp8(w, None), _FP8),
    "fp8-block": (
        lambda w: _fp8(w, (GROUP, GROUP), "weight_scale_inv"),
        _FP8 | {"weight_block_size": [GROUP, GROUP]},
    ),
    "fp8-channel": (
        lambda w: _fp8(w, (1, None)),
        _compressed(
            "float-quantized",
            {"num_bits": 8, "type": "float", "strategy": "channel"},
            _BY_TOKEN | {"type": "float"},
        ),
    ),
    "w4a16": (lambda w: _w4a16(w, True), _compressed("pack-quantized", _INT4)),
    "w4a16-zeros": (
        lambda w: _w4a16(w, False),
        _compressed("pack-quantized", _INT4 | {"symmetric": False}),
    ),
    "w8a8": (
        _w8a8,
        _compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}, _BY_TOKEN),
    ),
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
}


def quantize(source, folder, scheme):
    """Saves a quantized copy in `folder`, and puts its dequantized weights into `source`."""
    pack, stated = SCHEMES[scheme]
    shutil.copytree(source, folder)
    plain = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    tensors = {}
    for name, weight in plain.items():
        if scheme == "mxfp4" and name.endswith("_proj"):
            stored, plain[name] = pack(weight)
            tensors |= {f"{name}_{key}": value for key, value in stored.items()}
        elif scheme == "mxfp4" and name.endswith("_proj_bias"):  # vLLM holds these in 16 bits.
            tensors[name] = plain[name] = weight.bfloat16().float()
        elif scheme != "mxfp4" and (found := _MATRIX.fullmatch(name)) and found[1] != SKIPPED:
            stored, plain[name] = pack(weight)
            tensors |= {f"{found[1]}.{key}": value for key, value in stored.items()}
        else:
            tensors[name] = weight
    for place, held in ((source, plain), (folder, tensors)):
        held = {name: tensor.contiguous() for name, tensor in held.items()}
        save_file(held, place / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
