"""The simulator under vLLM's batching rule, in cases that can be worked out by hand."""

from dataclasses import replace

from pytest import approx
from simulated_fleets import MODEL, NO_TARGETS, fleet_of, limits, place, split

import mixfleet
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.simulator.arrivals import AllAtOnce, ClosedLoop
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.workload import Workload

VLLM = load_engine("vllm")
FLEET = fleet_of(2)
CARDS = ["h-0/0", "h-0/1", "h-1/0"]


def run(replicas, load, fleet=FLEET, engine=VLLM):
    sample = FleetSample(fleet, MODEL.architecture, engine, replicas)
    return simulate_sample(sample, load, 0, NO_TARGETS)


def test_a_plans_microbatches_give_way_to_one_for_each_stage():
    load = ClosedLoop(Workload(100, 20), 24, 100)
    one, three = (run([place(FLEET, CARDS, limits(24, 64, microbatches=n))], load) for n in (1, 3))
    assert one == three


def test_drafts_that_never_pay_are_verified_all_the_same():
    plain = place(FLEET, CARDS[:1], limits(64, 1024))
    drafting = replace(plain, speculation=Speculation("ngram", 4, 0.0))
    load = AllAtOnce(Workload(8, 200), 64)

    def slowdown(engine):
        with_drafts, without = (run([r], load, engine=engine) for r in (drafting, plain))
        return with_drafts.tpot_ms_p50 / without.tpot_ms_p50

    assert slowdown(VLLM) > 1.3
    assert slowdown(load_engine("native")) < 1.1


def test_the_first_token_waits_for_the_whole_kv_transfer_and_later_ones_do_not():
    load, runs = AllAtOnce(Workload(2000, 5), 1), []
    for bandwidth in ("1 GB/s", "2 GB/s"):
        fleet = fleet_of(2, bandwidth=bandwidth)
        prefill, decode = (place(fleet, [card], limits()) for card in ("h-0/0", "h-1/0"))
        runs.append(run(split([prefill], [decode]), load, fleet))
    slow, fast = runs
    wire_bytes = 2000 * 36 * 2 * 8 * 128 * 2 / VLLM.gpu.link_efficiency
    assert slow.ttft_ms_p50 - fast.ttft_ms_p50 == approx(1e3 * wire_bytes / 2e9)
    assert slow.tpot_ms_p50 == approx(fast.tpot_ms_p50)


def test_a_plan_says_that_it_overrules_pinned_microbatches():
    pin = {"stages": [{"cards": ["a/0"]}, {"cards": ["a/1"]}], "limits": {"microbatches": 3}}
    pin["limits"]["max_sequences"] = 4
    fleet = fleet_from_document({"hosts": [{"name": "a", "cards": "2x L4"}], "pin": [pin]})
    plan = mixfleet.plan(fleet, model="Qwen/Qwen3-0.6B", output_tokens=8, engine="vllm")
    assert plan.replicas[0].limits.microbatches == 2
    assert any("microbatches is 2 and not 3" in note for note in plan.notes)
