"""Plans for bursts, for sessions and for KV in host memory, held to replays of that traffic."""

import json
from dataclasses import replace
from random import Random

import pytest
from rich.console import Console

import mixfleet
from mixfleet import InputError
from mixfleet.api.pages.plan import plan_page
from mixfleet.api.reports.plan import plan_report
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.explain import what_if
from mixfleet.planner.options import make_options
from mixfleet.planner.plan.file import plan_from_document, plan_to_document
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import Solver

pytestmark = pytest.mark.simulation_effort(0.2)

MODEL = "Qwen/Qwen3-8B"
TARGETS = {"ttft": "3s", "tpot": "80ms"}
SESSIONS = {"turns": 6, "think_time": "40s", "input_tokens": 700, "output_tokens": 20}
PAIR = "hosts: [{name: a, cards: 2x A10}]"
OFFLOADING = "hosts: [{name: a, cards: 2x A10, kv_offload: 128 GiB}]"


def plan(fleet, **flags):
    return mixfleet.plan(parse_fleet(fleet), model=MODEL, **flags)


def solved(fleet, **flags):
    options = make_options(parse_fleet(fleet), {"model": MODEL} | flags)
    return Solver(options).solve(["both"], Effort.FULL)


def printed(made):
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(plan_report(made))
    return captured.get()


def saved(folder, rows):
    path = folder / "trace.jsonl"
    names = ("timestamp_s", "input_tokens", "output_tokens", "hash_ids")
    path.write_text("\n".join(json.dumps(dict(zip(names, row, strict=False))) for row in rows))
    return path


def bursty_rows(count, seed=0):
    """Requests at 0.5 a second, in waves of about 20."""
    rng, at_s = Random(seed), 0.0
    for _ in range(count):
        at_s += rng.expovariate(1 / 36) if rng.random() < 0.05 else rng.expovariate(5)
        yield round(at_s, 3), rng.randint(200, 1800), rng.randint(5, 40)


def agent_rows(sessions, turns, seed=0):
    """Prompts of 10,000 tokens and more, each of which extends its session's last."""
    rng, rows = Random(seed), []
    for session in range(sessions):
        at_s = 30 * session + rng.uniform(0, 30)
        for turn in range(turns):
            blocks = [1000 * session + index for index in range(20 + turn)]
            rows.append((round(at_s, 3), 512 * len(blocks), 60, blocks))
            at_s += rng.uniform(20, 100)
    return sorted(rows)


def holds(made, factor, **flags):
    return mixfleet.simulate(made, rate=factor * made.predicted.requests_per_s, **flags).targets_met


@pytest.fixture(scope="module")
def bursty(tmp_path_factory):
    trace = saved(tmp_path_factory.mktemp("bursty"), bursty_rows(400))
    return plan(PAIR, trace=trace, **TARGETS), trace


@pytest.mark.slow
def test_a_replay_holds_at_the_plans_rate_and_not_far_above(bursty):
    made, trace = bursty
    assert holds(made, 1, trace=trace) and not holds(made, 1.3, trace=trace)
    assert made.solver.objective <= made.solver.bound < float("inf")
    for baseline in made.baselines.values():
        assert baseline.requests_per_s <= made.predicted.requests_per_s * 1.035


@pytest.mark.slow
@pytest.mark.simulation_effort(1)
def test_a_plan_for_steady_arrivals_promises_what_the_bursts_break(bursty):
    made, trace = bursty
    steady = plan(PAIR, trace=trace, arrivals="poisson", **TARGETS)
    assert steady.bursts is None and not holds(steady, 1, trace=trace)
    assert made.bursts.steady_requests_per_s == pytest.approx(
        steady.predicted.requests_per_s, rel=0.1
    )
    assert made.bursts.cost > 0.5


@pytest.mark.slow
def test_the_plan_says_whether_the_trace_is_held_as_recorded(bursty):
    made, trace = bursty
    assert made.bursts.holds_recorded == mixfleet.simulate(made, trace=trace).targets_met
    recorded = made.bursts.recorded_requests_per_s
    assert made.bursts.growth == pytest.approx(made.predicted.requests_per_s / recorded)
    for text in (printed(made), plan_page(made, [made.predicted])):
        assert "As recorded, at a mean of" in text and "bursts cost" in text


@pytest.mark.slow
def test_the_plan_file_replays_its_trace_without_it(bursty):
    made, trace = bursty
    alone = mixfleet.simulate(plan_from_document(json.loads(json.dumps(plan_to_document(made)))))
    replayed = mixfleet.simulate(made, trace=trace, rate=made.predicted.requests_per_s)
    assert alone.ttft_ms_p99 == pytest.approx(replayed.ttft_ms_p99)
    assert alone.ttft_ms_p99 == pytest.approx(made.predicted.ttft_ms_p99)


@pytest.mark.slow
def test_a_long_trace_holds_where_its_one_burst_is_far_from_the_start(tmp_path):
    rng = Random(0)
    rows = [(n + rng.random(), 600, 4) for n in range(5000)]
    rows += [(4000 + n / 20, 600, 4) for n in range(200)]
    trace = saved(tmp_path, sorted(rows))
    made = plan("hosts: [{cards: L40S}]", trace=trace, ttft="3s")
    assert len(made.workload.traffic) <= 3000 and "busiest stretches" in printed(made)
    assert holds(made, 1, trace=trace) and not holds(made, 1.5, trace=trace)


@pytest.mark.slow
def test_agents_hit_as_the_plan_says_and_a_prefix_hit_rate_gives_way(tmp_path):
    trace = saved(tmp_path, agent_rows(sessions=20, turns=6))
    made = plan(OFFLOADING, trace=trace, prefix_hit_rate=0.9, ttft="8s", tpot="150ms")
    run = mixfleet.simulate(made, trace=trace, rate=made.predicted.requests_per_s)
    assert run.targets_met and made.reuse.hit_rate == pytest.approx(run.prefix_hit_rate)
    assert 0.7 < made.reuse.hit_rate <= made.reuse.best_hit_rate < 0.85
    alone = mixfleet.simulate(made, input_tokens=made.reuse.miss_tokens, clients=1, requests=5)
    assert made.reuse.miss_ttft_ms == pytest.approx(alone.ttft_ms_p50, rel=0.1)
    assert "prefix_hit_rate is not used" in printed(made)


@pytest.mark.slow
def test_prefixes_that_are_always_evicted_add_nothing_to_the_rate(tmp_path):
    """Too many sessions for the cache take turns. With no targets, only capacity counts."""
    rows = [(at, 4096, 4, [100 * (at % 60) + n for n in range(8)]) for at in range(300)]
    made = plan("hosts: [{cards: A10}]", trace=saved(tmp_path, rows))
    assert made.reuse.hit_rate < 0.01 and made.reuse.best_hit_rate == pytest.approx(0.8)
    saturated = mixfleet.simulate(made, clients=16, requests=200).requests_per_s
    assert 0.85 < made.predicted.requests_per_s / saturated < 0.97


@pytest.mark.slow
def test_a_short_trace_that_a_replay_holds_is_said_to_be_held(tmp_path):
    trace = saved(tmp_path, [(at / 2, 1500, 4) for at in range(60)])
    made = plan("hosts: [{cards: A10}]", trace=trace, ttft="800ms")
    assert mixfleet.simulate(made, trace=trace).targets_met and made.bursts.holds_recorded
    assert made.bursts.growth < 0.75 and "random arrivals must hold" in printed(made)


@pytest.mark.slow
def test_rows_that_are_too_long_count_alike_with_and_without_bursts(tmp_path):
    short = list(bursty_rows(250))
    rows = sorted([*short, *((at_s, 9000, 5) for at_s, *_ in short)])
    flags = {"max_context": 4096, "ttft": "3s"}
    alone, among = (
        plan("hosts: [{cards: A10}]", trace=saved(tmp_path, each), **flags)
        for each in (short, rows)
    )
    assert among.bursts.cost == pytest.approx(alone.bursts.cost, abs=0.08)
    assert "50.0% of requests that are too long" in printed(among)


@pytest.mark.slow
@pytest.mark.simulation_effort(1)
@pytest.mark.parametrize("kv_offload", ["0 GiB", "64 GiB"])
def test_sessions_hold(kv_offload):
    made = plan(f"hosts: [{{cards: A10, kv_offload: {kv_offload}}}]", **SESSIONS, **TARGETS)
    assert all(holds(made, 1, seed=seed) for seed in (6, 7, 8))
    assert not holds(made, 1.5, seed=7, requests=1500)
    assert (
        made.reuse.host_hit_rate > 0.2 if kv_offload == "64 GiB" else not made.reuse.host_hit_rate
    )
    assert plan_from_document(plan_to_document(made)).workload == made.workload


@pytest.mark.slow
def test_host_memory_buys_what_the_advice_says(monkeypatch):
    def only_host_memory(options, every=what_if._variations):
        return (each for each in every(options) if "kv_offload" in each.name)

    monkeypatch.setattr(what_if, "_variations", only_host_memory)
    plain = plan("hosts: [{cards: A10}]", advise=True, **SESSIONS, **TARGETS)
    roomy = plan("hosts: [{cards: A10, kv_offload: 64 GiB}]", **SESSIONS, **TARGETS)
    gain = roomy.predicted.requests_per_s / plain.predicted.requests_per_s - 1
    (advised,) = plain.advice.what_ifs
    assert gain > 0.3 and advised.gain == pytest.approx(gain, abs=0.03)


def test_sessions_take_one_copy_of_the_weights_where_unique_prompts_take_two():
    slow_link = "hosts: [{count: 2, cards: A10}]\nnetwork: {bandwidth: 0.6 Gbit/s, latency: 1 ms}"
    assert len(solved(slow_link, input_tokens=2500, output_tokens=20).replicas) == 2
    assert len(solved(slow_link, **SESSIONS | {"think_time": "10s"}).replicas) == 1


def test_a_vllm_pipeline_is_cut_so_that_it_can_offload():
    fleet = "hosts: [{name: a, cards: 3x A10, kv_offload: 600 GiB}]"
    (replica,) = solved(fleet, model="Qwen/Qwen3-14B", engine="vllm", **SESSIONS).replicas
    assert len(replica.stages) == 3 and replica.host_kv_tokens > replica.limits.kv_tokens


def test_long_prompts_get_steps_that_outlast_the_tpot_target():
    flags = {"input_tokens": 20_000, "output_tokens": 600, "ttft": "6s", "tpot": "40ms"}
    placement = solved("hosts: [{cards: L40S}]", **flags)
    assert placement.columns[0].partition.round_trip_s > 0.04


@pytest.mark.slow
def test_a_prefix_hit_rate_is_called_one_common_prefix():
    made = plan("hosts: [{cards: L4}]", prefix_hit_rate=0.8, output_tokens=8)
    assert "stands for one prefix, common to all" in printed(made)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"think_time": "5s"}, "needs --turns"),
        ({"turns": 0}, "turns"),
        ({"turns": 1001}, "1,?000"),
        ({"turns": 3, "think_time": "soon"}, "duration"),
        ({"turns": 3, "prefix_hit_rate": 0.5}, "drop --prefix-hit-rate"),
        ({"turns": 100}, "last turn has 128,000 tokens"),
        ({"turns": 3, "trace": "any.csv"}, "its own sessions"),
        ({"arrivals": "trace"}, "needs --trace"),
        ({"arrivals": "bursty"}, "poisson"),
    ],
)
def test_flags_that_clash_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        make_options(parse_fleet(PAIR), {"model": MODEL} | flags)


def test_a_flag_overrules_the_defaults_that_describe_another_workload():
    def workload(defaults, **flags):
        fleet = parse_fleet(f"{PAIR}\ndefaults: {{model: {MODEL}, {defaults}}}")
        return make_options(fleet, flags).workload

    assert workload("prefix_hit_rate: 0.9", turns=3).sessions.turns == 3
    assert workload("turns: 3, think_time: 2 s", prefix_hit_rate=0.5).sessions is None
    assert workload("turns: 3, think_time: 2 s", turns=4).sessions.think_time_s == 2


def test_the_checker_holds_host_memory_to_the_fleet_and_to_the_model():
    made = plan(OFFLOADING, output_tokens=2, input_tokens=50)
    (host,), (first, *others) = made.fleet.hosts, made.replicas
    poorer = replace(made.fleet, hosts=(replace(host, kv_offload_bytes=2**30),))
    greedier = (replace(first, host_kv_tokens=2 * first.host_kv_tokens), *others)
    for edited, fault in (
        (replace(made, fleet=poorer), "more than its kv_offload"),
        (replace(made, replicas=greedier), "for KV in host memory, but needs"),
    ):
        with pytest.raises(InputError, match=fault):
            plan_from_document(plan_to_document(edited))
