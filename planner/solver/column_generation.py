"""Column generation: grows a pool of templates by what the prices favour, then packs replicas.

All effort is counted in templates and nodes, never in seconds, so the result is deterministic.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from heapq import nlargest
from itertools import chain, combinations_with_replacement, islice, zip_longest
from math import inf

from mixfleet.planner.solver.bound import upper_bound
from mixfleet.planner.solver.columns import FEW_COLUMNS, Column, ColumnPool
from mixfleet.planner.solver.packing.master import Demand, MasterProblem, Packing, Prices, Status
from mixfleet.planner.solver.pricing.neighbourhood import canonical
from mixfleet.planner.solver.problem import (
    MAX_STAGES,
    HostClass,
    PipelineTemplate,
    SlotKey,
    stages_of,
)
from mixfleet.planner.solver.tables.stage_tables import StageCostTable

log = logging.getLogger(__name__)

_MOST_TO_ENUMERATE = 2500  # templates, over all serving configs
_MOST_TO_PACK = 64  # columns in one integer program
_ENTERING = 60
_EXPANSIONS_A_ROUND = 4
_SMALL_FLEET = 48  # cards
_SPREADS = 3
_ROUNDS = 7
_STALLED = 1.002  # two rounds that raise the linear program by less end the search
_POLISH_ROUNDS = 3
_RECUTS, _RECUTS_IF_LISTED = 2, 3
_WORTH_RECUTTING = 0.01  # of a packing's value, that real layers took from it
_FOR_EACH_SLOT = 8  # or as many as this, in a fleet of many classes
_MOST_LISTED_TO_PACK = 1000  # of a baseline's
_MOST_TO_PACK_IN_A_ZONE = 48
_MOST_ACROSS_ZONES = 20
_FEWEST_FOR_A_MODEL = 24


class Effort(Enum):
    QUICK = auto()  # the starting templates alone: enough to tell what is possible
    FULL = auto()
    PROVEN = auto()  # with a bound


@dataclass(frozen=True)
class Solution:
    packing: Packing  # every column in it has a partition
    bound: float = inf  # on the rate of every packing
    exhaustive: bool = False  # every template was tried, so the bound is the integer program's own
    fractional_rate: float = 0.0  # of the columns that were found, were fractions of them allowed


INFEASIBLE = Solution(Packing(Status.INFEASIBLE, {}))


class ColumnGeneration:
    """One search for the packing that best meets a demand.

    Each model has a pool of its own, with its tables. The pools are of the same classes of host.
    """

    def __init__(
        self, tables: Mapping[ColumnPool, Sequence[StageCostTable]], demand: Demand
    ) -> None:
        self._tables = {pool: [t for t in own if t.stages] for pool, own in tables.items()}
        self._pools = {pool.inventory: pool for pool in tables}
        self._inventory, self._demand = next(iter(self._pools)), demand
        self._active: dict[Column, None] = {}  # the columns in the linear program
        # A large fleet has more to gain from a longer search, and its owner will wait for one.
        self._effort_factor = 1 if sum(self._inventory.stock.values()) <= _SMALL_FLEET else 1.5
        self._fractional_rate, self._listed = 0.0, True
        for pool in tables:
            templates, listed = self._starting_templates(pool)
            self._offer(pool, templates)
            self._listed &= listed

    def _starting_templates(self, pool: ColumnPool) -> tuple[list[PipelineTemplate], bool]:
        """The templates to start from, and whether they are the whole search space."""
        neighbourhood, stock = pool.neighbourhood, self._inventory.stock
        if pool.space.templates:
            return list(pool.space.templates(neighbourhood)), True
        # Each order of the slots is a template, so with many of them there is no need to count.
        if len(stock) <= 4 and sum(stock.values()) <= 8:
            most = _MOST_TO_ENUMERATE // max(len(self._tables[pool]), 1)
            if len(templates := list(islice(neighbourhood.every_template(), most + 1))) <= most:
                return templates, True
        return [*neighbourhood.uniform(), *self._using_up(pool, stock)], False

    def _using_up(self, pool: ColumnPool, stock: Mapping[SlotKey, int]) -> list[PipelineTemplate]:
        """Pipelines over all these cards, and over each part of them that the engine can join."""
        parts = [stock]
        for types in dict.fromkeys(t for table in self._tables[pool] for t in table.joinable_types):
            part = {(h, s): n for (h, s), n in stock.items() if h.slots[s].type.name in types}
            parts += [part] if part not in parts else []
        return [each for part in parts for each in pool.neighbourhood.using_up(part) if each]

    def _offer(self, pool: ColumnPool, templates: Sequence[PipelineTemplate]) -> None:
        for table in self._tables[pool]:
            pool.offer(table, templates)

    def _pool_of(self, column: Column) -> ColumnPool:
        return self._pools[column.table.inventory]

    def _by_pool(self, columns: Iterable[Column]) -> dict[ColumnPool, list[Column]]:
        found: dict[ColumnPool, list[Column]] = {pool: [] for pool in self._tables}
        for column in columns:
            found[self._pool_of(column)].append(column)
        return found

    @property
    def _columns(self) -> list[Column]:
        columns = (c for pool, tables in self._tables.items() for c in pool.columns(set(tables)))
        most = self._demand.most_stages
        return [c for c in columns if most == MAX_STAGES or len(stages_of(c.template)) <= most]

    def solve(self, effort: Effort, starts: Sequence[Packing] = ()) -> Solution:
        """Searches for a packing at least as good as `starts`, the results of other searches."""
        for column in (column for start in starts for column in start.counts):
            self._pool_of(column).offer(column.table, [column.template])
            self._pool_of(column).keep(column)
        most = replace(self._demand, rate=None)
        if not self._columns and not most.pinned:
            return INFEASIBLE
        alike = all(table.layers.alike for tables in self._tables.values() for table in tables)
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
            bound = self._listed_bound(packing)
        return Solution(packing, bound, exhaustive, self._fractional_rate)

    def simplest(self, best: Packing, rate: float) -> Packing:
        """The packing with the fewest stages across hosts, of those that serve this rate."""
        prices, most = self._relax(self._demand)[1], max(c.crossings for c in best.counts)
        taken: Counter[object] = Counter()
        columns = list(best.counts)
        for column in self._ranked(prices):
            kinds = [(column.crossings, column.demand_class, slot) for slot in column.cards]
            if column.crossings <= most and min(map(taken.__getitem__, kinds)) < _SPREADS:
                taken.update(kinds)
                columns.append(column)
        self._demand = replace(self._demand, rate=rate, counts_crossings=True)
        return self._packed(list(dict.fromkeys(columns))[: 2 * _MOST_TO_PACK], best)

    def bound(self) -> float:
        """An upper bound on the rate, with no search for a packing beyond what that needs."""
        if self._listed:
            return self.solve(Effort.PROVEN).bound
        return self._bound(self._demand)

    def _listed_bound(self, packing: Packing) -> float:
        """The integer program's own bound, without its rule of thumb on sharing a host's NIC."""
        if any(any(piece[-2:]) for column in self._columns for _, piece in column.host_pieces):
            master = MasterProblem(
                self._inventory, self._demand, self._columns, integer=True, pooled_nics=True
            )
            packing = max(packing, master.pack(exactly=True), key=lambda each: each.best_bound)
        return packing.rate + max(packing.best_bound - packing.value, 0)

    def _bound(self, demand: Demand) -> float:
        """Bounds the rate, and offers real templates near the relaxed replicas of the bound."""
        start = list(self._relax(demand)[0].counts)
        pools = {table: pool for pool, tables in self._tables.items() for table in tables}
        bound, relaxed = upper_bound(pools, self._inventory, demand, start)
        for column, stage_counts in relaxed.items():
            pool = self._pool_of(column)
            pool.offer(column.table, pool.neighbourhood.rounded(stage_counts))
        roles = {column.demand_class.role for column in [*relaxed, *demand.pinned]}
        if roles == {"both"} and not self._listed:
            # Not even a fraction of a split replica pays, so spend no effort on whole ones.
            for tables in self._tables.values():
                tables[:] = [t for t in tables if t.config.role == "both"] or tables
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
        count, values = int(_EXPANSIONS_A_ROUND * self._effort_factor), [-inf, -inf]
        for number in range(1, _ROUNDS + 1):
            relaxed, prices = self._relax(demand)
            log.info("  round %d: %s kinds of replica", number, f"{len(self._columns):,}")
            if relaxed.value - values[-2] < (_STALLED - 1) * abs(relaxed.value):
                return
            values.append(relaxed.value)
            for pool, columns in self._by_pool(self._columns).items():
                unexpanded = (column for column in columns if not pool.is_expanded(column))
                best = nlargest(count, unexpanded, key=prices.gain)
                self._expand(pool, best, self._cheapest_hosts(prices))

    def _cheapest_hosts(self, prices: Prices) -> list[HostClass]:
        """The classes of host: the cheapest with each type of card, then the next, and so on."""
        by_type: dict[str, list[HostClass]] = defaultdict(list)
        for host, slot in sorted(prices.cards, key=prices.cards.__getitem__):
            by_type[host.slots[slot].type.name].append(host)
        in_turns = chain.from_iterable(zip_longest(*by_type.values()))
        return list(dict.fromkeys(filter(None, in_turns)))

    def _expand(
        self, pool: ColumnPool, columns: Sequence[Column], spare: Sequence[HostClass]
    ) -> None:
        pool.expand(columns, spare)
        # The same cards may do better in another format or role.
        self._offer(pool, [column.template for column in columns])

    def _polish(self, packing: Packing) -> Packing:
        """Packs again with columns near the chosen ones, for as long as that gains."""
        for _ in range(_POLISH_ROUNDS):
            log.info("  packing them on the hosts")
            self._offer_around(packing)
            better, before = self._pack(packing), packing.value
            if better.status.found and better.value > before:
                packing = better
            if packing.value <= before + 3e-3 * abs(before):
                break
        return packing

    def _offer_around(self, packing: Packing) -> None:
        """Offers changes to the chosen replicas, and uses for the cards that they leave over."""
        left = Counter(self._inventory.stock)
        for column, count in packing.counts.items():
            left.subtract({slot: round(cards * count) for slot, cards in column.cards.items()})
        for pool, chosen in self._by_pool(packing.counts).items():
            self._offer_changes(pool, chosen, +left)

    def _offer_changes(
        self, pool: ColumnPool, chosen: Sequence[Column], left: Counter[SlotKey]
    ) -> None:
        leftovers = self._using_up(pool, left)
        self._offer(pool, leftovers)
        spare = list(dict.fromkeys([*(host for host, _ in left), *self._inventory.classes]))
        self._expand(pool, chosen, spare)
        changed: dict[StageCostTable, list[PipelineTemplate]] = defaultdict(list)
        for column in chosen:
            changed[column.table] += (canonical(column.template + each) for each in leftovers)
            if left:
                far = column.demand_class.role == "both"
                changed[column.table] += pool.neighbourhood.neighbours(
                    column.template, spare, leave_zone=far
                )
        for one, other in combinations_with_replacement(chosen, 2):
            changed[one.table].append(canonical(one.template + other.template))
        for table, templates in changed.items():
            pool.offer(table, templates, {c.demand_class.zone for c in chosen if len(c.zones) > 1})

    def _pack(self, hint: Packing | None) -> Packing:
        relaxed, prices = self._relax(self._demand)
        self._fractional_rate = relaxed.rate
        needed, ranked = [*relaxed.counts, *(hint.counts if hint else ())], self._ranked(prices)
        if self._listed:
            narrowed = any(pool.space.templates for pool in self._tables)
            most = _MOST_LISTED_TO_PACK if narrowed else len(ranked)
            return self._packed(
                list(dict.fromkeys([*needed, *self._with_each_slot(ranked, most)])), hint
            )
        most = max(
            int(_MOST_TO_PACK * self._effort_factor), _FOR_EACH_SLOT * len(self._inventory.stock)
        )
        if len(self._tables) > 1:
            return self._packed(self._of_each_model(ranked, needed, most, relaxed, prices), hint)
        if self._zones_stand_apart:
            needed += list(self._best_of_each_zone(ranked, needed, hint))
            ranked, most = [c for c in ranked if len(c.zones) > 1], _MOST_ACROSS_ZONES
        return self._packed(self._candidates(ranked, needed, most), hint)

    def _of_each_model(
        self,
        ranked: Sequence[Column],
        needed: Sequence[Column],
        most: int,
        relaxed: Packing,
        prices: Prices,
    ) -> list[Column]:
        """Each model's candidates. One that needs only a part of a replica wants a cheap one."""
        shares = self._demand.model_shares

        def loss_at_its_own_rate(column: Column) -> float:
            used = min(shares[column.demand_class.model] * relaxed.rate / column.rate, 1)
            return prices.cost(column) - used * prices.revenue(column)

        each, chosen = max(most // (2 * len(shares)), _FEWEST_FOR_A_MODEL), list(needed)
        for own in self._by_pool(ranked).values():
            chosen = self._candidates(own, chosen, each)
            chosen = self._candidates(sorted(own, key=loss_at_its_own_rate), chosen, each)
        return chosen

    @property
    def _zones_stand_apart(self) -> bool:
        """Whether the fleet's rate is the sum of its zones', but for replicas that span them."""
        demand = self._demand
        plain = demand.rate is None and demand.budget is None
        plain = plain and not demand.pinned and not any(demand.losses.values())
        return plain and len(demand.shares) == 1 and len(self._inventory.zones) > 1

    def _best_of_each_zone(
        self, ranked: Sequence[Column], needed: Sequence[Column], hint: Packing | None
    ) -> Iterator[Column]:
        """The columns of each zone's own packing. Branch and bound is far quicker on each alone."""
        for zone in self._inventory.zones:
            inside, also = ([c for c in some if c.zones == {zone}] for some in (ranked, needed))
            columns = self._candidates(inside, also, _MOST_TO_PACK_IN_A_ZONE)
            yield from self._packed(columns, hint).counts

    def _packed(self, columns: list[Column], hint: Packing | None) -> Packing:
        """Packs, cuts the chosen templates on real layers, and packs again if that lost much."""
        recuts = _RECUTS_IF_LISTED if self._listed else _RECUTS
        for attempt in range(_RECUTS_IF_LISTED + 1):
            master = MasterProblem(self._inventory, self._demand, columns, integer=True)
            if not (packing := master.pack(hint, exactly=self._listed)).status.found:
                return packing
            if all(column.partition for column in packing.counts):
                return packing
            cut = {old: self._cut(old) for old in packing.counts}
            columns = list(dict.fromkeys(filter(None, (cut.get(c, c) for c in columns))))
            real = [column for column in columns if column.partition]
            master = MasterProblem(self._inventory, self._demand, real, integer=True)
            hint = master.pack(hint, exactly=self._listed)
            allowed = 1e-4 if self._listed else _WORTH_RECUTTING
            near = hint.value >= packing.value - allowed * abs(packing.value)
            if hint.status.found and hint.rate > 0 and (near or attempt >= recuts):
                break
        # It had only the columns that were cut, so what is proven is what the wider packing proved.
        assert hint
        status = packing.status if hint.status is Status.OPTIMAL else hint.status
        return replace(hint, status=status, best_bound=packing.best_bound)

    def _ranked(self, prices: Prices) -> list[Column]:
        """The pool's columns, from those that lose least at these prices."""
        return sorted(self._columns, key=lambda c: prices.cost(c) - prices.revenue(c))

    def _candidates(
        self, ranked: Sequence[Column], needed: Sequence[Column], most: int
    ) -> list[Column]:
        """The first of the ranked columns, and for each slot, the first that use it."""
        # Many differ only in how they spread the same cards over hosts. A few of those will do.
        seen: Counter[object] = Counter()
        varied = []
        for column in ranked:
            seen[cards := (column.demand_class, frozenset(column.cards.items()))] += 1
            if seen[cards] <= _SPREADS:
                varied.append(column)
        chosen = [*needed, *self._with_each_slot(varied, most)]
        for side in (pinned.demand_class.other_side for pinned in self._demand.pinned):
            chosen += islice((column for column in varied if column.demand_class == side), 10)
        return list(dict.fromkeys(chosen))

    def _with_each_slot(self, ranked: Sequence[Column], most: int) -> Iterator[Column]:
        yield from ranked[:most]
        each = min(10, max(2, most // max(len(self._inventory.stock), 1)))
        for slot in self._inventory.stock:
            yield from islice((column for column in ranked if slot in column.cards), each)

    def _cut(self, column: Column) -> Column | None:
        self._active.pop(column, None)
        if cut := self._pool_of(column).cut(column):
            self._active[cut] = None
        return cut
