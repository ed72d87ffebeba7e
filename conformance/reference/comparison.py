"""Runs one load on a plan twice, under our scheduler and under vLLM's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.arrivals import Poisson, arriving_at, draw_requests, poisson_times
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.metrics import Simulation, measure
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import MAX_REPLICAS, running_under
from reference.scheduling import VllmCluster

# A run starts idle, and a deep pipeline takes several lifetimes of a request to show a queue.
LIFETIMES = 6
FEWEST_REQUESTS = 1000
MOST_RUNNING = 400  # in a large fleet's sample, unless one replica of each kind runs more
OVERLOAD = 1.5  # times a plan's rate: enough to show the most that its replicas serve


@dataclass(frozen=True)
class Comparison:
    ours: Simulation
    vllm: Simulation


def compare(plan: Plan, load: float = 1.0, fewest: int = FEWEST_REQUESTS) -> Comparison:
    """Send Poisson arrivals at `load` times the plan's rate. Both get the same requests."""
    run = partial(_run, plan, load * plan.predicted.requests_per_s, fewest)
    return Comparison(run(SimulatedCluster), run(partial(VllmCluster, plan)))


def _run(plan: Plan, rate: float, fewest: int, make: Callable[..., SimulatedCluster]) -> Simulation:
    sample, rng = FleetSample.of(plan), Random(1)
    workload = servable(plan.workload, *plan.replicas)
    planned = Poisson(workload, plan.predicted.requests_per_s)
    replicas, running = sample.replicas, running_under(sample, planned)
    if len(replicas) > MAX_REPLICAS:
        replicas = sample.choose(min(MOST_RUNNING / sum(running.values()), 1))
    cluster = make(sample, replicas, workload.prefix_hit_rate, rng)
    lifetimes = LIFETIMES if rate <= planned.rate else LIFETIMES / 2  # a queue comes at once
    count = max(fewest, lifetimes * sum(running[replica.name] for replica in replicas))
    count = round(count / min(cluster.kept.values()))
    times_s = poisson_times(count, rate * sample.share_of(replicas), rng)
    cluster.run(arriving_at(draw_requests(workload, count, rng), times_s), drain=False)
    return measure(cluster, plan.targets, steady=True, open_loop=True)
