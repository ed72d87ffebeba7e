"""Chooses one template's layer ranges and operating point, with each layer costed by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from mixfleet.planner.cost.amounts import Amount, FloatArray
from mixfleet.planner.cost.pipeline import round_trip_s
from mixfleet.planner.solver.pricing.screen import promising_points
from mixfleet.planner.solver.problem import PipelineTemplate, stages_of
from mixfleet.planner.solver.tables.stage_tables import StageCostTable, positions

Cuts = tuple[int, ...]  # where each stage starts, then the number of layers

_SHORTLIST = 4  # operating points to cut for, when the screen's estimate is not exact


@dataclass(frozen=True)
class LayerPartition:
    """The layers of each stage of a template, and what they serve at their best operating point."""

    table: StageCostTable
    template: PipelineTemplate
    cuts: Cuts
    point: int
    round_trip_s: float
    rate: float


def best_partition(
    table: StageCostTable, template: PipelineTemplate, counts: Sequence[int | None] | None = None
) -> LayerPartition | None:
    """Finds the partition with the highest rate. `counts` fixes the layers of some stages."""
    stages = stages_of(template)
    if not all(group in table.stages for group in stages):
        return None
    counts = counts or [None] * len(stages)
    candidates: list[Cuts | None]
    if None not in counts:
        candidates = [(0, *accumulate(count or 0 for count in counts))]
    else:
        exact = table.layers.alike and not any(counts)
        points = promising_points(table, template, 1 if exact else _SHORTLIST)
        if not exact:
            points += [0]
        if any(counts):  # the screen knows nothing of them, so look more widely
            suited = np.flatnonzero(table.depth_suits(len(stages)))
            points += suited[:: len(suited) // 48 + 1].tolist()
        candidates = [_best_cuts(table, template, point, counts) for point in points]
        if table.sizes_host_tier_by_first_stage and not any(counts):
            candidates += [each for cuts in candidates if cuts for each in _first_longest(cuts)]
    allowed = (c for c in dict.fromkeys(candidates) if c and table.may_begin[list(c)].all())
    if table.sizes_host_tier_by_first_stage:
        allowed = (cuts for cuts in allowed if _first_caches_most(table, template, cuts))
    partitions = [_rated(table, template, cuts) for cuts in allowed]
    return max(filter(None, partitions), key=lambda partition: partition.rate, default=None)


def resized(partition: LayerPartition, tokens: float, sequences: float) -> LayerPartition | None:
    """The partition with its limits on a step's tokens and on sequences multiplied by these.

    Limits that the user pinned stay. The KV cache gets what the new workspace leaves. None if that
    is too little, or if a pin with these limits would be refused.
    """
    table, template, cuts = partition.table, partition.template, partition.cuts
    config, point = table.config, table.points[[partition.point]]
    factors = {"max_batch_tokens": tokens, "max_sequences": sequences}
    limits = {
        name: np.maximum(np.round(getattr(point, name) * factor), 1)
        for name, factor in factors.items()
        if name not in config.limits
    }
    point = replace(point, held_sequences=np.ones(1), held_tokens=np.ones(1), **limits)
    points = table.points
    within = points.max_batch_tokens <= point.max_batch_tokens
    within &= points.microbatches * points.decodes <= point.max_sequences
    if not _rated(table, template, cuts, within & (points.microbatches == point.microbatches)):
        return None
    only = stages_of(template), point
    single = StageCostTable(table.problem, table.inventory, config, table.cache_level, only)
    fits = np.isfinite(stage_times_s(single, template, cuts)).all()
    return replace(partition, table=single, point=0) if fits else None


def _first_longest(cuts: Cuts) -> list[Cuts]:
    """Cuts near these whose first stage has the most layers: by a swap, and by an even split."""
    held = np.diff(cuts).tolist()
    longest = held.index(max(held))
    held[0], held[longest] = held[longest], held[0]
    each, spare = divmod(cuts[-1], len(held))
    even = [each + int(stage < spare) for stage in range(len(held))]
    return [(0, *accumulate(counts)) for counts in (held, even)]


def _first_caches_most(table: StageCostTable, template: PipelineTemplate, cuts: Cuts) -> bool:
    layout = table.stages[stages_of(template)[0]].kv[0].layout
    first, *others = (layout.block_bytes(*layers) for layers in pairwise(cuts))
    return all(other <= first for other in others)


def stage_times_s(table: StageCostTable, template: PipelineTemplate, cuts: Cuts) -> FloatArray:
    """[stage, point]; infinite where the stage's layers do not fit."""
    stages = stages_of(template)
    held = table.layers.held(cuts)
    times = []
    placed = zip(stages, positions(len(stages)), held, pairwise(cuts), strict=True)
    for group, position, kinds, layers in placed:
        stage = table.stages[group]
        fits = (stage.spare_bytes(kinds, layers, position, len(stages)) >= 0).all(axis=0)
        times.append(np.where(fits, stage.fixed_s[position] + kinds @ stage.layer_s, np.inf))
    return np.array(times)


def _rated(
    table: StageCostTable, template: PipelineTemplate, cuts: Cuts, among: Amount = True
) -> LayerPartition | None:
    """Rate a template with these layer ranges, at the best of the operating points in a mask."""
    stage_s = stage_times_s(table, template, cuts)
    suited = table.depth_suits(len(stage_s)) & among
    usable = np.flatnonzero(np.isfinite(stage_s).all(axis=0) & suited)
    all_s, slowest_s, latency_s = table.links_s(template)
    through_s = stage_s.sum(axis=0) + table.tokens * all_s + latency_s
    depth = table.points.microbatches
    trip_s = round_trip_s(through_s, stage_s.max(axis=0), table.tokens * slowest_s, depth)[usable]
    lull = table.lull[list(stages_of(template))].max(axis=0)[usable]
    rates = table.config.rate(table.points, usable, trip_s, lull)
    if not rates.any():
        return None
    best = rates.argmax()
    return LayerPartition(
        table, template, cuts, int(usable[best]), float(trip_s[best]), float(rates[best])
    )


def _best_cuts(
    table: StageCostTable, template: PipelineTemplate, point: int, counts: Sequence[int | None]
) -> Cuts | None:
    """Bisects a ceiling on stage time for the least round trip. A lower one raises their sum."""
    costs = _range_costs_s(table, template, point, counts)
    all_s, _, latency_s = table.links_s(template)
    hops_s = table.tokens[point] * all_s + latency_s
    depth = table.points.microbatches[point]
    ceilings = np.unique(costs[np.isfinite(costs)].round(12)) + 1e-12
    best_s, best = np.inf, None
    low, high = 0, len(ceilings)
    while low < high:
        middle = (low + high) // 2
        cuts, times_s = _cheapest_chain(np.where(costs <= ceilings[middle], costs, np.inf))
        sum_s = times_s.sum() + hops_s
        # The slowest hop is the same for all cuts, and counting it would only make them tie.
        if (trip_s := round_trip_s(sum_s, times_s.max(), 0.0, depth)) < best_s:
            best_s, best = trip_s, cuts
        low, high = (middle + 1, high) if sum_s > depth * ceilings[middle] else (low, middle)
    return best


def _range_costs_s(
    table: StageCostTable, template: PipelineTemplate, point: int, counts: Sequence[int | None]
) -> FloatArray:
    """[stage, first layer, end]; infinite for a range that is empty, too big or not as pinned."""
    before, stages = table.layers.before, stages_of(template)
    held = before[None, :] - before[:, None]  # [first, end, kind]
    size = held.sum(axis=2)
    first, end = np.indices(size.shape, sparse=True)
    costs = []
    for group, position, count in zip(stages, positions(len(stages)), counts, strict=True):
        stage = table.stages[group]
        allowed = size == count if count else size >= 1
        allowed &= table.may_begin[first]
        needed = held @ stage.layer_bytes[:, :, point].T
        needed += stage.kv_excess_bytes(first, end, len(stages), point)
        allowed &= (needed <= stage.room_bytes[:, position, point]).all(axis=2)
        seconds = stage.fixed_s[position, point] + held @ stage.layer_s[:, point]
        costs.append(np.where(allowed, seconds, np.inf))
    return np.array(costs)


def _cheapest_chain(costs: FloatArray) -> tuple[Cuts, FloatArray]:
    """Dynamic programming over layers. The times are infinite if no chain covers them all."""
    reached = np.where(np.arange(costs.shape[1]) == 0, 0.0, np.inf)
    starts = []
    for stage in costs:
        through = reached[:, None] + stage
        starts.append(through.argmin(axis=0))
        reached = through.min(axis=0)
    cuts = [costs.shape[1] - 1]
    for start in reversed(starts):
        cuts.insert(0, int(start[cuts[0]]))
    times_s = costs[np.arange(len(costs)), cuts[:-1], cuts[1:]]
    return tuple(cuts), times_s if np.isfinite(reached[-1]) else np.full(len(costs), np.inf)
