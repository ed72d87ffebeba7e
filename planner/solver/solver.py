"""The solver's interface: a plan's options in, and replicas on real cards out."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import inf
from typing import Any, NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import CardType, Fleet, Role
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FormatChoice, stage_formats
from mixfleet.planner.options import DEFAULT_CONTEXT, PlanOptions
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.solver.baselines import baseline_space
from mixfleet.planner.solver.column_generation import ColumnGeneration, Effort, Solution
from mixfleet.planner.solver.columns import Column, ColumnPool, DemandClass, SearchSpace
from mixfleet.planner.solver.packing.losses import MOST_HOSTS_APART, host_losses
from mixfleet.planner.solver.packing.master import Demand, Packing, Status
from mixfleet.planner.solver.placing.assignment import bind
from mixfleet.planner.solver.placing.flows import Flows
from mixfleet.planner.solver.placing.pins import pin_formats, place_pins
from mixfleet.planner.solver.problem import (
    MAX_STAGES,
    MAX_TENSOR_PARALLEL,
    HostClass,
    Inventory,
    Problem,
    host_classes,
    stages_of,
)
from mixfleet.planner.solver.tables.cache_levels import CacheLevels
from mixfleet.planner.solver.tables.stage_tables import StageCostTable
from mixfleet.planner.solver.transfer_pools import TransferPools
from mixfleet.planner.workload.reuse import ReuseCurve, curve_of_sessions, curve_of_traffic
from mixfleet.planner.workload.workload import Workload

ROLES: Mapping[str, tuple[Role, ...]] = {
    "never": ("both",),
    "auto": ("both", "prefill", "decode"),
    "always": ("prefill", "decode"),
}
_USUAL_TPOT_S = 0.05  # to tell how many sessions are being answered at once
_RATE_GUESSES, _NEAR_RATES = 3, 1.25


@dataclass(frozen=True)
class SolverResult:
    """A placement on real cards. If there is none, it is false, and `status` says why."""

    solution: Solution
    flows: Flows | None = None
    columns: Sequence[Column] = ()  # of each replica

    def __bool__(self) -> bool:
        return self.rate > 0

    @property
    def status(self) -> Status:
        """That of its packing, except that one which serves nothing counts as none."""
        status = self.solution.packing.status
        if self or not status.found:
            return status
        return Status.INFEASIBLE if status is Status.OPTIMAL else Status.NODE_LIMIT

    @property
    def rate(self) -> float:
        """Requests a second, under the analytic model."""
        return self.flows.rate if self.flows else 0.0

    @cached_property
    def replicas(self) -> Sequence[Replica]:
        return self.flows.replicas() if self.flows else ()

    @property
    def is_split(self) -> bool:
        return any(column.demand_class.role != "both" for column in self.columns)

    @property
    def depth(self) -> int:
        """The most stages in a replica that the solver placed."""
        return max((len(stages_of(c.template)) for c in self.solution.packing.counts), default=0)

    @property
    def crossings(self) -> int:
        """The stages that are on another host than the stage before, in all its replicas."""
        return sum(column.crossings for column in self.columns)

    @cached_property
    def cards(self) -> set[str]:
        stages = (s for placed in (self.flows.placed if self.flows else ()) for s in placed.stages)
        return {card.id for stage in stages for card in stage}

    @cached_property
    def layout(self) -> Hashable:
        """What is equal for one solver's placements if their replicas are."""
        return tuple((column.demand_class, column.partition) for column in self.columns)


class SharedStock(NamedTuple):
    """The cards that several models choose from, and about the share that one of them will get."""

    classes: Sequence[HostClass]
    share: float


def free_classes(fleet: Fleet, cards: Set[str] | None, *, survives: bool) -> list[HostClass]:
    """The classes of host that these cards, or all, make up outside the pins."""
    pinned = {card for pin in fleet.pins for card in pin.cards}
    apart = survives and len(fleet.hosts) <= MOST_HOSTS_APART
    return host_classes(fleet, (cards or fleet.cards.keys()) - pinned, apart=apart)


class Solver:
    """Searches a fleet, or only `cards` of it. Its searches share their tables and columns.

    The hit rate of sessions depends on their rate. It is that at `session_rate`, which by default
    is about what these cards can serve.
    """

    def __init__(
        self,
        options: PlanOptions,
        cards: Set[str] | None = None,
        session_rate: float | None = None,
        shared: SharedStock | None = None,
    ) -> None:
        self.options, self.cards, fleet = options, cards, options.fleet
        model, draft = options.model.architecture, options.draft_architecture
        self.problem = Problem(
            fleet, model, options.engine, draft, options.max_weight_share, options.name
        )
        if not shared:
            shared = SharedStock(free_classes(fleet, cards, survives=bool(options.survive)), 1)
        self.inventory = Inventory.of(self.problem, shared.classes)
        self._formats, self._split_formats = _useful_formats(options)
        self.transfers = _transfer_pools(options, self._split_formats)
        memory_bytes = sum(fleet.cards[card].free_bytes for card in cards or fleet.cards)
        curve = _reuse_curve(options, cards, session_rate)
        self._levels = CacheLevels(self.problem, curve, memory_bytes * shared.share)
        self.pinned = place_pins(options, self.problem, self.transfers, self._levels)
        pinned = [placed.column for placed in self.pinned]
        self.losses = host_losses(shared.classes, pinned, options.survive)
        self.pool = ColumnPool(self.inventory, SearchSpace(), self.transfers)
        self._baseline_pools: dict[str, ColumnPool] = {}
        self._tables: dict[tuple[Role, Workload], list[StageCostTable]] = {}

    def tables(
        self, role: Role = "both", workload: Workload | None = None, max_context: int | None = None
    ) -> list[StageCostTable]:
        """A table for each format, speculation and cache size; by default, for all requests."""
        options, workload = self.options, workload or self.options.workload
        if (role, workload) not in self._tables:
            speculations = [None] if role == "prefill" else options.speculations
            formats = self._formats if role == "both" else self._split_formats
            configs = (
                options.serving_config(role, workload, max_context or options.max_context, *choice)
                for choice in product(formats, speculations)
            )
            tables = [t for config in configs for t in self._levels.tables(self.inventory, config)]
            self._tables[role, workload] = tables
        return self._tables[role, workload]

    def solve(
        self,
        roles: Iterable[Role],
        effort: Effort,
        *,
        rate: float | None = None,
        budget: float | None = None,
        starts: Iterable[SolverResult] = (),
        most_stages: int = MAX_STAGES,
    ) -> SolverResult:
        """Finds the most requests a second, or with `rate` the cheapest cards that serve it."""
        demand = self.demand(rate=rate, most_stages=most_stages, budget=budget)
        return self._search(self.pool, self.tables_for(roles), demand, effort, starts)

    def pins_alone(self) -> SolverResult:
        """The pinned replicas, and no others."""
        packing = Packing(Status.OPTIMAL, {})
        return self._bind(Solution(packing), {self.options.workload: 1.0})

    def bound(self, roles: Iterable[Role]) -> float:
        """An upper bound on the requests a second, for less work than a solve."""
        return ColumnGeneration({self.pool: self.tables_for(roles)}, self.demand()).bound()

    def simplest(self, best: SolverResult, share: float) -> SolverResult:
        """The placement with fewest stages across hosts that serves this share of the best's."""
        packing = best.solution.packing
        if not any(column.crossings for column in packing.counts) or not best.flows:
            return best
        kinds = {(c.demand_class.role, c.demand_class.workload) for c in packing.counts}
        kinds |= {("both", workload) for _, workload in kinds if self.options.may_join_phases}
        tables = [table for kind, own in self._tables.items() if kind in kinds for table in own]
        search = ColumnGeneration({self.pool: tables}, self.demand(best.flows.shares))
        simpler = search.simplest(packing, share * packing.rate)
        if not simpler.status.found:
            return best
        found = self._bind(replace(best.solution, packing=simpler), best.flows.shares)
        return (
            found if found.crossings < best.crossings and found.rate >= share * best.rate else best
        )

    def tables_for(self, roles: Iterable[Role]) -> list[StageCostTable]:
        """The tables of these roles, or only of unsplit replicas if two replicas cannot fit."""
        roles, stock = list(roles), self.inventory.stock
        if "both" in roles and not self.pinned:
            free_bytes = sum(host.slots[slot].free_bytes * n for (host, slot), n in stock.items())
            if all(free_bytes < 2 * table.least_weights_bytes for table in self.tables()):
                roles = ["both"]
        return [table for role in roles for table in self.tables(role)]

    def demand(self, shares: Mapping[Workload, float] | None = None, **asked: Any) -> Demand:
        """What the master problem is asked for this model: by default, all of its requests."""
        name, shares = self.options.name, shares or {self.options.workload: 1.0}
        return Demand(
            {DemandClass("both", part, None, model=name): share for part, share in shares.items()},
            pinned=[placed.column for placed in self.pinned],
            transfer_pools=len(self.transfers),
            losses={name: self.losses},
            **asked,
        )

    def solve_by_length(self, effort: Effort) -> SolverResult | None:
        """Solves with only some replicas holding the rare long requests. None if there are none."""
        options, workload = self.options, self.options.workload
        usual = np.percentile([sum(lengths) for lengths in workload.requests], 90)
        cut = max(DEFAULT_CONTEXT, 2 ** int(np.ceil(np.log2(usual))))
        short, long = workload.between(0, cut), workload.between(cut, options.max_context)
        if not short or not long or options.max_context < 2 * cut or self.pinned:
            return None
        shares = {part: len(part.requests) / len(workload.requests) for part in (short, long)}
        tables = self.tables("both", short, cut) + self.tables("both", long)
        return self._search(self.pool, tables, self.demand(shares), effort)

    def baseline(self, name: str, most_stages: int = MAX_STAGES) -> SolverResult:
        """Finds the best placement in a baseline's narrower search space."""
        demand = self.demand(most_stages=most_stages)
        return self._search(self._baseline_pool(name), self.tables(), demand, Effort.FULL)

    def is_baseline(self, name: str, placement: SolverResult) -> bool:
        """Whether that baseline could have chosen this placement."""
        pool, (whole,) = self._baseline_pool(name), self.demand().shares
        return all(
            column.demand_class == whole and pool.admits(column)
            for column in placement.solution.packing.counts
        )

    def _baseline_pool(self, name: str) -> ColumnPool:
        if name not in self._baseline_pools:
            space = baseline_space(name, self.problem.architecture, self.inventory, self.tables())
            self._baseline_pools[name] = ColumnPool(self.inventory, space, self.transfers)
        return self._baseline_pools[name]

    def _search(
        self,
        pool: ColumnPool,
        tables: Sequence[StageCostTable],
        demand: Demand,
        effort: Effort,
        starts: Iterable[SolverResult] = (),
    ) -> SolverResult:
        packings = [start.solution.packing for start in starts if start]
        solution = ColumnGeneration({pool: tables}, demand).solve(effort, packings)
        if solution.packing.rate <= 0:
            return SolverResult(solution)
        return self._bind(solution, {each.workload: share for each, share in demand.shares.items()})

    def _bind(self, solution: Solution, shares: Mapping[Workload, float]) -> SolverResult:
        chosen = bind(solution.packing)
        served = {replica.column.demand_class for replica in [*self.pinned, *chosen]}
        # Within the packer's tolerance, one side of a split may be left without the other.
        placed = self.pinned + [p for p in chosen if p.column.demand_class.other_side in served]
        flows = Flows(self.problem, placed, shares, self.options.survive)
        return SolverResult(solution, flows, [replica.column for replica in placed])


def _reuse_curve(
    options: PlanOptions, cards: Set[str] | None, session_rate: float | None
) -> ReuseCurve | None:
    workload = options.workload
    if not workload.reuses_prefixes:
        return None
    if workload.traffic:
        return curve_of_traffic(workload.traffic, workload.prefix_hit_rate)
    assert workload.sessions
    rate = _session_rate(options, cards) if session_rate is None else session_rate
    token_s = min(options.targets.tpot_s or inf, _USUAL_TPOT_S)
    return curve_of_sessions(workload.sessions, rate, workload.output_tokens * token_s)


def _session_rate(options: PlanOptions, cards: Set[str] | None) -> float:
    """About the rate that the cards serve with the hits of that same rate, by quick searches."""

    def served(assumed: float) -> float:
        return Solver(options, cards, assumed).solve(ROLES[options.disaggregate], Effort.QUICK).rate

    # A higher rate has fewer hits, so the answer lies between any guess and what that serves.
    low, high = 0.0, served(0.0)
    guess = high
    for _ in range(_RATE_GUESSES):
        if high <= low * _NEAR_RATES:
            break
        lower, upper = sorted((guess, served(guess)))
        low, high = max(low, lower), min(high, upper)
        guess = (low + high) / 2
    return guess


def _useful_formats(options: PlanOptions) -> tuple[list[FormatChoice], list[FormatChoice]]:
    """The formats that are worth a table: for unsplit replicas, and for split ones.

    A smaller KV format is never slower, so each card needs only the smallest that it runs. Split
    replicas also get a larger one if it puts their cards on fewer attention back ends, since KV
    moves only between like ones.
    """
    engine, model = capabilities_of(options.engine), options.model.architecture
    leanest, joining = set(), set()
    for weights in options.weights:
        choices = [options.format_choice(weights, kv) for kv in options.kv]
        choices.sort(key=lambda choice: BYTES_PER_VALUE[choice.kv or "bf16"])
        served: set[CardType] = set()
        fewest_backends = inf
        for choice in choices:
            backends = {
                card: engine.attention_backend(model, formats, card)
                for card in options.card_types
                if (formats := stage_formats(choice, model.dtype, [card]))
                and not engine.formats_refusal(model, formats, card)
            }
            if not backends.keys() <= served:
                leanest.add(choice)
            if backends and len(set(backends.values())) < fewest_backends:
                fewest_backends = len(set(backends.values()))
                joining.add(choice)
            served |= backends.keys()
    every = list(dict.fromkeys(options.formats))
    unsplit = [choice for choice in every if choice in leanest] or every[:1]
    return unsplit, [choice for choice in every if choice in unsplit or choice in joining]


def _transfer_pools(options: PlanOptions, formats: Sequence[FormatChoice]) -> TransferPools:
    pinned = [choice for pin in options.fleet.pins for choice in pin_formats(options, pin)]
    most_tp = min(max(len(host.cards) for host in options.fleet.hosts), MAX_TENSOR_PARALLEL)
    engine, model = capabilities_of(options.engine), options.model.architecture
    choices = dict.fromkeys([*formats, *pinned])
    return TransferPools(engine, model, options.card_types, most_tp, choices)
