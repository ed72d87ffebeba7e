"""Hyper-connections on Triton. In torch, Sinkhorn's iterations alone are over 100 launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.triton.rows import COLUMNS
from mixfleet.executor.model.backends.triton.target import parts_of, power_above
from mixfleet.executor.model.layers.streams import HyperConnection


def read_streams(streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
    count, each, hidden = streams.shape
    logits = torch.mm(streams.flatten(1).float(), connection.weight.T)
    rows, mix = streams.new_empty(count, hidden), logits.new_empty(count, 1 + each, each)
    _read[(count,)](
        streams,
        logits,
        connection.gains,
        connection.biases,
        rows,
        mix,
        connection.norm_eps,
        connection.sinkhorn.eps,
        connection.sinkhorn.iterations,
        each=each,
        padded=power_above(each),
        hidden=hidden,
        columns=min(power_above(hidden), COLUMNS),
    )
    return rows, mix


def write_streams(streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
    (count, each, hidden), out = streams.shape, torch.empty_like(streams)
    columns = min(power_above(hidden), COLUMNS)
    _write[(count, parts_of(hidden, columns))](
        streams, update.contiguous(), mix, out, each, power_above(each), hidden, columns
    )
    return out


@triton.jit
def _read(
    streams: tl.tensor,
    logits: tl.tensor,  # of the streams before their norm
    gains: tl.tensor,
    biases: tl.tensor,
    rows: tl.tensor,
    mix: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    iterations: tl.constexpr,
    each: tl.constexpr,
    padded: tl.constexpr,
    hidden: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    real, own = stream < each, streams + (row * each + stream[:, None]) * hidden
    squares = tl.zeros([padded, columns], tl.float32)
    for first in range(0, hidden, columns):
        column = first + tl.arange(0, columns)
        values = tl.load(
            own + column[None, :], real[:, None] & (column < hidden)[None, :], other=0.0
        )
        squares += values.to(tl.float32) * values.to(tl.float32)
    norm = tl.rsqrt(tl.sum(squares) / (each * hidden) + norm_eps)

    logits += row * (2 + each) * each
    pair, paired = stream[:, None] * each + stream[None, :], real[:, None] & real[None, :]
    reads = tl.sigmoid(_logits(logits, gains, biases, norm, stream, real)) + eps
    writes = 2 * tl.sigmoid(_logits(logits, gains, biases, norm, each + stream, real))
    pairs = _logits(logits, gains, biases, norm, 2 * each + pair, paired)
    pairs = tl.where(real[None, :], pairs, float("-inf"))
    pairs = tl.exp(pairs - tl.max(pairs, 1, keep_dims=True))
    pairs = tl.where(paired, pairs / tl.sum(pairs, 1, keep_dims=True) + eps, 0.0)
    pairs /= tl.sum(pairs, 0, keep_dims=True) + eps
    for _ in range(iterations - 1):
        pairs /= tl.sum(pairs, 1, keep_dims=True) + eps
        pairs /= tl.sum(pairs, 0, keep_dims=True) + eps
    mix += row * (1 + each) * each
    tl.store(mix + stream, writes, real)
    tl.store(mix + each + pair, pairs, paired)

    for first in range(0, hidden, columns):
        column = first + tl.arange(0, columns)
        values = tl.load(
            own + column[None, :], real[:, None] & (column < hidden)[None, :], other=0.0
        )
        total = tl.sum(values.to(tl.float32) * reads[:, None], 0)
        tl.store(rows + row * hidden + column, total, column < hidden)


@triton.jit
def _logits(
    logits: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    norm: tl.tensor,
    at: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    scaled = tl.load(logits + at, real, other=0.0) * norm * tl.load(gains + at, real, other=0.0)
    return scaled + tl.load(biases + at, real, other=0.0)


@triton.jit
def _write(
    streams: tl.tensor,
    update: tl.tensor,
    mix: tl.tensor,
    out: tl.tensor,
    each: tl.constexpr,
    padded: tl.constexpr,
    hidden: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, padded)[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    real, inside = stream < each, column < hidden
    mix += row * (1 + each) * each + stream
    added = tl.load(update + row * hidden + column, inside, other=0.0).to(tl.float32)
    total = tl.load(mix, real, other=0.0) * added
    for source in tl.static_range(each):
        old = tl.load(streams + (row * each + source) * hidden + column, inside, other=0.0)
        total += tl.load(mix + (1 + source) * each, real, other=0.0) * old.to(tl.float32)
    tl.store(out + (row * each + stream) * hidden + column, total, real & inside)
