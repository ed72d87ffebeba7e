"""Ways in which a user could beat the solver by hand, or catch it contradicting itself."""

import json
import re
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
from adversary import TOLERATED, contest, pins_of
from seeded_fleets import seeded_fleet

import mixfleet
from mixfleet import InfeasibleError
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, parse_fleet
from mixfleet.planner.options import make_options
from mixfleet.planner.search import evaluate
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver
from mixfleet.planner.solver.tables import stage_tables

pytestmark = [pytest.mark.slow, pytest.mark.simulation_effort(0.2)]

SMALL = {"model": "Qwen/Qwen3-8B", "input_tokens": 600, "output_tokens": 40}
DESK = """
defaults: {model: Qwen/Qwen3-32B, input_tokens: 1105, output_tokens: 265}
network: {bandwidth: 10 Gbit/s, latency: 0.2 ms}
hosts:
  - {name: a100, cards: 4x A100-PCIe-40GB, link: pcie4}
  - {name: l40s, count: 3, cards: 4x L40S, link: pcie4}
  - {name: a10, count: 4, cards: 2x A10, link: pcie4}
"""
LONG_PROMPTS = """
defaults: {model: zai-org/GLM-4.5-Air, engine: vllm, disaggregate: never, weights: fp8, kv: fp8,
           ttft: 10s, tpot: 80ms, input_tokens: 30000, output_tokens: 500, max_context: 131072,
           prefix_hit_rate: 0.9}
network: {bandwidth: 25GbE, latency: 0.2 ms}
hosts: [{name: a, cards: 4x L40S, link: pcie4}, {name: b, cards: 4x L40S, link: pcie4}]
"""


def plan(text, **flags):
    return mixfleet.plan(parse_fleet(text), **flags)


def solver_of(text, **flags):
    return Solver(make_options(parse_fleet(text), flags))


@pytest.mark.parametrize("seed", [3, 6, 28])
@pytest.mark.simulation_effort(1)
def test_an_adversary_finds_nothing_much_better(seed, tmp_path):
    outcome = contest(seed, tmp_path, tries=5)
    assert outcome.tried >= 3
    assert outcome.gain <= TOLERATED
    assert max(outcome.most_of_bound, outcome.most_simulated_of_bound) <= 1.001


def test_a_step_limit_set_by_hand_beats_neither_the_plan_nor_its_bound():
    stages = "[{cards: [a/0, a/1, a/2, a/3]}, {cards: [b/0, b/1, b/2, b/3]}]"
    pin = f"pin: [{{limits: {{max_batch_tokens: 2048, max_sequences: 19}}, stages: {stages}}}]"
    solved, by_hand = plan(LONG_PROMPTS), plan(LONG_PROMPTS + pin)
    assert by_hand.predicted.requests_per_s < solved.predicted.requests_per_s < solved.solver.bound
    # The pin is measured against what the cards could do, and not against itself.
    assert by_hand.solver.bound == pytest.approx(solved.solver.bound, rel=0.02)
    assert by_hand.solver.objective < 0.8 * by_hand.solver.bound
    assert by_hand.baselines == solved.baselines


@pytest.mark.simulation_effort(1)
def test_simulation_improves_limits_that_fall_short(monkeypatch):
    solver = solver_of(LONG_PROMPTS)
    placement = solver.baseline("obvious")
    tuned = evaluate.judge(solver.options, placement)
    monkeypatch.setattr(evaluate, "_MOST_MOVES", 0)
    assert tuned.held > 1.03 * evaluate.judge(solver.options, placement).held


@pytest.mark.parametrize("seed", [2, 5, 12, 25, 33, 36, 47])
def test_any_replica_is_accepted_as_a_pin(seed, tmp_path):
    document = seeded_fleet(seed, tmp_path)
    solved = Solver(make_options(fleet_from_document(document), {})).solve(
        ROLES["auto"], Effort.FULL
    )
    for pin in pins_of(solved):
        bare = {"role": pin["role"], "stages": [{"cards": s["cards"]} for s in pin["stages"]]}
        for each in (pin, bare):
            (placed,) = Solver(
                make_options(fleet_from_document(document | {"pin": [each]}), {})
            ).pinned
            assert placed.column.rate > 0


def test_a_prefill_pin_need_not_meet_the_tpot_target():
    fleet = "hosts: [{name: slow, cards: L4}, {name: fast, cards: H100-SXM, nic: 100GbE}]\n"
    made = plan(fleet + "pin: [{role: prefill, stages: [{cards: slow/0}]}]", tpot="40ms", **SMALL)
    assert [replica.role for replica in made.replicas] == ["prefill", "decode"]


@pytest.mark.parametrize(("flag", "asked"), [("tpot", "20 ms"), ("ttft", "50 ms")])
def test_a_refused_pin_names_the_target_and_what_it_needs(flag, asked):
    fleet = "hosts: [{name: h, cards: L4}]\npin: [{stages: [{cards: h/0}]}]"
    with pytest.raises(InfeasibleError, match=f"{flag.upper()} target of {asked}") as refused:
        plan(fleet, **SMALL, **{flag: asked})
    cause, *_, nearest = str(refused.value).splitlines()
    assert re.search(r"it needs at least [\d.]+ m?s", cause)
    assert plan(fleet, **SMALL, **dict(re.findall(r"--(\w+) (\S+)", nearest))).replicas


def test_a_baseline_scores_the_same_when_it_becomes_the_plan():
    fleet = "hosts: [{name: h, cards: 2x A10}]\n"
    flags = {"model": SMALL["model"], "engine": "vllm", "ttft": "2s", "tpot": "50ms"}
    pins = (f"{{stages: [{{cards: h/{n}}}], limits: {{max_batch_tokens: 128}}}}" for n in (0, 1))
    solved, by_hand = plan(fleet, **flags), plan(f"{fleet}pin: [{', '.join(pins)}]", **flags)
    assert solved.baselines == by_hand.baselines


def test_a_tpot_target_does_not_hold_back_answers_of_one_token():
    flags = SMALL | {"output_tokens": 1}
    timed, untimed = (plan("hosts: [{cards: A10}]", **flags, tpot=each) for each in ("5ms", "none"))
    assert timed.predicted == untimed.predicted


def test_a_baseline_scores_the_same_whatever_else_is_tried():
    fleet = (
        "network: {bandwidth: 100GbE, latency: 0.1 ms}\nhosts: [{cards: 2x L40S}, {cards: 2x A10}]"
    )
    flags = SMALL | {"input_tokens": 2000, "ttft": "2s", "tpot": "60ms"}
    plans = [plan(fleet, **flags, disaggregate=each) for each in ("auto", "never", "always")]
    assert plans[0].baselines == plans[1].baselines == plans[2].baselines
    assert plans[0].replicas != plans[1].replicas


RENTED = {
    "defaults": SMALL | {"objective": "cost", "disaggregate": "never", "tpot": "50 ms"},
    "hosts": [
        {"name": "own", "cards": [{"type": "RTX 3090", "count": 2, "price": 0}]},
        {"name": "cheap", "count": 2, "cards": [{"type": "RTX 4090", "price": 1.1}]},
        {"name": "dear", "count": 2, "cards": [{"type": "H100-SXM", "price": 3}]},
    ],
}


@pytest.mark.parametrize("rate", [2, 9, 25])
def test_cost_is_no_dearer_than_for_a_part_of_the_fleet(rate):
    whole = mixfleet.plan(fleet_from_document(RENTED), rate=rate)
    assert whole.predicted.requests_per_s >= rate
    assert not any(card.id.startswith("own") for card in whole.idle)
    for left_out in (1, 2):
        part = deepcopy(RENTED)
        del part["hosts"][left_out]
        try:
            price = mixfleet.plan(fleet_from_document(part), rate=rate).price.per_hour
        except InfeasibleError:
            continue
        assert whole.price.per_hour <= price


@pytest.mark.parametrize("figure", ["memory", "bandwidth", "tflops"])
def test_a_stronger_card_gives_no_less(figure):
    def rate(factor):
        card = {"memory": 24, "bandwidth": 600, "tflops": 120}
        card[figure] *= factor
        spec = "{{memory: {memory} GiB, bandwidth: {bandwidth} GB/s, tflops: {{bf16: {tflops}}}}}"
        fleet = f"card_types: {{mine: {spec.format(**card)}}}\nhosts: [{{cards: [mine, A10]}}]"
        return plan(fleet, **SMALL | {"output_tokens": 100}).predicted.requests_per_s

    rates = [rate(factor) for factor in (1, 1.25, 2)]
    assert rates == sorted(rates)


def test_ties_hardly_move_a_split_plan(monkeypatch):
    rng, portable, rates = np.random.default_rng(0), stage_tables._portable, []

    def noisy(seconds):
        return portable(seconds) * (1 + 1e-7 * rng.standard_normal(np.shape(seconds)))

    monkeypatch.setattr(stage_tables, "_portable", noisy)
    for _ in range(3):
        placement = solver_of(DESK, kv="fp8").solve(ROLES["auto"], Effort.PROVEN)
        assert placement.is_split
        assert placement.rate > 0.97 * placement.solution.packing.rate  # on the real hosts' NICs
        rates.append(placement.rate)
    assert min(rates) > 0.96 * max(rates)


def test_advice_is_what_planning_the_change_gives():
    fleet, flags = "hosts: [{count: 2, cards: A10}]", SMALL | {"output_tokens": 200}
    made = plan(fleet, advise=True, **flags)
    gain = next(each.gain for each in made.advice.what_ifs if each.move == "8-bit KV")
    changed = plan(fleet, kv="fp8", **flags).predicted.requests_per_s
    assert 0.05 < gain == pytest.approx(changed / made.predicted.requests_per_s - 1, abs=0.02)


@pytest.mark.parametrize(
    "asked", [{"tpot": "1us"}, {"ttft": "1us"}, {"ttft": "1ms", "tpot": "1us"}], ids=str
)
def test_any_impossible_target_gets_a_nearest_one_that_plans(asked):
    with pytest.raises(InfeasibleError) as refused:
        plan("hosts: [{cards: A10}]", **SMALL, **asked)
    offered = dict(re.findall(r"--(\w+) (\S+)", str(refused.value).splitlines()[-1]))
    assert offered.keys() == asked.keys() and offered != asked
    assert plan("hosts: [{cards: A10}]", **SMALL, **offered).predicted.requests_per_s > 0


def test_the_default_tpot_is_100_ms_or_half_as_much_again_as_the_least():
    assert plan("hosts: [{cards: A10}]", **SMALL).targets.tpot_s == 0.1
    assert plan("defaults: {tpot: None}\nhosts: [{cards: A10}]", **SMALL).targets.tpot_s is None
    slow = "hosts: [{cards: [{type: A10, measured: {bandwidth: 100 GB/s}}]}]"
    with pytest.raises(InfeasibleError) as refused:
        plan(slow, **SMALL, tpot="100ms")
    least_s = float(re.findall(r"--tpot (\S+)ms", str(refused.value))[-1]) / 1000
    made = plan(slow, **SMALL, tpot="auto")
    assert made.targets.tpot_s == pytest.approx(1.5 * least_s, rel=0.05)
    assert any("cannot reach 100 ms" in note for note in made.notes)


def test_of_placements_that_are_nearly_the_best_the_simplest_is_taken():
    solver = solver_of(DESK, tpot="none", disaggregate="never")
    best = solver.solve(ROLES["never"], Effort.PROVEN)
    simplest = solver.simplest(best, 0.97)
    assert simplest.crossings < best.crossings
    assert simplest.rate >= 0.97 * best.rate


def test_hosts_that_were_probed_nearly_alike_share_a_class():
    nics = [
        "9.44 Gbit/s, latency: 0.218 ms",
        "9.21 Gbit/s, latency: 0.181 ms",
        "5 Gbit/s, latency: 0.2 ms",
    ]
    hosts = "".join(f"  - {{cards: L40S, nic: {{bandwidth: {nic}}}}}\n" for nic in nics)
    classes = solver_of(f"hosts:\n{hosts}", **SMALL).inventory.classes
    found = sorted((len(each.hosts), each.hosts[0].nic.bandwidth_bytes_s * 8) for each in classes)
    assert found == [(1, 5e9), (2, pytest.approx(9.21e9))]


def test_a_plan_does_not_depend_on_the_number_of_cores(tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text("hosts: [{cards: 2x A10}, {cards: [L4, L40S]}]")

    def planned(cores):
        script = f"import os; os.sched_getaffinity = lambda _: range({cores})\n"
        script += "from mixfleet.api.cli.app import main; main()"
        flags = ["--model", SMALL["model"], "--output-tokens", "20", "--ttft", "2s", "--json"]
        printed = subprocess.check_output([sys.executable, "-c", script, "plan", fleet, *flags])
        document = json.loads(printed)
        del document["solver"]["seconds"]
        return document

    assert planned(1) == planned(4)
