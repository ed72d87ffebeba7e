"""Matmuls in plain torch for each format of weights, and the choice among them for a device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixfleet.executor.model.devices import cuda_capability, multiplies_int8
from mixfleet.executor.model.quantization.formats import (
    FP8,
    SMALLEST_SCALE,
    Floats,
    Matrix,
    Quantized,
    bands,
    decode,
    encode,
)
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES

Kernel = Callable[[Tensor], Tensor]  # from [rows, inputs] to a new [rows, outputs]

# A tile takes up to 12 bytes a value, in the half of the workspace that attention frees.
TILE_VALUES = ATTENTION_WORKSPACE_BYTES // 2 // 12
CPU_TILE_VALUES = 2**18  # to stay in a core's cache
FEW_ROWS = 64  # up to here, reading the weights takes longer than the arithmetic
CUDA_INT8_ROWS = 32  # its kernel refuses 16 or fewer
HADAMARD_SIZE = 128


@runtime_checkable
class EmbeddingTable(Protocol):
    """A kernel that can also serve as an embedding."""

    def weights_of(self, outputs: Tensor) -> Tensor:
        """Look up the weights of some outputs, as a new [outputs, inputs]."""


def choose_kernel(matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
    """The fastest kernel that the matrix's device has for it, given activations in `dtype`."""
    if isinstance(matrix, Floats):
        return (
            DenseMatmul(matrix.weight.T) if matrix.weight.dtype == dtype else DequantMatmul(matrix)
        )
    device, kind = matrix.codes.device, matrix.codes.dtype
    on_cpu, capability = device.type == "cpu", cuda_capability(device)
    aligned = all(side % 16 == 0 for side in matrix.shape)
    # With a single input, the CPU's kernel mistakes the strides and returns garbage.
    fits_int8 = matrix.inputs > 1 if on_cpu else aligned
    if kind == torch.int8 and matrix.by_channel and fits_int8 and multiplies_int8(device):
        return W8A8Matmul(matrix) if held_as == "w8a8" else Int8WeightMatmul(matrix)
    if held_as == "w8a8":
        return EmulatedW8A8Matmul(matrix)
    if dtype == torch.bfloat16 and aligned:
        if kind == FP8 and matrix.by_channel and capability >= (8, 9):
            return Fp8Matmul(matrix)
        if Int4Matmul.takes(matrix) and (on_cpu or capability >= (8, 0)):
            return Int4Matmul.of(matrix)
    return DequantMatmul(matrix)


@dataclass(frozen=True)
class DenseMatmul:
    weight: Tensor  # [inputs, outputs]

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.mm(rows, self.weight)

    def weights_of(self, outputs: Tensor) -> Tensor:
        return self.weight.T[outputs]


@dataclass(frozen=True)
class DequantMatmul:
    """Converts a tile of weights at a time to the activations' dtype. It runs anything anywhere."""

    matrix: Matrix

    def __call__(self, rows: Tensor) -> Tensor:
        def multiply(band: slice) -> Tensor:
            return torch.mm(rows, self.matrix.band(band, rows.dtype).T)

        return _in_bands(rows, self.matrix, tile_values(rows.device) // rows.shape[1], multiply)

    def weights_of(self, outputs: Tensor) -> Tensor:
        assert isinstance(self.matrix, Floats)  # a tied head, which is narrow only beside float32
        return self.matrix.weight[outputs].float()


@dataclass(frozen=True)
class W8A8Matmul:
    """W8A8: each row is rounded to int8 with a scale of its own."""

    matrix: Quantized

    def __call__(self, rows: Tensor) -> Tensor:
        codes, scales = _encode_rows(rows, torch.int8)

        def multiply(band: slice) -> Tensor:
            sums = _int_mm(codes, self.matrix.codes[band])
            return (sums * scales).mul_(self.matrix.scales[band].T)

        size = TILE_VALUES // max(len(rows), CUDA_INT8_ROWS)
        return _in_bands(rows, self.matrix, size, multiply)


@dataclass(frozen=True)
class EmulatedW8A8Matmul:
    """W8A8 where there is no int8 kernel: the same rounding, and none of the speed."""

    matrix: Quantized

    def __call__(self, rows: Tensor) -> Tensor:
        return DequantMatmul(self.matrix)(decode(*_encode_rows(rows, torch.int8), rows.dtype))


@dataclass(frozen=True)
class Int8WeightMatmul:
    """int8 weights on the int8 kernel, with the activations left alone.

    A row goes in as three rows of base-256 digits, which are exact to 2**-23 of its largest value.
    """

    matrix: Quantized

    def __call__(self, rows: Tensor) -> Tensor:
        if len(rows) > FEW_ROWS or 2 * rows.numel() > TILE_VALUES:
            return DequantMatmul(self.matrix)(rows)
        units = rows.abs().amax(1, keepdim=True).float().mul_(2.0**-22).clamp_(min=SMALLEST_SCALE)
        # Adding 128 to each byte, and then flipping its top bit, makes the digits signed.
        whole = (rows / units).round_().int().add_(0x808080).bitwise_xor_(0x808080)
        digits = whole[..., None].view(torch.int8)[..., :3].permute(2, 0, 1).contiguous()

        def multiply(band: slice) -> Tensor:
            sums = _int_mm(digits.flatten(0, 1), self.matrix.codes[band])
            low, middle, high = sums.float().chunk(3)
            total = low.add(middle, alpha=2**8).add_(high, alpha=2**16)
            return total.mul_(units).mul_(self.matrix.scales[band].T)

        size = TILE_VALUES // max(6 * len(rows), CUDA_INT8_ROWS)
        return _in_bands(rows, self.matrix, size, multiply)


@dataclass(frozen=True)
class Fp8Matmul:
    """FP8 tensor cores, which take the rows in FP8 too."""

    matrix: Quantized

    def __call__(self, rows: Tensor) -> Tensor:
        codes, scales = _encode_rows(rows, FP8)
        weights, weight_scales = self.matrix.codes.T, self.matrix.scales.float().view(1, -1)
        return torch._scaled_mm(codes, weights, scales, weight_scales, out_dtype=rows.dtype)


@dataclass(frozen=True)
class Int4Matmul:
    """torch's kernel for int4 weights and bf16 rows, on weights repacked for it."""

    packed: Tensor
    group: int
    scales_offsets: Tensor  # [groups, outputs, 2]

    @staticmethod
    def takes(matrix: Quantized) -> bool:
        regular = matrix.group_of is None and matrix.inputs % max(matrix.group, 128) == 0
        return matrix.in_nibbles and regular and matrix.group in (32, 64, 128, 256)

    @classmethod
    def of(cls, matrix: Quantized) -> "Int4Matmul":
        codes, scales = (matrix.unpacked(slice(None)) + 8).view(torch.uint8), matrix.scales.float()
        if codes.is_cpu:
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        else:
            packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        offsets = scales * (0 if matrix.zeros is None else -matrix.zeros.float())
        return cls(packed, matrix.group, torch.stack((scales.T, offsets.T), 2).bfloat16())

    def __call__(self, rows: Tensor) -> Tensor:
        multiply = torch._weight_int4pack_mm_for_cpu if rows.is_cpu else torch._weight_int4pack_mm
        return multiply(rows.contiguous(), self.packed, self.group, self.scales_offsets)


@dataclass(frozen=True)
class Hadamard:
    """Rotates the rows for a matmul whose weights went through `hadamard_rotate`."""

    kernel: Kernel

    def __call__(self, rows: Tensor) -> Tensor:
        return self.kernel(hadamard_rotate(rows))


def hadamard_rotate(rows: Tensor) -> Tensor:
    """Rotate each run of inputs, to spread an outlier over it before rounding. It needs no data.

    The rotation is orthogonal, so rotated rows times rotated weights give the same result.
    """
    size = hadamard_size(rows.shape[1])
    signs = _hadamard(size, rows.dtype, rows.device)
    return torch.mm(rows.reshape(-1, size), signs).view(rows.shape)


def hadamard_size(inputs: int) -> int:
    return gcd(inputs, HADAMARD_SIZE)


def tile_values(device: torch.device) -> int:
    return CPU_TILE_VALUES if device.type == "cpu" else TILE_VALUES


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs.div_(size**0.5).to(device, dtype)


def _in_bands(
    rows: Tensor, matrix: Matrix, size: int, multiply: Callable[[slice], Tensor]
) -> Tensor:
    """Multiply by about `size` outputs at a time, which bounds the temporaries."""
    outputs = matrix.shape[0]
    if size >= outputs:
        return multiply(slice(None)).to(rows.dtype)
    result = rows.new_empty(len(rows), outputs)
    for band in bands(outputs, max(size // 16, 1) * 16):
        result[:, band] = multiply(band)
    return result


def _encode_rows(rows: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    if rows.numel() <= TILE_VALUES:
        return encode(rows.contiguous(), kind)
    codes = rows.new_empty(rows.shape, dtype=kind)
    scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
    for band in bands(len(rows), TILE_VALUES // rows.shape[1]):
        codes[band], scales[band] = encode(rows[band], kind)
    return codes, scales


def _int_mm(rows: Tensor, weights: Tensor) -> Tensor:
    if rows.is_cpu or len(rows) >= CUDA_INT8_ROWS:
        return torch._int_mm(rows, weights.T)
    return torch._int_mm(pad(rows, (0, 0, 0, CUDA_INT8_ROWS - len(rows))), weights.T)[: len(rows)]
