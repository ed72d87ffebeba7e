"""A plan's prefix hits, and what a miss costs."""

from mixfleet.planner.plan.schema import Plan, Reuse
from mixfleet.planner.simulator.arrivals import AllAtOnce
from mixfleet.planner.simulator.metrics import Simulation
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.workload import Slo, Workload


def reuse_of(plan: Plan, run: Simulation) -> Reuse | None:
    """The hits in the run that a plan's figures come from. None if prompts share nothing."""
    workload = servable(plan.workload, *plan.replicas)
    if not workload or not workload.best_hit_rate:
        return None
    # A second token makes a split plan transfer the KV, which some engines do before the first.
    uncached = Workload(int(workload.input_tokens), min(int(workload.output_tokens), 2))
    alone = simulate_sample(FleetSample.of(plan), AllAtOnce(uncached, 1), 0, Slo())
    return Reuse(
        hit_rate=run.prefix_hit_rate,
        host_hit_rate=run.host_hit_rate,
        best_hit_rate=max(workload.best_hit_rate, run.prefix_hit_rate),
        miss_tokens=int(uncached.input_tokens),
        miss_ttft_ms=alone.ttft_ms_p50,
    )
