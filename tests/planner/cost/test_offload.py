from dataclasses import replace
from random import Random

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.planner.cost.offload import host_tier_refusal, with_host_tier
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.workload.traces import TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS

GIB = 2**30
LAYER_BYTES = 2 * 8 * 128 * 2  # of a token of Qwen3-8B, which has 36 layers
LONG = {"max_context": 8192, "kv_tokens": 8192, "max_batch_tokens": 2048}


def offloading(*pins, engine="native", model="Qwen/Qwen3-8B", **host):
    host = {"cards": "4x L40S", "kv_offload": "36 GiB"} | host
    plan = vllm_plan(model, {"a": host, "b": "L40S"}, *pins, engine=engine)
    setting = plan.fleet, plan.engine, plan.model.architecture
    return replace(plan, replicas=tuple(with_host_tier(r, *setting) for r in plan.replicas))


@pytest.mark.parametrize(
    ("engine", "stages", "tokens"),
    [
        ("native", [("a/0", 36)], 9 * GIB // (36 * LAYER_BYTES)),
        ("native", [("a/0,a/1", 36)], 18 * GIB // (36 * LAYER_BYTES)),
        ("native", [("a/0", 12), ("a/1", 24)], 18 * GIB // (36 * LAYER_BYTES)),
        ("native", [("a/0", 18), ("b/0", 18)], 0),
        ("vllm", [("a/0", 24), ("a/1", 12)], 9 * GIB // (24 * LAYER_BYTES)),
        ("vllm", [("a/0", 12), ("a/1", 24)], 0),
        ("sglang", [("a/0", 36)], 0),
    ],
)
def test_a_replica_gets_its_cards_part_of_the_hosts_memory(engine, stages, tokens):
    plan = offloading(pin(*stages), engine=engine)
    (replica,) = plan.replicas
    assert replica.host_kv_tokens == pytest.approx(tokens, abs=16)
    assert sum(rank.memory.host_kv_bytes for rank in replica.ranks) <= 9 * GIB * len(replica.ranks)
    assert bool(host_tier_refusal(replica, plan.fleet, plan.engine)) == (not tokens)


def test_no_memory_is_taken_for_a_tier_that_the_cards_outdo_or_for_a_decode_replica():
    assert not offloading(pin(("a/0", 36)), kv_offload="2 GiB").replicas[0].host_kv_tokens
    split = offloading(pin(("a/0", 36), role="prefill"), pin(("a/1", 36), role="decode"))
    assert [bool(replica.host_kv_tokens) for replica in split.replicas] == [True, False]


@pytest.mark.parametrize(("link", "loads"), [("pcie4", True), ("0.2 GB/s", False)])
def test_a_prefix_is_loaded_only_over_a_link_that_beats_computing_it(link, loads):
    (replica,) = offloading(pin(("a/0", 36)), link=link).replicas
    assert bool(replica.host_kv_tokens) == loads


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_a_simulated_hit_in_host_memory_takes_its_bytes_over_pcie(engine):
    def third_of_three(order, kv_offload):
        plan = offloading(pin(("a/0", 36), limits=LONG), engine=engine, kv_offload=kv_offload)
        sample = FleetSample.of(plan)
        cluster = SimulatedCluster(sample, sample.replicas, 0, Random(0))
        blocks = [tuple((name, n) for n in range(7680 // BLOCK_TOKENS)) for name in order]
        cluster.run([TraceRequest(7681, 2, 10 * n, each) for n, each in enumerate(blocks)])
        last = cluster.records[-1]
        return last.cached_tokens, last.token_times_s[0] - last.arrival_s

    on_card, on_card_s = third_of_three("baa", "36 GiB")
    loaded, loaded_s = third_of_three("aba", "36 GiB")
    missed, missed_s = third_of_three("aba", 0)
    assert on_card == loaded == 7680 and missed <= 512
    wire_s = (7680 - missed) * 36 * LAYER_BYTES / (0.8 * 31.5e9)
    assert loaded_s - on_card_s == pytest.approx(wire_s, rel=0.02)
    assert missed_s > 5 * loaded_s
