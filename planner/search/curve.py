"""How latency grows with load."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from random import Random

from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan, Predicted
from mixfleet.planner.simulator.arrivals import TraceReplay, load_at
from mixfleet.planner.simulator.metrics import Simulation, as_predicted, measure
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import run_until_settled, simulate_sample

_LOADS = (0.2, 0.55, 0.8)  # of the highest rate


def run_at(plan: Plan, layout: FleetSample, rate: float, effort: float = 1) -> Simulation:
    """Simulates the plan's workload at this rate. A replay is whole, whatever the effort."""
    load = load_at(servable(plan.workload, *layout.replicas) or plan.workload, rate)
    if isinstance(load, TraceReplay):
        return simulate_sample(layout, load, 0, plan.targets)
    run = run_until_settled(layout, load, Random(0), effort)
    return measure(run, plan.targets, steady=True, open_loop=True)


def curve_of(plan: Plan) -> tuple[Predicted, ...]:
    # A plan for latency is predicted below its capacity, and its curve goes on from there.
    return curve(plan, plan.replicas, plan.predicted, plan.max_requests_per_s)


def curve(
    plan: Plan, replicas: Sequence[Replica], known: Predicted, highest: float | None = None
) -> tuple[Predicted, ...]:
    """Simulates replicas under the plan's workload, at rising rates up to the `highest` or `known`.

    A rate at which queues keep growing has no latency to speak of, and is left out. Each run
    is of full length: a deep pipeline starts evenly filled, and a short run flatters its TPOT.
    """
    layout, points = FleetSample.of(plan, replicas), [known]
    for load in (*_LOADS, 1) if highest else _LOADS:
        rate = load * (highest or known.requests_per_s)
        if (run := run_at(plan, layout, rate)).stable:
            scale = rate / known.requests_per_s  # what is offered is served; the count is noisy
            points.append(
                replace(
                    as_predicted(run),
                    requests_per_s=rate,
                    output_tokens_per_s=known.output_tokens_per_s * scale,
                    tokens_per_gpu_s=known.tokens_per_gpu_s * scale,
                )
            )
    return tuple(sorted(points, key=attrgetter("requests_per_s")))
