"""Kernels that pass once over each row: norms, the gate, rounding and sums.

They write new tensors, because several warps may hold one value and need not keep in step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.triton.codes import as_bytes, narrow, scale_for
from mixfleet.executor.model.backends.triton.target import parts_of, power_above, power_below

COLUMNS = 1024  # for one program, where a row may be shared


def add_norm(
    update: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    update, width = update.contiguous(), update.shape[1]
    normed = torch.empty_like(update)
    total = update if residual is None else torch.empty_like(update)
    residual = None if residual is None else residual.contiguous()
    padded = power_above(width)
    _add_norm[(len(update),)](
        update, residual, weight, normed, total, eps, width, padded, num_warps=_warps(padded)
    )
    return normed, total


def gate(gate_up: Tensor, limit: float | None) -> Tensor:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    _gate[(count, parts_of(width, COLUMNS))](gate_up.contiguous(), out, limit, width, COLUMNS)
    return out


def encode_rows(rows: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round each row to 8-bit codes and a scale, as `formats.encode` does."""
    count, width = rows.shape
    codes = rows.new_empty(count, width, dtype=kind)
    scales = rows.new_empty(count, 1, dtype=torch.float32)
    columns = min(power_above(width), 4 * COLUMNS)
    _encode_rows[(count,)](
        rows.contiguous(), as_bytes(codes), scales, width, columns, num_warps=_warps(columns)
    )
    return codes, scales


def sum_parts(parts: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sum [rows, parts, width] to [rows, width], in float32 and in a fixed order."""
    count, each, width = parts.shape
    out = parts.new_empty(count, width, dtype=dtype)
    _sum_parts[(count, parts_of(width, COLUMNS))](parts, weights, out, each, width, COLUMNS)
    return out


def _warps(columns: int) -> int:
    return min(power_below(columns // 256), 16)


@triton.jit
def _add_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    column = tl.arange(0, padded)
    real = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(update + at, real, other=0.0)
    if residual is not None:
        earlier = tl.load(residual + at, real, other=0.0)
        row = (row.to(tl.float32) + earlier.to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, real)
    exact = row.to(tl.float32)
    exact *= tl.rsqrt(tl.sum(exact * exact) / width + eps)
    tl.store(normed + at, exact * tl.load(weight + column, real).to(tl.float32), real)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    limit: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    real = column < width
    gates = gate_up + row * 2 * width + column
    gate = tl.load(gates, real).to(tl.float32)
    up = tl.load(gates + width, real).to(tl.float32)
    if limit is not None:  # `tl.minimum` would drop a NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def _encode_rows(
    rows: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.constexpr, columns: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    highest = tl.zeros([columns], tl.float32)
    total = tl.zeros([columns], tl.float32)
    for first in range(0, width, columns):
        column = first + tl.arange(0, columns)
        values = tl.load(rows + row * width + column, column < width, other=0.0).to(tl.float32)
        highest = tl.maximum(highest, tl.abs(values))
        total += values
    scale = scale_for(tl.max(highest), tl.sum(total), codes.dtype.element_ty)
    tl.store(scales + row, scale)
    for first in range(0, width, columns):
        column = first + tl.arange(0, columns)
        values = tl.load(rows + row * width + column, column < width, other=0.0).to(tl.float32)
        rounded = narrow(values, scale, codes.dtype.element_ty)
        tl.store(codes + row * width + column, rounded, column < width)


@triton.jit(do_not_specialize=["each"])
def _sum_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    each: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    total = tl.zeros([columns], tl.float32)
    for index in range(each):
        part = row * each + index
        values = tl.load(parts + part * width + column, column < width).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + part)
        total += values
    tl.store(out + row * width + column, total, column < width)
