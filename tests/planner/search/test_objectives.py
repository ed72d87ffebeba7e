"""Targets, objectives, splits, formats, speculation and advice, on small fleets of real cards."""

import re
from random import Random

import pytest

import mixfleet
from mixfleet import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.options import make_options
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import Solver

pytestmark = [pytest.mark.slow, pytest.mark.simulation_effort(0.2)]

FLAGS = {"model": "Qwen/Qwen3-8B", "input_tokens": 600, "output_tokens": 40}
PRICED = """
hosts:
  - {name: dear, cards: [{type: L40S, price: 2.0}]}
  - {name: cheap, count: 2, cards: [{type: A10, price: 0.3}]}
"""


def plan(text, **flags):
    return mixfleet.plan(parse_fleet(text), **(FLAGS | flags))


@pytest.fixture(scope="module")
def timed():
    return plan(PRICED, ttft="2s", tpot="80ms")


@pytest.mark.simulation_effort(1)
def test_targets_hold_on_fresh_seeds(timed):
    runs = [mixfleet.simulate(timed, seed=seed) for seed in range(100, 110)]
    assert sum(run.ttft_ms_p99 <= 2000 and run.tpot_ms_p99 <= 80 for run in runs) >= 9
    assert mixfleet.simulate(timed, rate=timed.predicted.requests_per_s * 1.5).ttft_ms_p99 > 2000


def test_no_baseline_beats_the_plan(timed):
    assert list(timed.baselines) == ["obvious", "per_type", "by_memory"]
    for baseline in timed.baselines.values():
        assert 0 < baseline.output_tokens_per_s <= timed.predicted.output_tokens_per_s * (1 + 1e-9)
    assert timed.solver.objective <= timed.solver.bound


def test_a_baseline_that_cannot_run_scores_zero_with_a_reason():
    made = plan("hosts: [{cards: A10}, {cards: L4}]", model="Qwen/Qwen3-14B")
    for name in ("obvious", "per_type"):
        assert made.baselines[name].output_tokens_per_s == 0
        assert made.baselines[name].reason
    assert made.baselines["by_memory"].output_tokens_per_s > 0


def test_impossible_targets_come_with_the_nearest_that_work():
    with pytest.raises(InfeasibleError) as refused:
        plan("hosts: [{cards: A10}]", tpot="5ms")
    nearest = re.findall(r"--tpot (\S+)ms", str(refused.value))[-1]
    assert plan("hosts: [{cards: A10}]", tpot=f"{nearest}ms").predicted.tpot_ms_p99 <= float(
        nearest
    )
    with pytest.raises(InfeasibleError):
        plan("hosts: [{cards: A10}]", tpot=f"{0.8 * float(nearest)}ms")


def test_cost_buys_the_cheapest_cards_that_hold_the_rate():
    made = plan(PRICED, objective="cost", rate=2, advise=True)
    assert made.rate == 2 and "At the 2 asked for" in " ".join(made.notes)
    assert {what_if.kind for what_if in made.advice.what_ifs} == {"tuning"}
    assert "not in this plan's cost" in made.advice.verdict
    assert made.predicted.requests_per_s >= 2
    assert made.price.per_hour == 0.3
    tokens_an_hour = made.predicted.output_tokens_per_s * 3600
    assert made.price.per_million_output_tokens == pytest.approx(0.3e6 / tokens_an_hour)
    assert {card.reason for card in made.idle} == {"the other cards hold 2 requests/s for less"}
    with pytest.raises(InfeasibleError, match="whole fleet holds about"):
        plan(PRICED, objective="cost", rate=500)
    with pytest.raises(InputError, match="host2/0 has none"):
        plan(PRICED + "  - {cards: L4}", objective="cost", rate=2)


def test_latency_trades_throughput_for_speed():
    fleet = "hosts: [{cards: 2x A100-SXM-40GB, link: nvlink}, {cards: L4}]"
    quick = plan(fleet, engine="vllm", objective="latency", rate=1)
    busy = plan(fleet, engine="vllm")
    assert [len(stage.cards) for r in quick.replicas for stage in r.stages] == [2]
    assert quick.predicted.requests_per_s == 1
    assert quick.idle[0].reason.startswith("by itself it would raise the latency")
    assert quick.predicted.tpot_ms_p50 < 0.7 * mixfleet.simulate(busy, rate=1).tpot_ms_p50

    # No pipeline of single cards is as quick, yet that baseline is compared, at the same rate.
    slower = quick.baselines["by_memory"]
    assert (
        slower.at_same_rate.requests_per_s
        == 1
        < min(slower.requests_per_s, quick.max_requests_per_s)
    )
    assert slower.at_same_rate.tpot_ms_p50 > 1.4 * quick.predicted.tpot_ms_p50
    assert quick.baselines["obvious"].at_same_rate == quick.predicted
    assert not any(each.at_same_rate for each in busy.baselines.values())


def test_a_latency_plan_counts_on_steps_without_a_prompt():
    """TP slows the native engine's eager steps, but a light load leaves most steps in graphs."""
    fleet, flags = "hosts: [{name: a, cards: 2x L40S, link: pcie4}]", {"output_tokens": 100}
    made = plan(fleet, objective="latency", rate=1.5, **flags)
    answer_ms = made.predicted.answer_ms(100)
    for cards in ("[a/0]", "[a/0, a/1]"):
        pinned = plan(f"{fleet}\npin: [{{stages: [{{cards: {cards}}}]}}]", **flags)
        run = mixfleet.simulate(pinned, rate=1.5, requests=200)
        assert answer_ms < 1.1 * (run.ttft_ms_p50 + 99 * run.tpot_ms_p50)


def test_phases_split_on_a_fast_network_and_stay_together_on_a_slow_one():
    """One card has the arithmetic and the other the bandwidth."""
    fleet = """
card_types:
  sums: {memory: 40 GiB, bandwidth: 300 GB/s, tflops: {bf16: 400}}
  reads: {memory: 80 GiB, bandwidth: 2 TB/s, tflops: {bf16: 60}}
hosts: [{name: sums, cards: sums}, {name: reads, cards: reads}]
network: {latency: 0.1 ms, bandwidth: %s}
"""
    flags = {"input_tokens": 2000, "output_tokens": 100, "tpot": "40ms"}
    prefill, decode = plan(fleet % "200 Gbit/s", **flags).replicas
    assert (prefill.role, prefill.ranks[0].id) == ("prefill", "sums/0")
    assert (decode.role, prefill.hands_off_to) == ("decode", (decode.name,))
    slow = plan(fleet % "1 Gbit/s", **flags)
    assert {replica.role for replica in slow.replicas} == {"both"}
    assert any(re.search(r"keeps a NIC busy for [23]\.\d+ s", note) for note in slow.notes)
    forced = plan(fleet % "1 Gbit/s", disaggregate="always", **flags | {"tpot": "none"})
    assert forced.predicted.requests_per_s < 0.42


def test_always_splitting_needs_two_replicas():
    with pytest.raises(InfeasibleError, match="room for two replicas"):
        plan("hosts: [{cards: A10}]", disaggregate="always")


def test_formats_follow_the_cards():
    made = plan("hosts: [{cards: L4}]", weights="bf16,fp8", kv="bf16,fp8")
    assert (made.replicas[0].weights, made.replicas[0].kv) == ("fp8", "fp8")
    with pytest.raises(InfeasibleError, match="V100-PCIe-32GB lacks the formats"):
        plan("hosts: [{cards: V100-PCIe-32GB}]", weights="w8a8")


def test_speculation_is_chosen_only_when_it_pays_and_its_draft_is_charged():
    flags = {"speculate": "Qwen/Qwen3-0.6B", "input_tokens": 100, "output_tokens": 100}
    (likely,) = plan("hosts: [{cards: L40S}]", acceptance=0.9, tpot="25ms", **flags).replicas
    plain = plan("hosts: [{cards: L40S}]", acceptance=0.05, **flags)
    (unlikely,) = plain.replicas
    assert plain.notes[0] == "No replica speculates: at 0.05 acceptance, drafts would not pay."
    assert "room for the draft" in plan("hosts: [{cards: L4}]", speculate=FLAGS["model"]).notes[0]
    assert likely.speculation.tokens > 1
    assert unlikely.speculation is None
    extra_bytes = likely.ranks[0].memory.weights_bytes - unlikely.ranks[0].memory.weights_bytes
    assert extra_bytes == 2 * 596_049_920


def test_only_some_replicas_need_hold_the_rare_long_request(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n" + "500,40\n" * 99 + "39000,40\n")
    flags = {"model": "Qwen/Qwen3-8B", "trace": trace}
    solver = Solver(make_options(parse_fleet("hosts: [{cards: L40S}, {cards: A10}]"), flags))
    placement = solver.solve_by_length(Effort.FULL)
    contexts = {r.ranks[0].type: r.limits.max_context for r in placement.replicas}
    assert contexts == {"A10": 8192, "L40S": 39040}


def test_advice_counts_only_formats_that_the_engine_can_serve():
    """An A10 has 8-bit arithmetic for w8a8 alone, which vLLM cannot make from this checkpoint."""

    def gain(engine):
        made = plan("hosts: [{cards: 2x A10}]", output_tokens=8, advise=True, engine=engine)
        return next(w.gain for w in made.advice.what_ifs if w.move == "8-bit weights")

    assert gain("vllm") < 0.1 and gain("native") > 0.3


def test_advice_weighs_each_move():
    advice = plan("hosts: [{count: 2, cards: A10}]", output_tokens=200, advise=True).advice
    gains = {what_if.move: what_if.gain for what_if in advice.what_ifs}
    assert len(gains) == 5
    assert gains["8-bit KV"] > 0.05
    assert 0.4 < gains["one more host with 1x A10"] < 1
    assert advice.verdict.startswith("The next dollar belongs in tuning")


def test_no_baseline_loses_to_a_placement_of_its_own_kind(tmp_path):
    """Here one pipeline looks better than two replicas to the solver, and simulates worse."""
    rng, trace = Random(0), tmp_path / "trace.csv"
    rows = (f"{rng.choice([200, 900, 2000, 7400])},{rng.randint(5, 50)}\n" for _ in range(400))
    trace.write_text("input_tokens,output_tokens\n" + "".join(rows))
    fleet = parse_fleet("hosts: [{cards: 2x L40S}]")
    made = mixfleet.plan(fleet, model="Qwen/Qwen3-8B", trace=trace, ttft=3, tpot=0.1)
    scores = {name: baseline.output_tokens_per_s for name, baseline in made.baselines.items()}
    assert made.baselines["obvious"].layout == "2 x (L40S)"
    assert min(scores["per_type"], scores["by_memory"]) >= scores["obvious"]
