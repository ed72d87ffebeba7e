"""The placement that holds the most requests: finalists and baselines, judged by simulation."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mixfleet.planner.cost.queueing import MAX_DECODES
from mixfleet.planner.search.evaluate import WELL_TUNED, Evaluator
from mixfleet.planner.solver.baselines import CANNOT_RUN
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.packing.master import Status
from mixfleet.planner.solver.problem import MAX_STAGES
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult

log = logging.getLogger(__name__)

NEARLY_AS_GOOD = 0.97  # of the best rate. Of such placements, the simplest is taken.
SOLVED_NEARLY = 0.975  # the same by the solver's rates, which leaves simulation room to differ
_WORTH_SPLITTING = 1.03  # a smaller analytic gain does not pay for the KV transfers' risks
_WORTH_SIMULATING = 0.8  # of the best analytic rate
_LIVES_UP = 0.8  # of its analytic rate, that a placement holds in simulation
_WORTH_CHANGING = 1.03  # for a placement that was solved for steady arrivals


@dataclass(frozen=True)
class Optimum:
    """The placement that was chosen, and those that it was compared with."""

    solver: Solver
    chosen: SolverResult
    best_rate: float  # the solver's, of any placement that it found
    bound: float
    exhaustive: bool
    baselines: Mapping[str, SolverResult]
    together: SolverResult | None = None  # the best with no split phases
    rate: float | None = None  # that the user asked for
    cheapest: Status | None = None  # of the search for cheaper cards, if all are used instead
    steady_best: SolverResult | None = None  # by the solver's rate, were there no bursts
    for_steady_arrivals: bool = False  # so are the solver's rate and bound, though there are bursts
    with_kept: Solver | None = None  # that placed `chosen` around running replicas, if another did

    @property
    def family(self) -> str:
        """The placements that the bound covers."""
        how = "by trying every one" if self.exhaustive else "by a linear relaxation"
        if self.for_steady_arrivals:
            how += ", under steady arrivals"
        return (
            f"All packings of pipelines of up to {MAX_STAGES} stages, each stage inside a host, "
            f"with up to {MAX_DECODES} decodes a step, {how}. It bounds the solver's rate, which "
            "takes any limits, hand-set ones too, at the best point of its grid within them. It "
            "does not bound a simulated rate, nor pins with formats or a context of their own."
        )


@dataclass(frozen=True)
class _Finalists:
    """The placements that the solver rates highest, the best first, and its bound on any."""

    placements: Sequence[SolverResult]
    together: SolverResult | None
    bound: float
    exhaustive: bool
    status: Status


def best_held(solver: Solver, evaluator: Evaluator) -> Optimum | Status:
    """The placement that holds most in simulation, or the solver's status if none holds any."""
    options, unpinned = solver.options, _without_pins(solver)
    log.info("Placing the baselines")
    baselines_compete = options.may_join_phases and not options.fleet.pins
    names = CANNOT_RUN if options.compare or baselines_compete else ()
    baselines = {name: unpinned.baseline(name) for name in names}
    if options.compare:
        evaluator.expect(baselines.values())
    log.info("Searching for placements")
    finalists = _finalists(solver, baselines.values() if baselines_compete else ())
    if not finalists.placements:
        return finalists.status
    log.info("Simulating the best placements")
    rivals = _judged(solver, finalists, evaluator)
    log.info("Simulating the baselines")
    if not options.compare:  # then only those that could win
        held = max(map(evaluator.held_rate, rivals))
        baselines = {name: each for name, each in baselines.items() if each.rate > held}
    baselines = _strongest(unpinned, baselines, evaluator)
    log.info("Confirming the plan")
    if not (chosen := _choice(rivals, baselines.values() if baselines_compete else (), evaluator)):
        return finalists.status

    best_rate, bound = max(chosen.rate, finalists.placements[0].rate), finalists.bound
    exhaustive = finalists.exhaustive
    if exhaustive:  # real hosts can share their NICs a little better than the packer assumes
        bound = max(bound, best_rate)
    if unpinned is not solver and options.compare:
        bound, exhaustive = max(bound, unpinned.bound(ROLES[options.disaggregate])), False
    if options.survive and options.compare and not exhaustive:
        bound = max(
            min(bound, _bound_without(unpinned, evaluator.verdict(chosen).lost_hosts)), best_rate
        )
    optimum = Optimum(solver, chosen, best_rate, bound, exhaustive, baselines, finalists.together)
    return _with_steady_rivals(optimum, evaluator) if options.workload.has_bursts else optimum


def _bound_without(solver: Solver, lost: Collection[str]) -> float:
    """A bound on what the other hosts serve, and so on any placement that survives this loss."""
    options = solver.options
    cards = {
        c for c in solver.cards or options.fleet.cards if options.fleet.cards[c].host not in lost
    }
    return Solver(replace(options, survive=0), cards).bound(ROLES[options.disaggregate])


def _without_pins(solver: Solver) -> Solver:
    """The solver for the baselines, which place the pinned cards as they place any others."""
    options, fleet = solver.options, solver.options.fleet
    if not (fleet.pins and options.compare):
        return solver
    return Solver(replace(options, fleet=replace(fleet, pins=())), solver.cards)


def _finalists(solver: Solver, starts: Iterable[SolverResult] = ()) -> _Finalists:
    options, starts = solver.options, list(starts)
    widest = solver.solve(ROLES[options.disaggregate], Effort.PROVEN, starts=starts)
    together, by_length, found = None, None, [widest]
    if options.may_join_phases:
        together = widest
        if widest.is_split:
            together = solver.solve(ROLES["never"], Effort.FULL, starts=starts)
        by_length = solver.solve_by_length(Effort.PROVEN)
        worth_splitting = widest.rate > _WORTH_SPLITTING * together.rate
        found = [together, *([widest] if worth_splitting else []), *filter(None, [by_length])]
    ranked = sorted(filter(None, found), key=lambda placement: -placement.rate)
    proven = [placement.solution for placement in (widest, by_length) if placement]
    return _Finalists(
        [placement for placement in ranked if placement.rate >= _WORTH_SIMULATING * ranked[0].rate],
        together,
        bound=max((solution.bound for solution in proven), default=0.0),
        exhaustive=all(solution.exhaustive for solution in proven),
        status=widest.status,
    )


def _judged(solver: Solver, finalists: _Finalists, evaluator: Evaluator) -> list[SolverResult]:
    """Simulates the simplest placement that is nearly the best, and others while they could win."""
    best, *others = finalists.placements
    first = _simplified(solver, best)
    evaluator.expect(other for other in others if other.rate > WELL_TUNED * first.rate)
    if first is not best and evaluator.held_rate(first) < WELL_TUNED * first.rate:
        others.insert(0, best)
    others = [other for other in others if other.rate > evaluator.held_rate(first)]
    evaluator.expect(others[1:])
    judged = [first, *others]
    if (together := finalists.together) and not any(_lives_up(evaluator, p) for p in judged):
        solve = partial(solver.solve, ROLES["never"], Effort.FULL)
        judged.append(_shallower(evaluator, together, solve))
    leader = max(judged, key=evaluator.held_rate)
    return judged if leader is first or leader is best else [*judged, _simplified(solver, leader)]


def _simplified(solver: Solver, placement: SolverResult) -> SolverResult:
    if solver.options.objective != "throughput":  # others use all that is paid for, or is quickest
        return placement
    return solver.simplest(placement, SOLVED_NEARLY)


def _strongest(
    solver: Solver, baselines: Mapping[str, SolverResult], evaluator: Evaluator
) -> dict[str, SolverResult]:
    """Gives each baseline the plan's second chances, and any other one's layout of its kind."""
    found = {
        name: _shallower(evaluator, first, partial(solver.baseline, name))
        for name, first in baselines.items()
    }
    return {
        name: max(
            [
                own,
                *(other for other in found.values() if other and solver.is_baseline(name, other)),
            ],
            key=evaluator.held_rate,
        )
        for name, own in found.items()
    }


def _choice(
    rivals: Iterable[SolverResult], baselines: Iterable[SolverResult], evaluator: Evaluator
) -> SolverResult | None:
    """The simplest placement that holds nearly the most, and no less than any baseline."""
    baselines = list(filter(None, baselines))
    candidates = {each.layout: each for each in [*filter(None, rivals), *baselines]}
    rates = {layout: evaluator.held_rate(each) for layout, each in candidates.items()}
    while most := max(rates.values(), default=0.0):
        least = max([NEARLY_AS_GOOD * most, *(rates[each.layout] for each in baselines)])
        near = (each for layout, each in candidates.items() if rates[layout] >= least)
        chosen = min(near, key=lambda each: (each.crossings, -rates[each.layout]))
        if (confirmed := evaluator.confirmed_rate(chosen)) == rates[chosen.layout]:
            return chosen
        rates[chosen.layout] = confirmed
    return None


def _with_steady_rivals(optimum: Optimum, evaluator: Evaluator) -> Optimum:
    """Solves for steady arrivals too, and takes any such placement that holds the bursts better.

    The solver's model of bursts is rough. The baselines get the same second chance.
    """
    log.info("Searching for placements for steady arrivals")
    solver = Solver(optimum.solver.options.without_bursts(), optimum.solver.cards)
    unpinned = _without_pins(solver)
    simple = {name: unpinned.baseline(name) for name in optimum.baselines}
    finalists = _finalists(solver)

    def better(incumbent: SolverResult, rival: SolverResult) -> SolverResult:
        """A rival is searched for its own rate only if it passes where the incumbent fails."""
        held = evaluator.held_rate(incumbent)
        is_new = rival and rival.replicas != incumbent.replicas
        if is_new and (not held or evaluator.may_hold(rival, _WORTH_CHANGING * held)):
            return max(incumbent, rival, key=evaluator.held_rate)
        return incumbent

    log.info("Replaying the trace on them")
    baselines = {name: better(own, simple[name]) for name, own in optimum.baselines.items()}
    rivals = [optimum.chosen, *(better(optimum.chosen, each) for each in finalists.placements)]
    compete = solver.options.may_join_phases and not solver.options.fleet.pins
    best = _choice(rivals, baselines.values() if compete else (), evaluator)
    steady_best = next(iter(finalists.placements), None)
    optimum = replace(optimum, baselines=baselines, steady_best=steady_best)
    if (
        not best
        or not steady_best
        or not any(best is each for each in [*simple.values(), *finalists.placements])
    ):
        return replace(optimum, chosen=best or optimum.chosen)
    best_rate = max(best.rate, steady_best.rate)
    optimum = replace(optimum, chosen=best, best_rate=best_rate, together=None, exhaustive=False)
    return replace(optimum, bound=max(finalists.bound, best_rate), for_steady_arrivals=True)


def _lives_up(evaluator: Evaluator, placement: SolverResult) -> bool:
    return evaluator.held_rate(placement) >= _LIVES_UP * placement.rate


def _shallower(
    evaluator: Evaluator, first: SolverResult, solve: Callable[..., SolverResult]
) -> SolverResult:
    """Solves again with half the stages, for as long as simulation falls short of the solver.

    The analytic model is most hopeful about a few deep replicas.
    """
    best = last = first
    while last and last.depth > 1 and not _lives_up(evaluator, last):
        retry = solve(most_stages=last.depth // 2)
        if not retry or retry.depth >= last.depth or retry.rate < evaluator.held_rate(best):
            break
        best, last = max(best, retry, key=evaluator.held_rate), retry
    return best
