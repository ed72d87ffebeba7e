"""The solver's interface: a plan's options in, and replicas on real cards out."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from mixfleet.hardware_profiles.fleet import Role
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FormatChoice
from mixfleet.planner.options import DEFAULT_CONTEXT, PlanOptions
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.solver.assignment import bind
from mixfleet.planner.solver.baselines import baseline_space
from mixfleet.planner.solver.column_generation import ColumnGeneration, Effort, Solution
from mixfleet.planner.solver.columns import Column, ColumnPool, SearchSpace
from mixfleet.planner.solver.flows import Flows
from mixfleet.planner.solver.master import Demand, Status
from mixfleet.planner.solver.pins import place_pin
from mixfleet.planner.solver.problem import MAX_STAGES, Inventory, Problem, stages_of
from mixfleet.planner.solver.stage_tables import StageCostTable
from mixfleet.planner.workload.workload import Workload

ROLES: Mapping[str, tuple[Role, ...]] = {
    "never": ("both",),
    "auto": ("both", "prefill", "decode"),
    "always": ("prefill", "decode"),
}
_NIC_SHARES = (0.7, 0.45)
_WORTH_REPACKING = 0.93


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

    @cached_property
    def cards(self) -> set[str]:
        return {rank.id for replica in self.replicas for rank in replica.ranks}


class Solver:
    """Searches a fleet, or only `cards` of it. Its searches share their tables and columns."""

    def __init__(self, options: PlanOptions, cards: Set[str] | None = None) -> None:
        self.options, fleet = options, options.fleet
        model, draft = options.model.architecture, options.draft_architecture
        self.problem = Problem(fleet, model, options.engine, draft, options.max_weight_share)
        pinned = {card for pin in fleet.pins for stage in pin.stages for card in stage.cards}
        self.inventory = Inventory.of(self.problem, (cards or fleet.cards.keys()) - pinned)
        self._pinned = [place_pin(options, self.problem, pin) for pin in fleet.pins]
        self._pool = ColumnPool(self.inventory, SearchSpace())
        self._baseline_pools: dict[str, ColumnPool] = {}
        self._tables: dict[tuple[Role, Workload], list[StageCostTable]] = {}

    def tables(
        self, role: Role = "both", workload: Workload | None = None, max_context: int | None = None
    ) -> list[StageCostTable]:
        """A table for each format and speculation allowed; by default, of the whole workload."""
        options, workload = self.options, workload or self.options.workload
        if (role, workload) not in self._tables:
            speculations = [None] if role == "prefill" else options.speculations
            configs = (
                options.serving_config(role, workload, max_context or options.max_context, *choice)
                for choice in product(_leanest_kv(options.formats), speculations)
            )
            tables = [StageCostTable(self.problem, self.inventory, config) for config in configs]
            self._tables[role, workload] = tables
        return self._tables[role, workload]

    def solve(
        self,
        roles: Iterable[Role],
        effort: Effort,
        *,
        rate: float | None = None,
        starts: Iterable[SolverResult] = (),
        most_stages: int = MAX_STAGES,
    ) -> SolverResult:
        """Finds the most requests a second, or with `rate` the cheapest cards that serve it."""
        tables = [table for role in roles for table in self.tables(role)]
        demand = Demand({self.options.workload: 1.0}, rate, most_stages=most_stages)
        return self._search(self._pool, tables, demand, effort, starts)

    def solve_by_length(self, effort: Effort) -> SolverResult | None:
        """Solves with only some replicas holding the rare long requests. None if there are none."""
        options, workload = self.options, self.options.workload
        usual = np.percentile([sum(lengths) for lengths in workload.requests], 90)
        cut = max(DEFAULT_CONTEXT, 2 ** int(np.ceil(np.log2(usual))))
        short, long = workload.between(0, cut), workload.between(cut, options.max_context)
        if not short or not long or options.max_context < 2 * cut or self._pinned:
            return None
        shares = {part: len(part.requests) / len(workload.requests) for part in (short, long)}
        tables = self.tables("both", short, cut) + self.tables("both", long)
        return self._search(self._pool, tables, Demand(shares), effort)

    def baseline(self, name: str, most_stages: int = MAX_STAGES) -> SolverResult:
        """Finds the best placement in a baseline's narrower search space."""
        demand = Demand({self.options.workload: 1.0}, most_stages=most_stages)
        return self._search(self._baseline_pool(name), self.tables(), demand, Effort.FULL)

    def is_baseline(self, name: str, placement: SolverResult) -> bool:
        """Whether that baseline could have chosen this placement."""
        pool, workload = self._baseline_pool(name), self.options.workload
        return all(
            column.demand_class == ("both", workload, None) and pool.admits(column)
            for column in placement.solution.packing.counts
        )

    def _baseline_pool(self, name: str) -> ColumnPool:
        if name not in self._baseline_pools:
            space = baseline_space(name, self.problem.architecture, self.inventory, self.tables())
            self._baseline_pools[name] = ColumnPool(self.inventory, space)
        return self._baseline_pools[name]

    def _search(
        self,
        pool: ColumnPool,
        tables: Sequence[StageCostTable],
        demand: Demand,
        effort: Effort,
        starts: Iterable[SolverResult] = (),
    ) -> SolverResult:
        demand, shares = replace(demand, pinned=[p.column for p in self._pinned]), demand.shares
        packings = [start.solution.packing for start in starts if start]
        solution = ColumnGeneration(pool, tables, demand).solve(effort, packings)
        if solution.packing.rate <= 0:
            return SolverResult(solution)
        best = packed = self._bind(solution, shares)
        # The packer pools the NICs of a class. If real hosts cannot share them so evenly, it
        # packs again with less of them.
        for nic_share in _NIC_SHARES:
            if packed.rate >= _WORTH_REPACKING * packed.solution.packing.rate:
                break
            cautious = ColumnGeneration(pool, tables, replace(demand, nic_share=nic_share))
            if (again := cautious.solve(Effort.QUICK, packings).packing).rate <= 0:
                break
            packed = self._bind(replace(solution, packing=again), shares)
            best = max(best, packed, key=lambda placement: placement.rate)
        return best

    def _bind(self, solution: Solution, shares: Mapping[Workload, float]) -> SolverResult:
        chosen = bind(solution.packing)
        served = {replica.column.demand_class for replica in [*self._pinned, *chosen]}
        # Within the packer's tolerance, one side of a split may be left without the other.
        placed = self._pinned + [p for p in chosen if p.column.demand_class.other_side in served]
        flows = Flows(self.problem, placed, shares)
        return SolverResult(solution, flows, [replica.column for replica in placed])


def _leanest_kv(choices: Sequence[FormatChoice]) -> list[FormatChoice]:
    """Keeps the smallest KV format, since every card can hold it and it is never slower."""
    leanest = min((choice.kv for choice in choices), key=lambda kv: BYTES_PER_VALUE[kv or "bf16"])
    return list(dict.fromkeys(replace(choice, kv=leanest) for choice in choices))
