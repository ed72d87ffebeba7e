"""Rates of many templates at once, each with its best operating point and layer split.

Layers count as equal units here, which is exact for a model whose layers are alike. Whether some
split achieves a given round trip is a greedy question: cap each stage by time and by memory, and
fill the fastest first. Bisection then finds the least round trip.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array

from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.pipeline import round_trip_s
from mixfleet.planner.cost.queueing import Ints
from mixfleet.planner.solver.problem import PipelineTemplate, stages_of
from mixfleet.planner.solver.tables.stage_tables import StageCostTable, positions

# How many of so many layers each stage takes.
SplitRule = Callable[[PipelineTemplate, int], Sequence[int]]

_TOLERANCE = 1e-4
_SAMPLE = 12
_CHUNK_CELLS = 300_000  # bounds the temporary arrays


def screen(
    table: StageCostTable, templates: Sequence[PipelineTemplate], rule: SplitRule | None = None
) -> FloatArray:
    """Requests a second for each template; zero if it cannot hold the model or keep the targets."""
    rates = np.zeros(len(templates))
    by_depth = defaultdict(list)
    for index, template in enumerate(templates):
        stages = stages_of(template)
        if len(stages) <= table.layers.units and all(group in table.stages for group in stages):
            by_depth[len(stages)].append(index)
    for indices in by_depth.values():
        size = max(1, _CHUNK_CELLS // len(table.points))
        for start in range(0, len(indices), size):
            chunk = indices[start : start + size]
            rates[chunk] = _Templates(table, [templates[i] for i in chunk], rule).best_rates()
    return rates


def promising_points(table: StageCostTable, template: PipelineTemplate, count: int) -> list[int]:
    """The `count` operating points at which a template is estimated to serve the most."""
    templates = _Templates(table, [template], None)
    bisection = _Bisection(templates, templates.rate_upper_bounds() > 0)
    bisection.narrow(np.zeros(1), keep_within=0.8)
    order = np.argsort(-bisection.rates(bisection.high_s), kind="stable")
    return [int(point) for point in bisection.point[order[:count]]]


class _Templates:
    """Templates with the same number of stages."""

    def __init__(
        self, table: StageCostTable, templates: Sequence[PipelineTemplate], rule: SplitRule | None
    ) -> None:
        self.table = table
        self.groups = np.array([stages_of(template) for template in templates])
        self.positions = positions(self.groups.shape[1])
        self.points = np.flatnonzero(table.depth_suits(len(self.positions)))
        self.links_s = np.array([table.links_s(template) for template in templates])
        self.split = np.array([rule(s, table.layers.units) for s in templates]) if rule else None

    def lull(self, template: Ints, point: Ints) -> FloatArray:
        if not self.table.config.has_lulls:
            return np.ones(len(point))
        return np.asarray(self.table.lull[self.groups[template], point[:, None]].max(axis=1))

    def best_rates(self) -> FloatArray:
        """Each template's best rate. A sample of points sets one that few others could beat."""
        bounds, best = self.rate_upper_bounds(), np.zeros(len(self.groups))
        possible = bounds > 0
        rank = np.cumsum(possible, axis=1)
        sample = possible & (rank % (rank[:, -1:] // _SAMPLE + 1) == 0)
        sample |= possible & (bounds == bounds.max(axis=1, keepdims=True, initial=0))
        _Bisection(self, sample).narrow(best, tolerance=0.05)
        _Bisection(self, possible & (bounds >= best[:, None])).narrow(best)
        return best

    def rate_upper_bounds(self) -> FloatArray:
        """[template, point]: a rate that cannot be beaten, from sums over the stages."""
        table, points, units = self.table, self.points, self.table.layers.units
        kinds, kind = np.unique(self.groups * 4 + self.positions, return_inverse=True)
        kind, (templates, stages) = kind.reshape(self.groups.shape), self.groups.shape
        # Sparse, because a dense product this small is slower on BLAS's threads than on one.
        rows = np.arange(templates + 1) * stages
        counts = csr_array((np.ones(kind.size), kind.ravel(), rows), shape=(templates, len(kinds)))
        group, position = np.divmod(kinds, 4)
        room = table.room_units[group, position][:, points]
        fixed_s, unit_s = table.fixed_s[group, position][:, points], table.unit_s[group][:, points]
        template, column = np.nonzero(counts @ np.where(room >= 1, room, -1e6) >= units)

        def total(values: FloatArray) -> FloatArray:
            return np.asarray((counts @ values)[template, column])

        point = points[column]
        balanced_s = (units + total(fixed_s / unit_s)) / total(1 / unit_s)
        # No split is faster in sum than all stages full, less the surplus at the slowest's pace.
        slowest_s = unit_s[kind].max(axis=1)[template, column]
        fastest_s = unit_s[kind].min(axis=1)[template, column]
        layers_s = total(room * unit_s) - (total(room) - units) * slowest_s
        sum_s = total(fixed_s) + np.maximum(layers_s, units * fastest_s)
        sum_s += table.tokens[point] * self.links_s[template, 0] + self.links_s[template, 2]
        # Leaving out the slowest hop can only shorten it, so this is still a bound.
        least_s = round_trip_s(sum_s, balanced_s, 0.0, table.points.microbatches[point])
        rates = np.zeros((templates, len(points)))
        least_s, lull = least_s * (1 - _TOLERANCE), self.lull(template, point)
        rates[template, column] = table.config.rate(table.points, point, least_s, lull)
        return rates


class _Bisection:
    """Pairs of a template and an operating point, with bounds on each pair's least round trip."""

    def __init__(self, templates: _Templates, pairs: np.ndarray) -> None:
        self._table = table = templates.table
        template, column = np.nonzero(pairs)
        self.template: Ints = template
        self.point: Ints = templates.points[column]
        at, groups = self.point[:, None], templates.groups[template]
        fastest_first = np.argsort(table.unit_s[groups, at], axis=1, kind="stable")
        groups = np.take_along_axis(groups, fastest_first, axis=1)
        where = templates.positions[fastest_first]
        self._unit_s = table.unit_s[groups, at]
        self._fixed_s = table.fixed_s[groups, where, at]
        self._room = table.room_units[groups, where, at]
        self._lull = templates.lull(template, self.point)
        self._depth = table.points.microbatches[self.point]
        all_s, slowest_s, latency_s = templates.links_s[template].T
        self._hops_s = table.tokens[self.point] * all_s + latency_s
        self._slowest_hop_s = table.tokens[self.point] * slowest_s
        if templates.split is not None:
            units = templates.split[template[:, None], fastest_first]
            self.low_s = self.high_s = self._round_trip_s(units)[0]
            self._keep((units <= self._room).all(axis=1))
            return
        self.high_s, least_sum_s = self._round_trip_s(self._fill(self._room))
        shared = table.layers.units + (self._fixed_s / self._unit_s).sum(axis=1)
        balanced_s = shared / (1 / self._unit_s).sum(axis=1)
        self.low_s = round_trip_s(least_sum_s, balanced_s, self._slowest_hop_s, self._depth)

    def rates(self, trip_s: FloatArray) -> FloatArray:
        return self._table.config.rate(self._table.points, self.point, trip_s, self._lull)

    def narrow(
        self, best: FloatArray, keep_within: float = 1.0, tolerance: float = _TOLERANCE
    ) -> None:
        """Raises each template's `best`, and drops a pair as soon as it cannot be the one."""
        while True:
            np.maximum.at(best, self.template, self.rates(self.high_s))
            most = self.rates(self.low_s)
            self._keep((most > 0) & (most >= best[self.template] * keep_within * (1 - _TOLERANCE)))
            if not (self.high_s > self.low_s * (1 + tolerance)).any():
                return
            middle_s = np.sqrt(self.low_s * self.high_s)
            by_time = np.floor(((middle_s / self._depth)[:, None] - self._fixed_s) / self._unit_s)
            room = np.minimum(self._room, by_time)
            fits = (room.min(axis=1) >= 1) & (room.sum(axis=1) >= self._table.layers.units)
            reached_s = np.where(fits, self._round_trip_s(self._fill(room))[0], np.inf)
            self.low_s = np.where(reached_s <= middle_s, self.low_s, middle_s)
            self.high_s = np.minimum(self.high_s, reached_s)

    def _keep(self, rows: np.ndarray) -> None:
        for name, values in vars(self).items():
            if isinstance(values, np.ndarray):
                setattr(self, name, values[rows])

    def _fill(self, room: FloatArray) -> FloatArray:
        """Gives one unit to each stage, and the rest to the fastest."""
        extra = room - 1
        left = self._table.layers.units - room.shape[1] - (np.cumsum(extra, axis=1) - extra)
        return np.asarray(1 + np.minimum(np.maximum(left, 0), extra))

    def _round_trip_s(self, units: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The round trip, and the plain sum of stages and hops."""
        stage_s = self._fixed_s + units * self._unit_s
        sum_s = stage_s.sum(axis=1) + self._hops_s
        return round_trip_s(sum_s, stage_s.max(axis=1), self._slowest_hop_s, self._depth), sum_s
