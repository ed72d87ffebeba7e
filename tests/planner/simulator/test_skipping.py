"""The simulator skips rounds of steps that repeat, and must give what running them all gives."""

from random import Random

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.planner.simulator import replica
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.metrics import measure
from mixfleet.planner.simulator.replica import SimulatedReplica
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.workload.traces import TraceRequest

LIMITS = {"max_context": 4096, "kv_tokens": 8192}
LAYOUTS = {
    "one card": [[("a/0", 36)]],
    "a pipeline": [[("a/0", 10), ("a/1", 14), ("b/0", 12)]],
    "a shared NIC": [[("a/0", 18), ("b/0", 18)], [("a/1", 18), ("b/1", 18)]],
}


@pytest.mark.parametrize("engine", ["native", "vllm"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("step_tokens", [512, 24])
def test_skipping_changes_no_figure_by_much(layout, engine, step_tokens, monkeypatch):
    """With small steps, most of those that are skipped hold a chunk of a prompt."""
    limits = LIMITS | {"max_batch_tokens": step_tokens}
    pins = (pin(*stages, limits=limits) for stages in LAYOUTS[layout])
    plan = vllm_plan("Qwen/Qwen3-8B", {"a": "2x L40S", "b": "2x L40S"}, *pins, engine=engine)
    rng, sample, finish, finished = Random(0), FleetSample.of(plan), SimulatedReplica._finish, []
    times_s = sorted(rng.uniform(0, 120) for _ in range(50))
    requests = [TraceRequest(rng.randint(50, 2000), rng.randint(2, 300), at) for at in times_s]
    monkeypatch.setattr(SimulatedReplica, "_finish", lambda *a: finished.append(finish(*a)))

    def figures(most_skipped):
        monkeypatch.setattr(replica, "_MOST_SKIPPED", most_skipped)
        finished.clear()
        cluster = SimulatedCluster(sample, sample.replicas, 0, Random(0))
        cluster.run(requests)
        assert all(len(r.token_times_s) == r.output_tokens for r in cluster.records)
        assert all(r.token_times_s == sorted(r.token_times_s) for r in cluster.records)
        assert not any(each.scheduler.kv_tokens_in_use for each in cluster.simulated.values())
        run = measure(cluster, plan.targets, steady=False, open_loop=True)
        return len(finished), (run.ttft_ms_mean, run.tpot_ms_mean, run.tpot_ms_p99, run.mbu)

    (every_step, exact), (fewer, skipping) = figures(0), figures(128)
    assert fewer < every_step / (3 if step_tokens == 512 else 1.2)
    assert skipping == pytest.approx(exact, rel=0.03)
