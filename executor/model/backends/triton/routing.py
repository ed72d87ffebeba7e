"""Picks each row's experts, and sorts the picks by expert, in one launch each."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.triton.matmul import TritonMatmul
from mixfleet.executor.model.backends.triton.target import Target, power_above
from mixfleet.executor.model.layers.mlp import Router
from mixfleet.executor.model.quantization.formats import Floats

PICKS_AT_ONCE = 1024
BARRED = tl.constexpr(-3e38)  # below any merit, and above padding and what is already picked


@dataclass(frozen=True)
class FusedRouter:
    router: Router
    target: Target

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        shape, routing, logits = self.router.shape, self.router.shape.routing, self._logits(rows)
        picked = rows.new_empty(len(rows), shape.active, dtype=torch.int64)
        weights = torch.empty_like(picked, dtype=torch.float32)
        groups = routing.groups if routing.active_groups < routing.groups else 1
        _pick[(len(rows),)](
            logits,
            self.router.pick_bias,
            picked,
            weights,
            logits.shape[1],
            float(routing.gain),
            active=shape.active,
            groups=groups,
            active_groups=routing.active_groups,
            members=shape.count // groups,
            padded_groups=power_above(groups),
            padded_members=power_above(shape.count // groups),
            sigmoid=routing.scoring == "sigmoid",
            normalized=routing.normalized,
            num_warps=1,
        )
        return picked, weights

    def _logits(self, rows: Tensor) -> Tensor:
        """[rows, parts to be summed, experts]. Products of 16-bit floats are exact in float32."""
        weight = self.router.weight
        if self.target.tensor_cores and rows.dtype == weight.dtype != torch.float32:
            return TritonMatmul(Floats(weight), None, self.target).in_parts(rows, torch.float32)
        return self.router.logits(rows)[:, None]


def sort_picks(picked: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The picks' indices in order of expert, and where each expert's begin, and the last's end."""
    order, bounds = picked.new_empty(picked.numel()), picked.new_empty(experts + 1)
    _sort_picks[(experts + 1,)](picked.contiguous(), order, bounds, len(order), PICKS_AT_ONCE)
    return order, bounds


@triton.jit(do_not_specialize=["parts"])
def _pick(
    logits: tl.tensor,
    pick_bias: tl.tensor,
    picked: tl.tensor,
    weights: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    active: tl.constexpr,
    groups: tl.constexpr,
    active_groups: tl.constexpr,
    members: tl.constexpr,  # experts in a group
    padded_groups: tl.constexpr,
    padded_members: tl.constexpr,
    sigmoid: tl.constexpr,
    normalized: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, padded_groups), tl.arange(0, padded_members)
    expert = group[:, None] * members + member[None, :]
    real = (group[:, None] < groups) & (member[None, :] < members)
    sums = tl.zeros([padded_groups, padded_members], tl.float32)
    for part in range(parts):
        sums += tl.load(logits + (row * parts + part) * groups * members + expert, real, other=0.0)
    if sigmoid:
        scores = tl.sigmoid(sums)
    else:
        scores = tl.where(real, tl.exp(sums - tl.max(tl.where(real, sums, -float("inf")))), 0.0)
        scores /= tl.sum(scores)
    merits = scores
    if pick_bias is not None:
        merits += tl.load(pick_bias + expert, real, other=0.0)
    # A NaN must still give picks that exist. It reaches the output through their weights.
    merits = tl.where(real, tl.where(merits == merits, merits, 0.0), -float("inf"))
    if groups > 1:
        allowed = _best_groups(merits, group, member, active_groups)
        merits = tl.where(allowed[:, None] | ~real, merits, BARRED)

    turns = tl.full([padded_groups, padded_members], -1, tl.int32)
    for turn in range(active):
        best = tl.min(tl.where(real & (merits == tl.max(merits)), expert, groups * members - 1))
        taken = real & (expert == best)
        turns = tl.where(taken, turn, turns)
        merits = tl.where(taken, -float("inf"), merits)
    if normalized:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0.0)) + 1e-20
    tl.store(picked + row * active + turns, expert, turns >= 0)
    tl.store(weights + row * active + turns, scores * gain, turns >= 0)


@triton.jit
def _best_groups(
    merits: tl.tensor, group: tl.tensor, member: tl.tensor, count: tl.constexpr
) -> tl.tensor:
    """Whether each group is among the `count` whose two best merits have the highest sum."""
    best, at = tl.max(merits, 1, return_indices=True)
    sums = best + tl.max(tl.where(member[None, :] == at[:, None], -float("inf"), merits), 1)
    earlier = (sums[None, :] == sums[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((sums[None, :] > sums[:, None]) | earlier).to(tl.int32), 1) < count


@triton.jit(do_not_specialize=["count"])
def _sort_picks(
    picked: tl.tensor, order: tl.tensor, bounds: tl.tensor, count: tl.tensor, step: tl.constexpr
) -> None:
    """One expert's part of a counting sort."""
    expert = tl.program_id(0)
    before = tl.zeros([step], tl.int32)
    for first in range(0, count, step):
        at = first + tl.arange(0, step)
        before += (tl.load(picked + at, at < count, other=expert) < expert).to(tl.int32)
    place = tl.sum(before)
    tl.store(bounds + expert, place)
    for first in range(0, count, step):
        at = first + tl.arange(0, step)
        mine = (tl.load(picked + at, at < count, other=-1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(mine, 0) - 1, at, mine > 0)
        place += tl.sum(mine)
