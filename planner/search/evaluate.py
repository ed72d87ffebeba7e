"""Judges the solver's placements by simulation, and tunes their batch limits in it.

The solver only ranks placements. Every published figure comes from here.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

from mixfleet.common.processes import Forked
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.search.capacity import LOAD_FACTOR, CapacitySearch, Prediction, ReplaySearch
from mixfleet.planner.search.spare import held_without_hosts
from mixfleet.planner.simulator.metrics import Simulation
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.solver.placing.flows import AS_SOLVED, LimitsScale
from mixfleet.planner.solver.solver import SolverResult

# Of the solver's rate. A placement that holds this much has limits that simulation agrees with.
WELL_TUNED = 0.87
# More places let a queue drain, and the limit on a step's tokens then sets TPOT by itself.
_MOVES = (
    LimitsScale(0.8, 1.25),
    LimitsScale(1.15, 1.15),
    LimitsScale(0.5, 1.5),
    LimitsScale(2, 1.5),
)
_MOST_MOVES = 3
_MOST_TUNED = 1000  # replicas: more take seconds to lay out again for each move
_WORTH_MOVING = 1.02


class Verdict(NamedTuple):
    """What simulation says of a placement. It depends on nothing but that placement."""

    held: float  # requests a second, within the targets; 0 if none
    scale: LimitsScale  # of the limits that hold it
    shares: Mapping[str, float]
    run: Simulation | None = None  # the full one at that rate, unless the targets are far off
    lost_hosts: tuple[str, ...] = ()  # with `survive`, those without which it holds least
    intact: float = 0.0  # and then, what it holds with none lost


def layout_of(
    options: PlanOptions, placement: SolverResult, scale: LimitsScale = AS_SOLVED
) -> FleetSample:
    assert placement.flows
    replicas = placement.replicas if scale == AS_SOLVED else placement.flows.replicas(scale)
    return _sample_of(options, replicas)


def _sample_of(options: PlanOptions, replicas: Sequence[Replica]) -> FleetSample:
    model, draft = options.model.architecture, options.draft_architecture
    return FleetSample(options.fleet, model, options.engine, tuple(replicas), draft)


def search_of(
    options: PlanOptions, layout: FleetSample, guess: float, *, keep_shares: bool = False
) -> CapacitySearch:
    kind = ReplaySearch if options.workload.traffic else CapacitySearch
    return kind(layout, options.workload, options.targets, guess, keep_shares=keep_shares)


def search_on(options: PlanOptions, replicas: Sequence[Replica], guess: float) -> CapacitySearch:
    """The search for what these replicas hold, with the shares that they have."""
    return search_of(options, _sample_of(options, replicas), guess, keep_shares=True)


def judge(options: PlanOptions, placement: SolverResult) -> Verdict:
    """Finds the rate that a placement holds, after any loss of hosts that it must survive."""
    intact = _tuned_verdict(options, placement)
    if not (options.survive and intact.held):
        return intact
    layout = layout_of(options, placement, intact.scale).with_shares(intact.shares)
    search = partial(search_on, options, guess=placement.rate)
    held, hosts = held_without_hosts(layout, options.survive, options.workload.longest, search)
    return intact._replace(held=held, run=None, lost_hosts=hosts, intact=intact.held)


def _tuned_verdict(options: PlanOptions, placement: SolverResult) -> Verdict:
    """What it holds with no host lost. If that falls short, this climbs to better limits."""
    assert placement.flows
    solved = placement.flows.intact_rate
    first = search_of(options, layout_of(options, placement), solved)
    best = _verdict_of(first, AS_SOLVED)
    # A latency plan's limits are what keeps a request quick.
    if options.objective == "latency" or len(placement.columns) > _MOST_TUNED:
        return best
    tried, moves = {tuple(first.layout.given)}, list(_MOVES)
    for _ in range(_MOST_MOVES):
        if not 0 < best.held < max(WELL_TUNED * solved, first.estimate / _WORTH_MOVING):
            break
        for move in moves:
            scale = LimitsScale(*(a * b for a, b in zip(best.scale, move, strict=True)))
            layout = layout_of(options, placement, scale)
            if (replicas := tuple(layout.given)) in tried:
                continue
            tried.add(replicas)
            search, wanted = search_of(options, layout, best.held), _WORTH_MOVING * best.held
            promising = search.may_serve if first.far_within_targets else search.may_hold
            if not (promising(wanted) and search.estimate > wanted):
                continue
            if (verdict := _verdict_of(search, scale)).held > wanted:
                best, moves = verdict, [move]
                break
        else:
            break
    return best


def _verdict_of(search: CapacitySearch, scale: LimitsScale) -> Verdict:
    held, shares = search.estimate, search.layout.shares
    if search.far_within_targets:
        return Verdict(held, scale, shares)
    if not (confirmed := search.confirmed(held)):
        return Verdict(0.0, scale, shares)
    return Verdict(confirmed.predicted.requests_per_s, scale, shares, confirmed.simulation)


class Evaluator:
    """Judges each placement once, on another core if it is told of it in time.

    One that is far within its targets is spared the full run, unless it is to become the plan.
    """

    def __init__(self, options: PlanOptions) -> None:
        self._options = options
        self._verdicts: dict[Hashable, Forked[Verdict]] = {}
        self._confirmed: dict[Hashable, Prediction | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for verdict in self._verdicts.values():
            verdict.cancel()

    def expect(self, placements: Iterable[SolverResult]) -> None:
        """Starts on placements that will be asked about."""
        for placement in filter(None, placements):
            self._verdict(placement).start()

    def verdict(self, placement: SolverResult) -> Verdict:
        return self._verdict(placement).result

    def held_rate(self, placement: SolverResult) -> float:
        """The requests a second that it holds within the targets; 0 if none."""
        return self._verdict(placement).result.held if placement else 0.0

    def confirmed_rate(self, placement: SolverResult) -> float:
        """The held rate, lowered if need be until a full run agrees."""
        if (key := placement.layout) not in self._confirmed:
            search, (held, _, _, run, *_) = self._tuned(placement), self.verdict(placement)
            self._confirmed[key] = search.at(held, run) if run else search.confirmed(held)
        prediction = self._confirmed[key]
        return prediction.predicted.requests_per_s if prediction else 0.0

    def prediction(self, placement: SolverResult, rate: float | None = None) -> Prediction:
        """Predicts a placement's figures at `rate`, or by default at its confirmed rate."""
        if not rate and self.confirmed_rate(placement):
            confirmed = self._confirmed[placement.layout]
            assert confirmed
            return confirmed
        return self._tuned(placement).at(rate or self.held_rate(placement))

    def passes_at(self, placement: SolverResult, rate: float) -> bool:
        """Whether it passes one run at this rate, with the limits that hold most."""
        if self._options.survive:
            return self.held_rate(placement) >= LOAD_FACTOR * rate
        return self._tuned(placement).passes_at(rate)

    def may_hold(self, placement: SolverResult, rate: float) -> bool:
        """Whether it could hold this rate as it was solved, which costs less than judging it."""
        layout = layout_of(self._options, placement)
        return search_of(self._options, layout, placement.rate).may_hold(rate)

    def _verdict(self, placement: SolverResult) -> Forked[Verdict]:
        if (layout := placement.layout) not in self._verdicts:
            # On like cards, the plan and the baselines often come to the same replicas.
            few = len(placement.columns) <= _MOST_TUNED
            same = (tuple(placement.replicas), placement.rate) if few else layout
            verdict = Forked(partial(judge, self._options, placement))
            self._verdicts[layout] = self._verdicts.setdefault(same, verdict)
        return self._verdicts[layout]

    def _tuned(self, placement: SolverResult) -> CapacitySearch:
        verdict = self._verdict(placement).result
        layout = layout_of(self._options, placement, verdict.scale).with_shares(verdict.shares)
        return search_of(self._options, layout, placement.rate, keep_shares=True)
