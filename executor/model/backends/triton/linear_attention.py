"""The delta rule on Triton: a convolution over all tokens at once, and then a scan of each request.

A program of the scan keeps some columns of one head's state in its registers. So a step reads a
state once and writes it once, however many tokens, drafts and snapshots it has.
"""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.torch import linear_attention as reference
from mixfleet.executor.model.backends.torch.linear_attention import DeltaRule, DeltaWeights, Recur
from mixfleet.executor.model.backends.triton.target import parts_of, power_above
from mixfleet.executor.model.batch import ForwardBatch, Ints
from mixfleet.executor.model.devices import upload

STATE_COLUMNS = 32  # of one program
UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
MOST_SAVES = tl.constexpr(reference.MOST_SAVES)
SCAN_FIELDS = tl.constexpr(reference.SCAN_FIELDS)


class TritonDeltaRule(DeltaRule):
    def prepare(self, batch: ForwardBatch) -> Recur:
        device = self.recurrence.vectors.device
        scans, taps, *ring = (upload(array, device) for array in self.arrays(batch, None) or ())
        return partial(self._launch, scans, taps, ring)

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        return self.arrays(batch, rows)

    def bind(self, pages: Tensor, scans: Tensor, taps: Tensor, *ring: Tensor) -> Recur:
        return partial(self._launch, scans, taps, ring)

    def _launch(
        self,
        scans: Tensor,
        taps: Tensor,
        ring: Sequence[Tensor],
        layer: int,
        inputs: Tensor,
        weights: DeltaWeights,
    ) -> Tensor:
        shape, extended = self.shape, self.ring.extend(layer, inputs, *ring)
        (rows, key_heads, width), tokens = inputs.shape, len(taps) // shape.conv_kernel
        sizes = {
            "key_heads": key_heads,
            "width": width,
            "channels": self.channels,
            "key_dim": shape.key_dim,
            "padded_keys": power_above(shape.key_dim),
            "kernel": shape.conv_kernel,
        }
        convolved = inputs.new_empty(tokens, key_heads, self.channels)
        _convolve[(tokens, key_heads, parts_of(self.channels, shape.key_dim))](
            extended, taps, weights.conv, convolved, **sizes, num_warps=1
        )
        heads, columns = key_heads * self.group, min(power_above(shape.value_dim), STATE_COLUMNS)
        mixed = inputs.new_zeros(rows, heads, shape.value_dim)  # a graph's padding stays finite
        _scan[(len(scans) // reference.SCAN_FIELDS, heads, parts_of(shape.value_dim, columns))](
            scans,
            taps,
            extended,
            convolved,
            weights.decay_rate,
            weights.decay_bias,
            self.recurrence.vectors[self.recurrence.index_of(layer)],
            mixed,
            **sizes,
            group=self.group,
            value_dim=shape.value_dim,
            decays=shape.decays,
            least_log_decay=shape.least_log_decay,
            columns=columns,
        )
        return mixed


@triton.jit
def _convolve(
    inputs: tl.tensor,
    taps: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    key_dim: tl.constexpr,
    padded_keys: tl.constexpr,
    kernel: tl.constexpr,
) -> None:
    """Makes one part of a token's channels: the query, the key, or as many of the values."""
    token, key_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    lane = tl.arange(0, padded_keys)
    channel = part * key_dim + lane
    real = (lane < key_dim) & (channel < channels)
    total = tl.zeros([padded_keys], tl.float32)
    for tap in tl.static_range(kernel):
        row = tl.load(taps + token * kernel + tap)
        at = (row * key_heads + key_head) * width + channel
        value = tl.load(inputs + at, real & (row >= 0), other=0.0).to(tl.float32)
        weight = tl.load(weights + (key_head * channels + channel) * kernel + tap, real, other=0.0)
        total += value * weight.to(tl.float32)
    total *= tl.sigmoid(total)
    if part < 2:
        total *= tl.rsqrt(tl.sum(total * total) + UNIT_EPS)
    tl.store(out + (token * key_heads + key_head) * channels + channel, total, real)


@triton.jit
def _scan(
    scans: tl.tensor,
    taps: tl.tensor,
    inputs: tl.tensor,
    convolved: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    key_dim: tl.constexpr,
    padded_keys: tl.constexpr,
    kernel: tl.constexpr,
    group: tl.constexpr,
    value_dim: tl.constexpr,
    decays: tl.constexpr,
    least_log_decay: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    fields, head = scans + tl.program_id(0) * SCAN_FIELDS, tl.program_id(1)
    first, tokens, replayed = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    first_row, source = tl.load(fields + 3), tl.load(fields + 4)
    if tokens == 0:
        return
    key_head, sibling, heads = head // group, head % group, key_heads * group
    lane, column = tl.arange(0, padded_keys), tl.program_id(2) * columns + tl.arange(0, columns)
    keyed, valued = lane < key_dim, column < value_dim
    real = keyed[:, None] & valued[None, :]
    cell = (head * key_dim + lane[:, None]) * value_dim + column[None, :]
    slot_values = heads * key_dim * value_dim
    state = tl.load(states + source * slot_values + cell, real & (source >= 0), other=0.0)
    state = state.to(tl.float32)
    rate = tl.load(decay_rates + head)
    bias = tl.load(decay_biases + head * decays + lane % decays)

    for done in range(tokens.to(tl.int32)):
        token = first + done
        own = convolved + (token * key_heads + key_head) * channels
        query = tl.load(own + lane, keyed, other=0.0).to(tl.float32)
        key = tl.load(own + key_dim + lane, keyed, other=0.0).to(tl.float32)[:, None]
        value = tl.load(own + 2 * key_dim + sibling * value_dim + column, valued, other=0.0)
        row = tl.load(taps + token * kernel + kernel - 1)
        gates = inputs + (row * key_heads + key_head) * width + channels
        strength = tl.sigmoid(tl.load(gates + sibling).to(tl.float32))
        step = tl.load(gates + group + sibling * decays + lane % decays).to(tl.float32) + bias
        if least_log_decay is None:
            softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
            log_decay = -rate * softplus
        else:
            log_decay = least_log_decay * tl.sigmoid(rate * step)
        state *= tl.exp(log_decay)[:, None]
        state += key * ((value.to(tl.float32) - tl.sum(state * key, 0)) * strength)[None, :]
        mixed = tl.sum(state * query[:, None], 0) * key_dim**-0.5
        at = ((first_row + done - replayed) * heads + head) * value_dim + column
        tl.store(out + at, mixed, valued & (done >= replayed))
        for save in tl.static_range(MOST_SAVES):
            if tl.load(fields + 5 + 2 * save) == done + 1:
                tl.store(states + tl.load(fields + 6 + 2 * save) * slot_values + cell, state, real)
