"""Quantizes and dequantizes vectors and matrices, and holds weights as floats or as codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixfleet.planner.models.formats import INT4_GROUP

FP8 = torch.float8_e4m3fn
CODES = {"int8": torch.int8, "fp8": FP8}
LARGEST_CODE = {torch.int8: 127, FP8: 448}
SMALLEST_SCALE = 2.0**-100  # of a vector of zeros


def encode(
    vectors: Tensor, kind: torch.dtype, scale_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Round to codes with a scale for each vector of the last axis. A NaN lives on in its scale."""
    largest = LARGEST_CODE[kind]
    scales = vectors.abs().amax(-1, keepdim=True).float().div_(largest)
    scales = scales.clamp_(min=SMALLEST_SCALE).to(scale_dtype)
    codes = (vectors / scales.float()).clamp_(-largest, largest)
    return (codes if kind == FP8 else codes.round_()).to(kind), scales


def decode(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, zeros: Tensor | None = None
) -> Tensor:
    if codes.dtype == FP8 and codes.is_cpu:
        # A CPU casts FP8 one value at a time. Moved into a float16, the same bits are 1/256 of it.
        bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        codes, scales = bits.view(torch.float16), scales * 256
    values = codes.to(dtype)
    return (values if zeros is None else values.sub_(zeros)).mul_(scales)


def rms_norm(rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch.rms_norm(rows, rows.shape[-1:], weight, eps)


@dataclass(frozen=True)
class Floats:
    weight: Tensor  # [outputs, inputs]

    @property
    def shape(self) -> Sequence[int]:
        return self.weight.shape

    def band(self, outputs: slice, dtype: torch.dtype) -> Tensor:
        return self.weight[outputs].to(dtype)


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A matrix of weights `(code - zero) * scale`. The last group and block may be short."""

    codes: Tensor  # [outputs, inputs] of int8 or FP8; or half as wide, from `pack_nibbles`
    inputs: int
    scales: Tensor  # [blocks, groups]
    zeros: Tensor | None = None  # the same shape
    group: int  # neighbouring inputs that share a scale
    block: int = 1  # neighbouring outputs that share it
    group_of: Tensor | None = None  # each input's group, where they are not neighbours

    @property
    def shape(self) -> Sequence[int]:
        return len(self.codes), self.inputs

    @property
    def in_nibbles(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def by_channel(self) -> bool:
        """Whether a matmul with the bare codes needs only a scale for each output."""
        plain = self.zeros is None and not self.in_nibbles
        return plain and self.scales.shape == (len(self.codes), 1)

    def unpacked(self, outputs: slice) -> Tensor:
        if not self.in_nibbles:
            return self.codes[outputs]
        pairs = self.codes[outputs].view(torch.int8)
        return torch.cat(((pairs << 4) >> 4, pairs >> 4), 1)[:, : self.inputs]

    def band(self, outputs: slice, dtype: torch.dtype) -> Tensor:
        """Dequantize the weights of some outputs."""
        codes = self.unpacked(outputs)
        blocks: slice | Tensor = outputs
        if self.block > 1:
            blocks = torch.arange(len(self.codes), device=codes.device)[outputs] // self.block
        scales = self.scales[blocks]
        zeros = None if self.zeros is None else self.zeros[blocks]
        if self.group_of is not None:
            groups = self.group_of.long()
            zeros = None if zeros is None else zeros[:, groups]
            return decode(codes, scales[:, groups], dtype, zeros)
        if short := -self.inputs % self.group:
            codes = pad(codes.view(torch.int8), (0, short)).view(codes.dtype)
        grouped = torch.unflatten(codes, 1, (-1, self.group))
        zeros = None if zeros is None else zeros[..., None]
        return decode(grouped, scales[..., None], dtype, zeros).flatten(1)[:, : self.inputs]


Matrix = Floats | Quantized


def bands(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into slices of `size`."""
    size = max(size, 1)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack codes from -8 to 7 in pairs. A row's first half goes low, to unpack in one piece."""
    low, high = pad(codes, (0, codes.shape[1] % 2)).chunk(2, 1)
    return (low & 15 | high << 4).view(torch.uint8)


def quantize(weights: Tensor, held_as: str) -> Quantized:
    """Round to the nearest code: 8 bits have a scale for each output, and 4 bits for each group."""
    inputs = weights.shape[1]
    if held_as != "int4":
        codes, scales = encode(weights, CODES["int8" if held_as == "w8a8" else held_as])
        return Quantized(codes=codes, inputs=inputs, scales=scales, group=inputs)
    group = min(INT4_GROUP, inputs)
    grouped = torch.unflatten(pad(weights.float(), (0, -inputs % group)), 1, (-1, group))
    low, high = grouped.amin(2).clamp_(max=0), grouped.amax(2).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=SMALLEST_SCALE).bfloat16()
    zeros = (-8 - low / scales).round_().clamp_(-8, 7)
    codes = (grouped / scales[..., None]).round_().add_(zeros[..., None]).clamp_(-8, 7)
    return Quantized(
        codes=pack_nibbles(codes.flatten(1)[:, :inputs].to(torch.int8)),
        inputs=inputs,
        scales=scales,
        zeros=zeros.to(torch.int8),
        group=group,
    )


def stack(parts: Sequence[Quantized]) -> Quantized | None:
    """One matrix with the outputs of them all, or None if they are not alike enough."""
    kinds = {(p.codes.dtype, p.scales.dtype, p.group, p.zeros is None) for p in parts}
    if len(kinds) > 1 or any(part.block > 1 or part.group_of is not None for part in parts):
        return None
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )
