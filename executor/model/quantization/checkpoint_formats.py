"""Reads a slice of a matrix that was published quantized. Its codes and scales stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, gcd

import torch
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.quantization.formats import CODES, Quantized, pack_nibbles
from mixfleet.planner.models import architecture
from mixfleet.planner.plan.placement import Span, length

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbours lies in their word


@dataclass(frozen=True)
class Cut:
    """A rectangle of one module's matrix."""

    module: str
    record: architecture.TensorSpec
    shape: tuple[int, int]  # outputs and inputs of the whole
    outputs: Span
    inputs: Span

    @property
    def bits(self) -> int:
        return architecture.BITS[self.record.quantized or ""]

    @property
    def group(self) -> int:
        return self.record.scale_covers[1] or self.shape[1]

    @property
    def groups(self) -> int:
        return ceil(self.shape[1] / self.group)

    def words(self, codes: int) -> int:
        return ceil(codes * self.bits / 32)


@dataclass(frozen=True)
class _Stored:
    codes: Tensor  # of the cut alone, signed, one in each byte
    scales: Tensor  # [blocks, groups] of the whole matrix, as are the zeros
    zeros: Tensor | None
    group_of: Tensor | None


def read_quantized(
    checkpoint: Checkpoint, packing: str, cut: Cut, device: torch.device
) -> Quantized:
    stored = READERS[packing.split()[0]](checkpoint, packing, cut)
    (outputs, inputs), first_input = cut.shape, cut.inputs[0]
    stated = 1 if len(stored.scales) == outputs else cut.record.scale_covers[0] or outputs
    if len(stored.scales) != ceil(outputs / stated):
        raise InputError(f"The scales of {cut.module} do not fit the checkpoint's config.")
    # A cut through a block or a group leaves smaller ones, which repeat their scale.
    block = gcd(stated, cut.outputs[0]) if stated < outputs else 1
    group = gcd(cut.group, first_input) if cut.groups > 1 else length(cut.inputs)
    groups = torch.arange(*cut.inputs, group) // cut.group
    group_of = stored.group_of
    if group_of is not None and group_of.long().equal(torch.arange(inputs) // cut.group):
        group_of = None
    if group_of is not None:
        groups, group_of = torch.unique(group_of[slice(*cut.inputs)], return_inverse=True)
    blocks = torch.arange(*cut.outputs, block) // stated

    def keep(part: Tensor) -> Tensor:
        return part.to(device, copy=True, memory_format=torch.contiguous_format)

    zeros = stored.zeros
    return Quantized(
        codes=keep(pack_nibbles(stored.codes) if cut.bits == 4 else stored.codes),
        inputs=length(cut.inputs),
        scales=keep(stored.scales[blocks][:, groups]),
        zeros=keep(zeros[blocks][:, groups]) if zeros is not None and zeros.any() else None,
        group=group,
        block=block,
        group_of=None if group_of is None else keep(group_of.short()),
    )


def _awq(checkpoint: Checkpoint, packing: str, cut: Cut) -> _Stored:
    """Read AWQ: inputs come first, and words hold neighbouring outputs, interleaved."""
    outputs, inputs = cut.shape
    shape = (inputs, cut.words(outputs))
    words = checkpoint.read(f"{cut.module}.qweight", shape, slice(*cut.inputs))
    zeros = checkpoint.read(f"{cut.module}.qzeros", (cut.groups, cut.words(outputs)))
    return _Stored(
        _unpack(words, cut.bits, cut.outputs, AWQ_NIBBLES).T,
        checkpoint.read(f"{cut.module}.scales", (cut.groups, outputs)).T,
        _unpack(zeros, cut.bits, (0, outputs), AWQ_NIBBLES).T,
        None,
    )


def _gptq(checkpoint: Checkpoint, packing: str, cut: Cut) -> _Stored:
    """Read GPTQ: inputs come first, and words hold neighbouring inputs, or outputs' zeros."""
    outputs, inputs = cut.shape
    words = checkpoint.read(f"{cut.module}.qweight", (cut.words(inputs), outputs))
    zeros = checkpoint.read(f"{cut.module}.qzeros", (cut.groups, cut.words(outputs)))
    if packing == "gptq v1":  # which stores each zero less one
        zeros = zeros + (0x11111111 if cut.bits == 4 else 0x01010101)
    return _Stored(
        _unpack(words.T[slice(*cut.outputs)], cut.bits, cut.inputs),
        checkpoint.read(f"{cut.module}.scales", (cut.groups, outputs)).T,
        _unpack(zeros, cut.bits, (0, outputs)).T,
        _optional(checkpoint, f"{cut.module}.g_idx", inputs),
    )


def _by_output(checkpoint: Checkpoint, packing: str, cut: Cut) -> _Stored:
    """Read FP8 or compressed-tensors: `weight_*` beside codes that may be packed in words."""
    (outputs, inputs), name = cut.shape, f"{cut.module}.weight"
    # The "inverse" scale of block FP8 multiplies its codes, like any other.
    scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint else f"{name}_scale"
    scales = checkpoint.read(scale_name, None)
    if scales.numel() % cut.groups or not scales.is_floating_point():
        raise InputError(f"The scales of {cut.module} do not fit the checkpoint's config.")
    scales = scales.reshape(-1, cut.groups)
    zeros = _optional(checkpoint, f"{name}_zero_point")
    if f"{name}_packed" in checkpoint:
        words = checkpoint.read(f"{name}_packed", (outputs, cut.words(inputs)), slice(*cut.outputs))
        codes = _unpack(words, cut.bits, cut.inputs)
    else:
        codes = checkpoint.read(name, cut.shape, slice(*cut.outputs), slice(*cut.inputs))
        if codes.dtype != CODES["fp8" if cut.record.quantized == "fp8" else "int8"]:
            raise InputError(
                f"{name} is stored as {codes.dtype}, "
                f"but the plan's model has it in {cut.record.quantized}."
            )
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, cut.bits, (0, outputs)).T
    return _Stored(
        codes,
        scales,
        None if zeros is None else zeros.to(torch.int8).reshape(scales.shape),
        _optional(checkpoint, f"{name}_g_idx", inputs),
    )


def _optional(checkpoint: Checkpoint, name: str, size: int | None = None) -> Tensor | None:
    return checkpoint.read(name, (size,) if size else None) if name in checkpoint else None


def _unpack(words: Tensor, bits: int, span: Span, order: list[int] | None = None) -> Tensor:
    """A span of the unsigned codes in each row of words, lowest bits first, centred on zero."""
    each = 32 // bits
    first = span[0] // each
    held = words[:, first : ceil(span[1] / each), None]
    codes = held.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(2)
    codes = (codes[..., order] if order else codes).flatten(1)
    wanted = codes.narrow(1, span[0] - first * each, length(span))
    return wanted.sub(1 << (bits - 1)).view(torch.int8)


READERS: dict[str, Callable[[Checkpoint, str, Cut], _Stored]] = {
    "awq": _awq,
    "gptq": _gptq,
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors"), _by_output),
}
