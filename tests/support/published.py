"""Rewrites a float checkpoint as each quantizer publishes one, beside its twin in floats."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from math import ceil

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
LEFT_ALONE = "model.layers.1.self_attn.k_proj"  # between two quantized parts of one projection


def _words(codes, bits, order=None):
    """Unsigned codes along the last axis, the first in the lowest bits."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    codes = codes[..., order] if order else codes
    return (codes << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def _integers(weight, bits, *, group=GROUP, symmetric=False, shuffled=False):
    """Unsigned codes, [outputs, groups] scales and zeros, each input's group, and the values."""
    outputs, inputs = weight.shape
    generator, middle = torch.Generator().manual_seed(weight.numel()), 2 ** (bits - 1)
    order = torch.randperm(inputs, generator=generator) if shuffled else torch.arange(inputs)
    group_of, shape = order // (group or inputs), (outputs, inputs // (group or inputs))
    scales = ((1 + torch.rand(shape, generator=generator)) * 2 * weight.std() / middle).half()
    zeros = middle + torch.randint(-2, 3, shape, generator=generator) * (not symmetric)
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2 * middle - 1)
    values = (codes - zeros[:, group_of]) * scales[:, group_of]
    return codes, scales, zeros, group_of.int(), values


def _awq(weight):
    codes, scales, zeros, _, values = _integers(weight, 4)
    pack = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, values


def _gptq(weight, bits, less=1, **options):
    codes, scales, zeros, group_of, values = _integers(weight, bits, **options)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - less, bits)}
    return tensors | {"scales": scales.T, "g_idx": group_of}, values


def _packed(weight, bits, **options):
    codes, scales, zeros, group_of, values = _integers(weight, bits, **options)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    if not options.get("symmetric"):
        tensors["weight_zero_point"] = _words(zeros.T, bits).T
    if options.get("shuffled"):
        tensors["weight_g_idx"] = group_of
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, values


def _int8(weight):
    codes, scales, _, _, values = _integers(weight, 8, group=None, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def _fp8(weight, rows=None, group=None, name="weight_scale"):
    sides = (rows or weight.shape[0], group or weight.shape[1])
    shape = [ceil(whole / side) for whole, side in zip(weight.shape, sides, strict=True)]
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(weight.numel()))
    scales = (1 + noise) * weight.abs().max() / 448
    spread = torch.kron(scales, torch.ones(sides))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, name: scales if rows else scales.squeeze()}
    return tensors, codes.float() * spread


@dataclass(frozen=True)
class Packing:
    pack: object
    method: str
    config: dict = field(default_factory=dict)


def _compressed(pack, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return Packing(pack, "compressed-tensors", {"config_groups": {"group_0": group}})


FOUR_BITS = {"bits": 4, "group_size": GROUP}
PACKINGS = {
    "fp8 by tensor": Packing(_fp8, "fp8"),
    "fp8 by block": Packing(
        partial(_fp8, rows=32, group=GROUP, name="weight_scale_inv"),
        "fp8",
        {"weight_block_size": [32, GROUP]},
    ),
    "fbgemm": Packing(partial(_fp8, rows=1), "fbgemm_fp8"),
    "modelopt": Packing(_fp8, "modelopt", {"quant_algo": "FP8"}),
    "awq": Packing(_awq, "awq", FOUR_BITS),
    "gptq": Packing(partial(_gptq, bits=4), "gptq", FOUR_BITS),
    "gptq act-order": Packing(
        partial(_gptq, bits=4, shuffled=True, symmetric=True),
        "gptq",
        FOUR_BITS | {"desc_act": True},
    ),
    "gptq v2 8-bit": Packing(
        partial(_gptq, bits=8, less=0, group=None),
        "gptq",
        {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "compressed fp8": _compressed(partial(_fp8, rows=1), num_bits=8, type="float"),
    "compressed int8": _compressed(
        partial(_packed, bits=8, group=None, symmetric=True), num_bits=8
    ),
    "compressed int4": _compressed(
        partial(_packed, bits=4, shuffled=True),
        num_bits=4,
        group_size=GROUP,
        symmetric=False,
        actorder="group",
    ),
    "compressed w8a8": _compressed(_int8, {"num_bits": 8, "dynamic": True}, num_bits=8),
}


def publish(source, name, folder, twin):
    packing, packed, floats = PACKINGS[name], {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        module = key.removesuffix(".weight")
        if module != LEFT_ALONE and re.search(r"(_proj\w*|\.w\d|mtp\.fc)\.weight$", key):
            tensors, floats[key] = packing.pack(weight)
            packed |= {f"{module}.{part}": value.contiguous() for part, value in tensors.items()}
        else:
            packed[key] = floats[key] = weight
    config = json.loads((source / "config.json").read_text())
    stated = {"quant_method": packing.method, "ignore": [LEFT_ALONE, "lm_head"], **packing.config}
    for path, tensors, more in (
        (folder, packed, {"quantization_config": stated}),
        (twin, floats, {}),
    ):
        path.mkdir()
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        (path / "config.json").write_text(json.dumps(config | more))
