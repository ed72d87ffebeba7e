"""Rows times a matrix in any format. It serves experts too.

Rows that were rounded to 8 bits multiply the codes themselves. Otherwise the codes are widened in
registers. The weights are the matmul's left side: Hopper takes only that side from registers.
"""

import triton
import triton.language as tl

from mixfleet.executor.model.backends.triton.codes import FP8_UNIT, widen


@triton.jit(do_not_specialize=["count", "picks_per_row"])
def multiply(
    rows: tl.tensor,
    row_scales: tl.tensor,  # if the rows are int8 or FP8
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_of: tl.tensor,
    out: tl.tensor,  # [count, splits, outputs]
    order: tl.tensor,  # the picks, sorted by expert
    bounds: tl.tensor,  # where each expert's begin in that order, and the last one's end
    count: tl.tensor,
    picks_per_row: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    stored: tl.constexpr,  # codes for each output: half of the inputs, if they are nibbles
    nibbles: tl.constexpr,
    group: tl.constexpr,
    groups: tl.constexpr,
    block: tl.constexpr,
    scaled_by: tl.constexpr,  # how often the scale changes: "output", "step" or "input"
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    step: tl.constexpr,
) -> None:
    if order is None:
        expert, first, end = 0, tl.program_id(0) * tile_rows, count
    else:
        expert, first, end = _find_tile(bounds, experts, padded_experts, tile_rows)
    if first >= end:
        return
    # Padding repeats the last row and the last output, so that the loop needs no masks for them.
    place = first + tl.arange(0, tile_rows)
    target = tl.minimum(place, end - 1).to(tl.int64)
    source = target
    if order is not None:
        target = tl.load(order + target)
        source = target // picks_per_row
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    held = tl.minimum(output, outputs - 1).to(tl.int64)
    vectors = rows + source[None, :] * inputs
    lines = codes + (expert * outputs + held)[:, None] * stored
    scale_at = (expert * ((outputs + block - 1) // block) + held // block) * groups
    even: tl.constexpr = stored % step == 0 and inputs % stored == 0
    unit: tl.constexpr = FP8_UNIT if codes.dtype.element_ty == tl.uint8 else 1.0
    integers: tl.constexpr = rows.dtype.element_ty == tl.int8

    split, splits = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(stored, step * splits) * step
    total = tl.zeros([tile_outputs, tile_rows], tl.int32 if integers else tl.float32)
    for begin in range(split * share, tl.minimum(split * share + share, stored), step):
        column = tl.multiple_of(begin, step) + tl.arange(0, step)
        tile = _load(lines + column[None, :], column[None, :] < stored, even)
        for half in tl.static_range(2 if nibbles else 1):
            at = half * stored + column
            real = (column < stored) & (at < inputs)
            values = _load(vectors + at[:, None], real[:, None], even)
            if integers:
                total = tl.dot(tile, values, total, out_dtype=tl.int32)
            elif row_scales is not None and scaled_by == "step":
                gains = tl.load(scales + scale_at + begin // group).to(tl.float32)
                total += tl.dot(tile, values) * gains[:, None]
            elif row_scales is not None:  # Hopper's own sums of FP8 products keep too few bits
                total = tl.dot(tile, values, total, max_num_imprecise_acc=step)
            else:
                weights = widen((tile.to(tl.int32) << 28 - 4 * half) >> 28 if nibbles else tile)
                if scaled_by == "step":
                    at_group = scale_at + tl.minimum((half * stored + begin) // group, groups - 1)
                    if zeros is not None:
                        weights -= widen(tl.load(zeros + at_group))[:, None]
                    weights *= (tl.load(scales + at_group).to(tl.float32) * unit)[:, None]
                elif scaled_by == "input":
                    if group_of is None:
                        which = tl.minimum(at // group, groups - 1)
                    else:
                        which = tl.load(group_of + expert * inputs + at, real, other=0)
                    at_group = scale_at[:, None] + which[None, :]
                    if zeros is not None:
                        weights -= widen(tl.load(zeros + at_group))
                    weights *= tl.load(scales + at_group).to(tl.float32) * unit
                total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    product = total.to(tl.float32)
    if scales is not None and scaled_by == "output":
        product *= (tl.load(scales + scale_at).to(tl.float32) * unit)[:, None]
    if row_scales is not None:
        product *= tl.load(row_scales + source)[None, :]
    spots = out + (target * splits + split)[None, :] * outputs + output[:, None]
    tl.store(spots, product, (place < end)[None, :] & (output < outputs)[:, None])


@triton.jit
def _find_tile(
    bounds: tl.tensor, experts: tl.constexpr, padded: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert and its span of the order, which is empty past the last tile."""
    expert = tl.arange(0, padded)
    firsts = tl.load(bounds + expert, expert < experts, other=0).to(tl.int32)
    ends = tl.load(bounds + expert + 1, expert < experts, other=0).to(tl.int32)
    tiles = (ends - firsts + tile_rows - 1) // tile_rows
    ahead = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    mine = (ahead >= 0) & (ahead < tiles)
    return (
        tl.sum(tl.where(mine, expert, 0)).to(tl.int64),
        tl.sum(tl.where(mine, firsts + ahead * tile_rows, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )


@triton.jit
def _load(at: tl.tensor, real: tl.tensor, all_real: tl.constexpr) -> tl.tensor:
    return tl.load(at) if all_real else tl.load(at, real, other=0.0)
