"""The steps that planning adds for a trace's own arrivals, before and after the search."""

from dataclasses import replace

from mixfleet.planner.cost.burst_curve import BurstCurve
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.schema import Bursts
from mixfleet.planner.search.capacity import LOAD_FACTOR
from mixfleet.planner.search.evaluate import Evaluator, layout_of
from mixfleet.planner.search.throughput import Optimum
from mixfleet.planner.simulator.arrivals import Poisson
from mixfleet.planner.simulator.occupancy import served_share
from mixfleet.planner.simulator.simulate import sample_for
from mixfleet.planner.solver.quick import quick_placement

_WAITING_SHARE = 0.7  # of the TTFT target; the rest goes to the request's own prefill
_ITERATIONS = 8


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


def bursts_of(optimum: Optimum, evaluator: Evaluator) -> Bursts | None:
    """Says how the chosen placement stands to the trace, and what the bursts cost."""
    options, chosen = optimum.solver.options, optimum.chosen
    if not options.workload.has_bursts or not (traffic := options.workload.traffic):
        return None
    steady = options.without_bursts()
    best = optimum.steady_best or chosen
    placements = [best] if best.replicas == chosen.replicas else [best, chosen]
    with Evaluator(steady) as in_steady_state:
        in_steady_state.expect(placements[1:])
        steady_rate = max(map(in_steady_state.held_rate, placements))
    if not steady.workload.traffic:  # a replay's rate also counts the requests that are too long
        steady_rate /= served_share(traffic, chosen.replicas)
    held, recorded = evaluator.confirmed_rate(chosen), traffic.recorded_requests_per_s
    # With no targets a replay may end before an overload shows, so capacity decides too.
    within_capacity = options.targets.given or held >= LOAD_FACTOR * recorded
    holds_recorded = within_capacity and evaluator.passes_at(chosen, recorded)
    cost = max(0.0, 1 - held / steady_rate) if steady_rate else 0.0
    return Bursts(recorded, holds_recorded, held, held / recorded, steady_rate, cost)
