"""Column generation: grows a pool of templates by what the prices favour, then packs replicas.

All effort is counted in templates and nodes, never in seconds, so the result is deterministic.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from heapq import nlargest
from itertools import combinations_with_replacement, islice
from math import inf

from mixfleet.planner.solver.bound import upper_bound
from mixfleet.planner.solver.columns import FEW_COLUMNS, Column, ColumnPool
from mixfleet.planner.solver.master import Demand, MasterProblem, Packing, Prices, Status
from mixfleet.planner.solver.pricing.neighbourhood import canonical
from mixfleet.planner.solver.problem import MAX_STAGES, PipelineTemplate, stages_of
from mixfleet.planner.solver.stage_tables import StageCostTable

_MOST_TO_ENUMERATE = 2500  # templates, over all serving configs
_MOST_TO_PACK = 150  # columns in one integer program
_ENTERING = 80
_EXPANSIONS_A_ROUND = 4
_SMALL_FLEET = 48  # cards
_SPREADS = 3
_ROUNDS = 7
_POLISH_ROUNDS = 4
_RECUTS = 3


class Effort(Enum):
    QUICK = auto()  # the starting templates alone: enough to tell what is possible
    FULL = auto()
    PROVEN = auto()  # with a bound


@dataclass(frozen=True)
class Solution:
    packing: Packing  # every column in it has a partition
    bound: float = inf  # on the rate of every packing
    exhaustive: bool = False  # every template was tried, so the bound is the integer program's own


INFEASIBLE = Solution(Packing(Status.INFEASIBLE, {}))


class ColumnGeneration:
    """One search for the packing that best meets a demand."""

    def __init__(self, pool: ColumnPool, tables: Sequence[StageCostTable], demand: Demand) -> None:
        self._pool, self._inventory, self._demand = pool, pool.inventory, demand
        self._tables = [table for table in tables if table.stages]
        self._active: dict[Column, None] = {}  # the columns in the linear program
        # A large fleet has more to gain from a longer search, and its owner will wait for one.
        self._effort_factor = 1 if sum(pool.inventory.stock.values()) <= _SMALL_FLEET else 1.5
        templates, self._listed = self._starting_templates()
        for table in self._tables:
            pool.offer(table, templates)

    def _starting_templates(self) -> tuple[list[PipelineTemplate], bool]:
        """The templates to start from, and whether they are the whole search space."""
        neighbourhood, stock = self._pool.neighbourhood, self._inventory.stock
        if self._pool.space.templates:
            return list(self._pool.space.templates(neighbourhood)), True
        # Each order of the slots is a template, so with many of them there is no need to count.
        if len(stock) <= 4 and sum(stock.values()) <= 8:
            most = _MOST_TO_ENUMERATE // max(len(self._tables), 1)
            if len(templates := list(islice(neighbourhood.every_template(), most + 1))) <= most:
                return templates, True
        return [*neighbourhood.uniform(), *neighbourhood.using_up(stock)], False

    @property
    def _columns(self) -> list[Column]:
        columns, most = self._pool.columns(set(self._tables)), self._demand.most_stages
        return [c for c in columns if most == MAX_STAGES or len(stages_of(c.template)) <= most]

    def solve(self, effort: Effort, starts: Sequence[Packing] = ()) -> Solution:
        """Searches for a packing at least as good as `starts`, the results of other searches."""
        for column in (column for start in starts for column in start.counts):
            self._pool.offer(column.table, [column.template])
            self._pool.keep(column)
        most = replace(self._demand, rate=None)
        if not self._columns and not most.pinned:
            return INFEASIBLE
        alike = all(table.layers.alike for table in self._tables)
        exhaustive = self._listed and alike
        bound = self._bound(most) if effort is Effort.PROVEN and not exhaustive else inf
        grow = effort is not Effort.QUICK and not self._listed
        if grow:
            self._generate(most)
        if self._demand.rate is not None:
            if self._relax(most)[0].rate < self._demand.rate:
                return INFEASIBLE
            if grow:
                self._generate(self._demand)
        if effort is not Effort.QUICK and not alike and len(self._columns) <= FEW_COLUMNS:
            for column in self._columns:
                self._cut(column)
        packing = self._pack(max(starts, key=lambda start: start.value, default=None))
        if packing.status.found and grow:
            packing = self._polish(packing)
        if exhaustive and self._demand.rate is None:
            bound = packing.rate + max(packing.best_bound - packing.value, 0)
        return Solution(packing, bound, exhaustive)

    def _bound(self, demand: Demand) -> float:
        """Bounds the rate, and offers real templates near the relaxed replicas of the bound."""
        start = list(self._relax(demand)[0].counts)
        bound, relaxed = upper_bound(self._pool, self._tables, demand, start)
        for column, stage_counts in relaxed.items():
            self._pool.offer(column.table, self._pool.neighbourhood.rounded(stage_counts))
        roles = {column.demand_class.role for column in [*relaxed, *demand.pinned]}
        if roles == {"both"} and not self._listed:
            # Not even a fraction of a split replica pays, so spend no effort on whole ones.
            self._tables = [table for table in self._tables if table.config.role == "both"]
            self._active = {c: None for c in self._active if c.demand_class.role == "both"}
        return bound

    def _relax(self, demand: Demand) -> tuple[Packing, Prices]:
        """Solves the linear program over the pool, letting in only the columns that pay."""
        while True:
            master = MasterProblem(self._inventory, demand, list(self._active), integer=False)
            solved = master.relax()
            if not solved:  # cutting real layers lowered some rates, and the demand is now missed
                return self._relax(replace(demand, rate=None))
            gains = {c: solved[1].gain(c) for c in self._columns if c not in self._active}
            paying = [column for column, gain in gains.items() if gain > 1 + 1e-3]
            if not paying:
                return solved
            self._active |= dict.fromkeys(nlargest(_ENTERING, paying, key=gains.__getitem__))

    def _generate(self, demand: Demand) -> None:
        """The pricing step: each round tries the neighbours of the columns that gain most."""
        count = int(_EXPANSIONS_A_ROUND * self._effort_factor)
        for _ in range(_ROUNDS):
            prices = self._relax(demand)[1]
            unexpanded = (column for column in self._columns if not self._pool.is_expanded(column))
            self._expand(nlargest(count, unexpanded, key=prices.gain))

    def _expand(self, columns: Sequence[Column]) -> None:
        for column in columns:
            self._pool.expand(column)
        for table in self._tables:  # the same cards may do better in another format or role
            self._pool.offer(table, [column.template for column in columns])

    def _polish(self, packing: Packing) -> Packing:
        """Packs again with columns near the chosen ones, for as long as that gains."""
        for _ in range(_POLISH_ROUNDS):
            self._offer_around(packing)
            better, before = self._pack(packing), packing.value
            if better.status.found and better.value > before:
                packing = better
            if packing.value <= before + 3e-3 * abs(before):
                break
        return packing

    def _offer_around(self, packing: Packing) -> None:
        """Offers changes to the chosen replicas, and uses for the cards that they leave over."""
        pool, left = self._pool, Counter(self._inventory.stock)
        for column, count in packing.counts.items():
            left.subtract({slot: round(cards * count) for slot, cards in column.cards.items()})
        leftovers = [template for template in pool.neighbourhood.using_up(+left) if template]
        for table in self._tables:
            pool.offer(table, leftovers)
        self._expand(list(packing.counts))
        for table, template in ((column.table, column.template) for column in packing.counts):
            pool.offer(table, (canonical(template + leftover) for leftover in leftovers))
            if +left:
                pool.offer(table, pool.neighbourhood.neighbours(template, leave_zone=True))
        for one, other in combinations_with_replacement(packing.counts, 2):
            pool.offer(one.table, [canonical(one.template + other.template)])

    def _pack(self, hint: Packing | None) -> Packing:
        """Packs, cuts the chosen templates on real layers, and packs again if that changed them."""
        relaxed, prices = self._relax(self._demand)
        columns = self._candidates(prices, [*relaxed.counts, *(hint.counts if hint else ())])
        for attempts_left in reversed(range(_RECUTS + 1)):
            master = MasterProblem(self._inventory, self._demand, columns, integer=True)
            if not (packing := master.pack(hint, exactly=self._listed)).status.found:
                return packing
            cut = {old: new for old in packing.counts if (new := self._cut(old))}
            if all(old in cut and cut[old].rate > old.rate * 0.995 for old in packing.counts):
                break
            columns = [cut.get(c, c) for c in columns if c in cut or c not in packing.counts]
            if attempts_left == 1:
                columns = [column for column in columns if column.partition]
        columns = list(dict.fromkeys([*cut.values(), *(hint.counts if hint else ())]))
        master = MasterProblem(self._inventory, self._demand, columns, integer=True)
        final = master.pack(exactly=True)
        # It had only the chosen columns, so what is proven is what the wider packing proved.
        status = packing.status if final.status is Status.OPTIMAL else final.status
        return replace(final, status=status, best_bound=packing.best_bound)

    def _candidates(self, prices: Prices, needed: Sequence[Column]) -> list[Column]:
        """The columns that lose least at these prices, and for each slot, the best that use it."""
        pool = sorted(self._columns, key=lambda c: prices.cost(c) - prices.revenue(c))
        chosen = [*needed, *pool]
        if self._listed:
            return list(dict.fromkeys(chosen))
        # Many differ only in how they spread the same cards over hosts. A few of those will do.
        seen: Counter[object] = Counter()
        varied = []
        for column in pool:
            seen[cards := (column.demand_class, frozenset(column.cards.items()))] += 1
            if seen[cards] <= _SPREADS:
                varied.append(column)
        chosen, pool = [*needed, *varied[: int(_MOST_TO_PACK * self._effort_factor)]], varied
        for slot in self._inventory.stock:
            chosen += islice((column for column in pool if slot in column.cards), 10)
        for side in (pinned.demand_class.other_side for pinned in self._demand.pinned):
            chosen += islice((column for column in pool if column.demand_class == side), 10)
        return list(dict.fromkeys(chosen))

    def _cut(self, column: Column) -> Column | None:
        self._active.pop(column, None)
        if cut := self._pool.cut(column):
            self._active[cut] = None
        return cut
