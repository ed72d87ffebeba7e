"""Each objective's finalists, and the choice among them by simulation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from mixfleet.common.errors import InputError
from mixfleet.planner.cost.queueing import MAX_DECODES
from mixfleet.planner.explain.infeasible import least, out_of_reach, quick_rate, refusal
from mixfleet.planner.explain.what_if import with_whole_pins
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.search.evaluate import LOAD_FACTOR, Evaluator
from mixfleet.planner.solver.baselines import CANNOT_RUN
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.master import Status
from mixfleet.planner.solver.problem import MAX_STAGES
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult

_LATENCY_RANGE_S = (1e-3, 1e5)
_LATENCY_SLACK = 1.1  # at the very least latency a replica could run only one request at a time
_BUSIEST_LOAD = 0.7  # of capacity; above it, queues would undo the latency that was gained
_LIGHT_LOAD = 0.3  # at which a latency plan with no rate is shown
_HEADROOM = 1.08  # of an analytic rate over one that is held, before simulation says more
_WORTH_SPLITTING = 1.03  # a smaller analytic gain does not pay for the KV transfers' risks
_WORTH_SIMULATING = 0.8  # of the best analytic rate
_LIVES_UP = 0.8  # of its analytic rate, that a placement holds in simulation
_WORTH_CHANGING = 1.03  # for a placement that was solved for steady arrivals
_TRIES = 5
_ON_MISSED_TARGETS = 1.5  # times the rate is asked for next, where cards hold none in simulation


@dataclass(frozen=True)
class Optimum:
    """The placement that was chosen, and those that it was compared with."""

    solver: Solver
    chosen: SolverResult
    bound: float
    exhaustive: bool
    baselines: Mapping[str, SolverResult]
    together: SolverResult | None = None  # the best with no split phases
    split: SolverResult | None = None  # the best with them, if it was worth simulating
    rate: float | None = None  # that the user asked for
    cheapest: Status | None = None  # of the search for cheaper cards, if all are used instead
    steady_best: SolverResult | None = None  # by the solver's rate, were there no bursts
    for_steady_arrivals: bool = False  # so are the solver's rate and bound, though there are bursts

    @property
    def family(self) -> str:
        how = "by trying every one" if self.exhaustive else "by a linear relaxation"
        if self.for_steady_arrivals:
            how += ", under steady arrivals"
        return (
            f"All packings of pipelines of up to {MAX_STAGES} stages, each stage inside a host, "
            f"at the solver's grid of batch limits (up to {MAX_DECODES} decodes a step), {how}."
        )


def optimize(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    """Finds the best placement for the options' objective, or raises InfeasibleError."""
    if options.objective == "cost":
        return _least_cost(options, evaluator)
    if options.objective == "latency":
        return _least_latency(options, evaluator)
    return _most_requests(Solver(options), evaluator)


def _most_requests(solver: Solver, evaluator: Evaluator) -> Optimum:
    if isinstance(optimum := _best_held(solver, evaluator), Status):
        raise refusal(solver.options, optimum)
    return optimum


def _best_held(solver: Solver, evaluator: Evaluator) -> Optimum | Status:
    """The placement that holds most in simulation, or the solver's status if none holds any."""
    options, plain = solver.options, _baseline_solver(solver)
    simple = {name: plain.baseline(name) for name in CANNOT_RUN}
    may_join = options.may_join_phases
    solve_together = partial(solver.solve, ROLES["never"], Effort.FULL)
    together = solve_together(starts=simple.values()) if may_join else None
    roles = ROLES[options.disaggregate]
    widest = solver.solve(roles, Effort.PROVEN, starts=[together] if together else [])
    gain = widest.rate / together.rate if widest and together else inf
    split = widest if widest and widest.is_split and gain > _WORTH_SPLITTING else None
    if widest and not widest.is_split and gain > 1:
        together = widest
    by_length = solver.solve_by_length(Effort.PROVEN) if may_join else None

    finalists = _worth_simulating([together, split, by_length])
    if together and not any(_lives_up(evaluator, finalist) for finalist in finalists):
        finalists.append(together := _simulated_best(evaluator, together, solve_together))
    baselines = {
        name: _simulated_best(evaluator, found, partial(plain.baseline, name))
        for name, found in simple.items()
    }
    known = [*filter(None, baselines.values()), *(finalists if plain is solver else [])]
    for name, found in baselines.items():  # no baseline may lose to a placement of its own kind
        kin = [p for p in known if p is found or plain.is_baseline(name, p)]
        baselines[name] = max(kin, key=evaluator.held_rate, default=found)
    finalists += filter(None, baselines.values()) if may_join else []
    chosen = max(finalists, key=evaluator.held_rate, default=None)
    if not chosen or not evaluator.held_rate(chosen):
        return widest.status

    proven = [placement.solution for placement in (widest, by_length) if placement]
    bound = max(solution.bound for solution in proven)
    exhaustive = all(solution.exhaustive for solution in proven)
    if exhaustive:  # real hosts can share their NICs a little better than the packer assumes
        bound = max(bound, chosen.rate)
    optimum = Optimum(solver, chosen, bound, exhaustive, baselines, together, split)
    return _with_steady_rivals(optimum, evaluator) if options.workload.has_bursts else optimum


def _with_steady_rivals(optimum: Optimum, evaluator: Evaluator) -> Optimum:
    """Solves for steady arrivals too, and takes any such placement that holds the bursts better.

    The solver's model of bursts is rough. The baselines get the same second chance.
    """
    solver = Solver(optimum.solver.options.without_bursts(), optimum.solver.cards)
    plain, (finalists, bound) = _baseline_solver(solver), _finalists_of(solver)

    def best_of(incumbent: SolverResult, rivals: Iterable[SolverResult]) -> SolverResult:
        """A rival is searched for its own rate only if it passes where the incumbent fails."""
        for rival in filter(None, rivals):
            held = evaluator.held_rate(incumbent) if incumbent else 0.0
            if not held or evaluator.passes_at(rival, _WORTH_CHANGING * held / LOAD_FACTOR):
                incumbent = rival if evaluator.held_rate(rival) > held else incumbent
        return incumbent

    baselines = {}
    for name, found in optimum.baselines.items():
        kin = (each for each in finalists if plain is solver and solver.is_baseline(name, each))
        baselines[name] = best_of(found, [plain.baseline(name), *kin])
    eligible = [each for each in baselines.values() if each and solver.options.may_join_phases]
    best = best_of(max([optimum.chosen, *eligible], key=evaluator.held_rate), finalists)
    optimum = replace(optimum, baselines=baselines, steady_best=next(iter(finalists), None))
    if best is optimum.chosen:
        return optimum
    optimum = replace(optimum, chosen=best, bound=max(bound, best.rate), exhaustive=False)
    return replace(optimum, together=None, split=None, for_steady_arrivals=True)


def _finalists_of(solver: Solver) -> tuple[list[SolverResult], float]:
    """The placements that the solver rates highest, with no simulation, and its bound."""
    options = solver.options
    widest = solver.solve(ROLES[options.disaggregate], Effort.PROVEN)
    joins = options.may_join_phases
    together = solver.solve(ROLES["never"], Effort.FULL) if joins and widest.is_split else None
    by_length = solver.solve_by_length(Effort.PROVEN) if joins else None
    bound = max((p.solution.bound for p in (widest, by_length) if p), default=0.0)
    return _worth_simulating([together, widest, by_length]), bound


def _baseline_solver(solver: Solver) -> Solver:
    """Baselines never split, so for them every pin serves both phases."""
    options = solver.options
    if not options.pins_a_phase:
        return solver
    return Solver(replace(options, fleet=with_whole_pins(options.fleet)))


def _worth_simulating(found: Iterable[SolverResult | None]) -> list[SolverResult]:
    solved = sorted(filter(None, found), key=lambda placement: -placement.rate)
    return [p for p in solved if p.rate >= _WORTH_SIMULATING * solved[0].rate]


def _lives_up(evaluator: Evaluator, placement: SolverResult) -> bool:
    return evaluator.held_rate(placement) >= _LIVES_UP * placement.rate


def _simulated_best(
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


def _least_latency(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    """Caps a request's latency at about the least that serves the rate, then serves the most."""
    if options.disaggregate == "auto" and not options.pins_a_phase:  # splitting only adds latency
        options = replace(options, disaggregate="never")
    needed = (options.rate or 0) / _BUSIEST_LOAD

    def works(latency_s: float) -> bool:
        return quick_rate(options, latency_s=latency_s) > needed

    # The solver's rate is further from a replay's than from a steady run's.
    for _ in range(_TRIES if options.workload.traffic else 1):
        latency_s = (least(works, *_LATENCY_RANGE_S, ratio=1.03) or inf) * _LATENCY_SLACK
        optimum = _most_requests(Solver(replace(options, latency_s=latency_s)), evaluator)
        held = evaluator.held_rate(optimum.chosen)
        if not options.rate or held >= options.rate:
            return replace(optimum, rate=options.rate or held * _LIGHT_LOAD)
        if latency_s == inf:
            break
        solved = needed if optimum.for_steady_arrivals else optimum.chosen.rate
        needed = max(needed, solved) * _HEADROOM * options.rate / held
    raise out_of_reach(options, held)


def _least_cost(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    """Asks the solver for more until the cheapest answer holds the rate in simulation too."""
    assert options.rate
    unpriced = [card.id for card in options.fleet.cards.values() if card.price_per_hour is None]
    if 0 < len(unpriced) < len(options.fleet.cards):
        raise InputError(
            f"--objective cost needs a price on every card or on none, and {unpriced[0]} has none. "
            "Write 'price: 0' for a card that costs nothing."
        )
    solver, roles, needed = Solver(options), ROLES[options.disaggregate], options.rate * _HEADROOM
    for _ in range(_TRIES):
        if not (cheapest := solver.solve(roles, Effort.FULL, rate=needed)):
            break
        # The cards are paid for, so they may as well serve all that they can.
        if isinstance(optimum := _best_held(Solver(options, cheapest.cards), evaluator), Status):
            needed = cheapest.rate * _ON_MISSED_TARGETS
            continue
        if (held := evaluator.held_rate(optimum.chosen)) >= options.rate:
            return replace(optimum, solver=solver)
        solved = cheapest.rate if optimum.for_steady_arrivals else optimum.chosen.rate
        needed = max(solved * options.rate / held, cheapest.rate) * 1.02
    everything = _most_requests(solver, evaluator)
    if (held := evaluator.held_rate(everything.chosen)) < options.rate:
        raise out_of_reach(options, held)
    return replace(everything, cheapest=cheapest.status)
