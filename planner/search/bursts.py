"""The steps that planning adds for a trace's own arrivals, before and after the search."""

from collections.abc import Iterable
from dataclasses import replace

from mixfleet.planner.cost.queueing import BurstCurve
from mixfleet.planner.explain.infeasible import quick_placement
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.schema import Bursts
from mixfleet.planner.search.evaluate import LOAD_FACTOR, Evaluator, layout_of
from mixfleet.planner.search.objectives import Optimum, baseline_solver, finalists_of
from mixfleet.planner.simulator.arrivals import Poisson
from mixfleet.planner.simulator.simulate import sample_for
from mixfleet.planner.solver.solver import Solver, SolverResult
from mixfleet.planner.workload.traces import with_poisson_arrivals

_WAITING_SHARE = 0.7  # of the TTFT target; the rest goes to the request's own prefill
_ITERATIONS = 8
_WORTH_CHANGING = 1.03
_MAY_STILL_HOLD = 0.75  # of the recorded rate: a plan this near may hold it, without headroom


def with_replay_rate(options: PlanOptions) -> PlanOptions:
    """Adds an estimate of the rate that the trace will be replayed at, which the solver needs.

    A faster replay has shorter bursts, so more of each can wait within the TTFT target.
    """
    workload, targets = options.workload, options.targets
    if not workload.has_bursts or not targets.ttft_s or not (steady := quick_placement(options)):
        return options
    layout = layout_of(options, steady)

    def simulated(rate: float) -> float:
        """The part of it that the simulator's sample of a large fleet gets."""
        return rate * layout.share_of(sample_for(layout, Poisson(workload, rate)))

    curve, rate = BurstCurve(workload, "prefill", targets.percentile), steady.rate
    for _ in range(_ITERATIONS):
        rate = steady.rate * float(curve.load(simulated(rate) * targets.ttft_s * _WAITING_SHARE))
    if options.objective == "cost" and options.rate:
        return replace(options, replay_rate=min(options.rate, simulated(rate)))
    return replace(options, replay_rate=simulated(rate))


def against_steady(optimum: Optimum, evaluator: Evaluator) -> tuple[Optimum, Bursts | None]:
    """Solves for steady arrivals too, and says what the bursts cost.

    The solver's model of bursts is rough, so if such a placement holds them better, it is chosen.
    """
    options, chosen = optimum.solver.options, optimum.chosen
    if not options.workload.has_bursts or not (traffic := options.workload.traffic):
        return optimum, None
    steady = replace(options, workload=with_poisson_arrivals(options.workload), replay_rate=None)
    solver = Solver(steady, chosen.cards if options.objective == "cost" else None)
    plain, (finalists, bound) = baseline_solver(solver), finalists_of(solver)

    def best_of(incumbent: SolverResult, rivals: Iterable[SolverResult]) -> SolverResult:
        """A rival is searched for its own rate only if it passes where the incumbent fails."""
        for rival in filter(None, rivals):
            held = evaluator.held_rate(incumbent) if incumbent else 0.0
            if not held or evaluator.passes_at(rival, _WORTH_CHANGING * held / LOAD_FACTOR):
                incumbent = rival if evaluator.held_rate(rival) > held else incumbent
        return incumbent

    baselines = {}
    for name, found in optimum.baselines.items():  # they get the same second chance
        kin = (each for each in finalists if plain is solver and solver.is_baseline(name, each))
        baselines[name] = best_of(found, [plain.baseline(name), *kin])
    eligible = [each for each in baselines.values() if each and options.may_join_phases]
    best = best_of(max([chosen, *eligible], key=evaluator.held_rate), finalists)
    optimum = replace(optimum, baselines=baselines)
    if best is not chosen:
        optimum = replace(optimum, chosen=best, bound=max(bound, best.rate), exhaustive=False)
        optimum = replace(optimum, together=None, split=None, for_steady_arrivals=True)

    held, under_steady = evaluator.held_rate(best), Evaluator(steady)
    steady_rate = max(map(under_steady.held_rate, [*finalists[:1], best]))
    recorded = traffic.recorded_requests_per_s
    holds_recorded = held >= recorded or (
        held >= _MAY_STILL_HOLD * recorded and evaluator.passes_at(optimum.chosen, recorded)
    )
    cost = max(0.0, 1 - held / steady_rate) if steady_rate else 0.0
    return optimum, Bursts(recorded, holds_recorded, held, held / recorded, steady_rate, cost)
