"""The solver from outside: a brief in, replicas on real cards out."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from mixfleet.hardware_profiles.fleet import Role
from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FormatChoice
from mixfleet.planner.options import DEFAULT_CONTEXT, PlanOptions
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.solver.assignment import Placed, bind
from mixfleet.planner.solver.baselines import baseline_space
from mixfleet.planner.solver.column_generation import ColumnGeneration, Effort, Solution
from mixfleet.planner.solver.columns import Column, ColumnPool, SearchSpace
from mixfleet.planner.solver.flows import Flows
from mixfleet.planner.solver.master import Demand
from mixfleet.planner.solver.pins import pinned_column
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
    flows: Flows
    columns: Sequence[Column]  # of each replica
    solution: Solution

    @property
    def rate(self) -> float:
        """Requests a second, under the analytic model."""
        return self.flows.rate

    @cached_property
    def replicas(self) -> Sequence[Replica]:
        return self.flows.replicas()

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
    def __init__(self, options: PlanOptions, cards: Set[str] | None = None) -> None:
        """`cards` narrows the fleet."""
        self.options = options
        draft = options.draft.architecture if options.draft else None
        self.problem = Problem(
            options.fleet,
            options.model.architecture,
            options.engine,
            draft,
            options.max_weight_share,
        )
        pinned = {
            card for pin in options.fleet.pins for stage in pin.stages for card in stage.cards
        }
        self.inventory = Inventory.of(self.problem, (cards or options.fleet.cards.keys()) - pinned)
        self._pinned = [
            Placed(
                pinned_column(options, self.problem, pin),
                [[options.fleet.cards[card] for card in stage.cards] for stage in pin.stages],
            )
            for pin in options.fleet.pins
        ]
        self._pool = ColumnPool(self.inventory, SearchSpace())
        self._baseline_pools: dict[str, ColumnPool] = {}
        self._tables: dict[tuple[Role, Workload], list[StageCostTable]] = {}

    def tables(self, role: Role, workload: Workload, max_context: int) -> list[StageCostTable]:
        options = self.options
        if (role, workload) not in self._tables:
            speculations = [None] if role == "prefill" else options.speculations
            configs = (
                ServingConfig(
                    workload,
                    max_context,
                    options.targets,
                    role,
                    formats,
                    speculation,
                    options.latency_s,
                    kv_transfer_token_s=options.kv_transfer_token_s(formats.kv),
                )
                for formats, speculation in product(_leanest_kv(options.formats), speculations)
            )
            self._tables[role, workload] = [
                StageCostTable(self.problem, self.inventory, s) for s in configs
            ]
        return self._tables[role, workload]

    def solve(
        self,
        roles: Iterable[Role],
        effort: Effort,
        *,
        rate: float | None = None,
        starts: Iterable[SolverResult] = (),
        most_stages: int = MAX_STAGES,
    ) -> SolverResult | None:
        """The most requests a second, or with `rate` the cheapest cards that serve it."""
        options = self.options
        tables = [
            t for role in roles for t in self.tables(role, options.workload, options.max_context)
        ]
        demand = Demand({options.workload: 1.0}, rate, most_stages=most_stages)
        return self._search(self._pool, tables, demand, effort, starts)

    def solve_by_length(self, effort: Effort) -> SolverResult | None:
        """Where a few requests are far longer than the rest, only some replicas need hold them."""
        options, workload = self.options, self.options.workload
        usual = np.percentile([sum(lengths) for lengths in workload.requests], 90)
        cut = max(DEFAULT_CONTEXT, 2 ** int(np.ceil(np.log2(usual))))
        short, long = workload.between(0, cut), workload.between(cut, options.max_context)
        if not short or not long or options.max_context < 2 * cut or self._pinned:
            return None
        shares = {part: len(part.requests) / len(workload.requests) for part in (short, long)}
        tables = self.tables("both", short, cut) + self.tables("both", long, options.max_context)
        return self._search(self._pool, tables, Demand(shares), effort)

    def baseline(self, name: str, most_stages: int = MAX_STAGES) -> SolverResult | None:
        options = self.options
        tables = self.tables("both", options.workload, options.max_context)
        demand = Demand({options.workload: 1.0}, most_stages=most_stages)
        return self._search(self._baseline_pool(name), tables, demand, Effort.FULL)

    def is_baseline(self, name: str, placement: SolverResult) -> bool:
        """Whether that baseline could have chosen this placement."""
        pool, workload = self._baseline_pool(name), self.options.workload
        return all(
            column.demand_class == ("both", workload, None) and pool.admits(column)
            for column in placement.solution.packing.counts
        )

    def _baseline_pool(self, name: str) -> ColumnPool:
        if name not in self._baseline_pools:
            tables = self.tables("both", self.options.workload, self.options.max_context)
            space = baseline_space(name, self.problem.architecture, self.inventory, tables)
            self._baseline_pools[name] = ColumnPool(self.inventory, space)
        return self._baseline_pools[name]

    def _search(
        self,
        pool: ColumnPool,
        tables: Sequence[StageCostTable],
        demand: Demand,
        effort: Effort,
        starts: Iterable[SolverResult] = (),
    ) -> SolverResult | None:
        demand, shares = replace(demand, pinned=[p.column for p in self._pinned]), demand.shares
        packings = [start.solution.packing for start in starts]
        if not (solution := ColumnGeneration(pool, tables, demand).solve(effort, packings)):
            return None
        best = self._bind(solution, shares)
        # The packer pools the NICs of a class. If real hosts cannot share them so evenly, it
        # packs again with less of them.
        packed = best
        for nic_share in _NIC_SHARES:
            if packed.rate >= _WORTH_REPACKING * packed.solution.packing.rate:
                break
            cautious = ColumnGeneration(pool, tables, replace(demand, nic_share=nic_share))
            if not (again := cautious.solve(Effort.QUICK, packings)):
                break
            packed = self._bind(replace(solution, packing=again.packing), shares)
            best = max(best, packed, key=lambda placement: placement.rate)
        return best if best.rate else None

    def _bind(self, solution: Solution, shares: Mapping[Workload, float]) -> SolverResult:
        chosen = bind(solution.packing)
        open_classes = {replica.column.demand_class for replica in [*self._pinned, *chosen]}
        # Within the packer's tolerance, one side of a split may be left without the other.
        placed = self._pinned + [
            p for p in chosen if p.column.demand_class.other_side in open_classes
        ]
        return SolverResult(
            Flows(self.problem, placed, shares), [p.column for p in placed], solution
        )


def _leanest_kv(choices: Sequence[FormatChoice]) -> list[FormatChoice]:
    """Every card can hold a cache in any format, and a smaller one is never slower."""
    leanest = min((choice.kv for choice in choices), key=lambda kv: BYTES_PER_VALUE[kv or "bf16"])
    return list(dict.fromkeys(replace(choice, kv=leanest) for choice in choices))
