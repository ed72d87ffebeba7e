"""What a plan predicts of each replica and card, which its file has only for the whole fleet."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.search.curve import run_at
from mixfleet.planner.simulator.arrivals import Poisson
from mixfleet.planner.simulator.sampling import FleetSample, ReplicaClass
from mixfleet.planner.simulator.simulate import running_under

_EFFORT = 0.3  # of a default run's, because the dashboard's first reader waits for it


@dataclass(frozen=True)
class Expectations:
    """What the dashboard should show at the plan's own rate and lengths.

    Prefill replicas are left out of `running` and `kv_tokens`: they hold a request too briefly.
    """

    queue: float | None  # requests with no token yet, in the whole fleet
    card_busy: Mapping[str, float]
    running: Mapping[str, float]
    kv_tokens: Mapping[str, float]


UNKNOWN = Expectations(None, {}, {}, {})


def expectations_of(plan: Plan) -> Expectations:
    sample, rate = FleetSample.of(plan), plan.predicted.requests_per_s
    run = run_at(plan, sample, rate, _EFFORT)
    # A large fleet is simulated by a few replicas of each class, which stand for the others.
    places = {
        rank.id: (sample.class_of[replica.name], index)
        for replica in sample.replicas
        for index, rank in enumerate(replica.ranks)
    }
    busy: dict[tuple[ReplicaClass, int], list[float]] = defaultdict(list)
    for card, share in run.card_busy.items():
        busy[places[card]].append(share)
    counts = running_under(sample, Poisson(plan.workload, rate))
    running = {r.name: counts[r.name] for r in sample.replicas if r.role != "prefill"}
    workload = plan.workload
    shared = workload.input_tokens - workload.prefill_tokens  # a cached prefix is held once
    own = workload.context_in_flight - shared
    return Expectations(
        queue=rate * run.ttft_ms_mean / 1000,  # Little's law
        card_busy={card: fmean(busy[place]) for card, place in places.items() if place in busy},
        running=running,
        kv_tokens={name: count * own + min(count, 1) * shared for name, count in running.items()},
    )
