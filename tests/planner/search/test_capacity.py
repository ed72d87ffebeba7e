import json
from dataclasses import asdict, replace
from random import Random

import pytest
from pytest import approx
from simulated_fleets import (
    NO_TARGETS,
    fleet_of,
    layout_of,
    limits,
    place,
    plan_of,
    run_of,
    split,
)

from mixfleet.common.errors import InputError
from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.search.capacity import (
    LOAD_FACTOR,
    CapacitySearch,
    rate_at_slo,
    saturated_rates,
)
from mixfleet.planner.simulator import simulate as simulation
from mixfleet.planner.simulator.arrivals import AllAtOnce, ClosedLoop
from mixfleet.planner.simulator.simulate import simulate
from mixfleet.planner.workload.workload import Slo, Workload

pytestmark = pytest.mark.slow

FLEET = fleet_of(2, cards="[L40S, A10]")
SHORT = 100_000
FIXED = Workload(100, 24)
_rng = Random(0)
_lengths = tuple((_rng.randint(10, 190), _rng.randint(2, 46)) for _ in range(500))
VARIED = Workload(*(sum(side) / 500 for side in zip(*_lengths, strict=True)), lengths=_lengths)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(simulation, "EFFORT", SHORT)


def unlike_replicas():
    return [
        place(FLEET, ["h-0/0"], limits()),
        place(FLEET, ["h-0/1", "h-1/1"], limits(batch=128, microbatches=2)),
    ]


@pytest.mark.parametrize("workload", [FIXED, VARIED, Workload(400, 2), Workload(8, 1)])
def test_the_saturated_rate_is_that_of_a_long_backlog_on_any_seed(workload):
    replica = place(FLEET, ["h-0/0", "h-1/0"], limits(batch=64, microbatches=2))
    backlog = run_of(FLEET, [replica], AllAtOnce(workload, 1500))
    for seed in range(3):
        rates = saturated_rates(layout_of(FLEET, [replica]), workload, seed)
        assert rates[replica.name] == approx(backlog.requests_per_s, rel=0.03)


def test_a_plan_holds_its_rate_on_other_seeds_and_not_much_more():
    plan = plan_of(FLEET, unlike_replicas(), VARIED)
    rate = plan.predicted.requests_per_s
    assert simulate(plan).ttft_ms_p99 == plan.predicted.ttft_ms_p99
    for seed in (1, 2):
        run = simulate(plan, requests=1500, seed=seed)
        assert run.stable
        assert run.output_tokens_per_s == approx(plan.predicted.output_tokens_per_s, rel=0.03)
    assert not simulate(plan, rate=1.25 * rate, requests=1500).stable


def test_shares_follow_the_saturated_rates():
    plan = plan_of(FLEET, unlike_replicas(), FIXED)
    saturated = saturated_rates(layout_of(FLEET, unlike_replicas()), FIXED)
    total = sum(saturated.values())
    assert [replica.share * total for replica in plan.replicas] == approx([*saturated.values()])
    assert plan.predicted.requests_per_s == approx(LOAD_FACTOR * total)


def split_replicas():
    source = place(FLEET, ["h-0/0"], limits())
    return split([source], [place(FLEET, [card], limits()) for card in ("h-0/1", "h-1/0")])


@pytest.mark.parametrize(
    ("replicas", "targets", "effort", "much_more"),
    [
        (unlike_replicas, Slo(ttft_s=0.4), SHORT, 1.5),
        (unlike_replicas, Slo(5, 0.055, percentile=90), SHORT, 1.5),
        # Its p99 hangs on a few answers of two tokens, which only a run of full length has.
        # So it rises slowly with the rate: by a quarter when that doubles.
        (split_replicas, Slo(1, 0.08), simulation.EFFORT, 2),
    ],
)
def test_a_plan_meets_its_targets_on_other_seeds_and_not_at_much_more(
    replicas, targets, effort, much_more, monkeypatch
):
    monkeypatch.setattr(simulation, "EFFORT", effort)
    plan = plan_of(FLEET, replicas(), VARIED, targets)
    assert sum(simulate(plan, seed=seed).targets_met for seed in range(1, 11)) >= 9
    rate = much_more * plan.predicted.requests_per_s
    assert not simulate(plan, rate=rate, requests=2000).targets_met


def test_no_rate_holds_a_target_that_one_request_misses():
    search = CapacitySearch(layout_of(FLEET, unlike_replicas()), FIXED, Slo(tpot_s=1e-3), guess=1)
    assert (search.estimate, search.confirmed(search.estimate)) == (0, None)


@pytest.mark.parametrize("threshold", [0.02, 0.3, 0.9, 2])
def test_the_search_finds_where_the_slo_ratio_is_one(threshold):
    found = rate_at_slo(lambda rate: (rate / threshold) ** 2, ceiling=1)
    assert found == approx(min(threshold, 1), rel=0.02)


def test_a_sample_of_a_split_fleet_scales_to_the_whole(monkeypatch):
    fleet = fleet_of(25, cards="1x L40S")
    replicas = [place(fleet, [card], limits()) for card in fleet.cards]
    layout = layout_of(fleet, split(replicas[:5], replicas[5:]))
    whole = CapacitySearch(layout, FIXED, NO_TARGETS, guess=300)
    expected = whole.confirmed(whole.estimate).simulation
    monkeypatch.setattr(simulation, "MAX_RUNNING", 40)
    sample = CapacitySearch(layout, FIXED, NO_TARGETS, guess=300)
    run = sample.at(whole.estimate).simulation
    assert 3 * run.replicas_simulated < expected.replicas_simulated
    assert sample.estimate == approx(whole.estimate, rel=0.05)
    assert run.output_tokens_per_s == approx(expected.output_tokens_per_s, rel=0.05)
    assert run.mfu == approx(expected.mfu, rel=0.05)


def test_the_only_replica_for_long_requests_caps_the_rate():
    short, long = place(FLEET, ["h-0/0"], limits(context=128)), place(FLEET, ["h-0/1"], limits())
    mixed = Workload(510, 10, lengths=((20, 10), (1000, 10)))
    alone = saturated_rates(layout_of(FLEET, [long]), Workload(1000, 10))[long.name]
    prediction = plan_of(FLEET, [short, long], mixed)
    assert prediction.predicted.requests_per_s == approx(LOAD_FACTOR * 2 * alone, rel=0.02)


@pytest.mark.parametrize("bandwidth", ["10 Gbit/s", "50 Mbit/s"])
def test_a_sample_of_a_large_fleet_scales_to_the_whole(bandwidth, monkeypatch):
    """Pairs of replicas share their NICs, and the sample has to split a pair."""
    monkeypatch.setattr(simulation, "MAX_RUNNING", 48)

    def served(hosts):
        fleet = fleet_of(hosts, bandwidth=bandwidth)
        replicas = [
            place(fleet, [f"h-{host}/{i}", f"h-{host + 1}/{i}"], limits(batch=64, microbatches=2))
            for host in range(0, hosts, 2)
            for i in (0, 1)
        ]
        run = run_of(fleet, replicas, ClosedLoop(FIXED, 16 * hosts, 300))
        return run, sum(saturated_rates(layout_of(fleet, replicas), FIXED).values())

    (pair, _), (whole, saturated) = served(2), served(400)
    assert whole.replicas_simulated == 3
    assert whole.requests_per_s == approx(200 * pair.requests_per_s, rel=0.03)
    assert whole.mfu == approx(pair.mfu, rel=0.03)
    assert saturated == approx(whole.requests_per_s, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "--rate must be"),
        ({"rate": float("nan")}, "--rate must be"),
        ({"requests": -1}, "--requests must be"),
        ({"rate": 1, "clients": 1}, "not both"),
        ({"trace": "t.csv", "input_tokens": 1}, "A trace gives the lengths"),
        ({"input_tokens": 10**6}, "longer than any replica"),
        ({"input_tokens": 10**6, "clients": 2}, "longer than any replica"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        simulate(plan_of(FLEET, unlike_replicas()[:1], Workload(8, 1)), **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_limits_and_load_give_sound_figures(seed):
    rng = Random(seed)
    cards = rng.sample(sorted(FLEET.cards), 4)
    cut = rng.randint(1, 3)
    replicas = [
        place(
            FLEET,
            some,
            limits(
                sequences=rng.choice([1, 3, 40]),
                batch=rng.choice([4, 32, 2048]),
                context=rng.choice([64, 4096]),
                kv=rng.choice([64, 160, 65536]),
                microbatches=rng.randint(1, 4),
            ),
        )
        for some in (cards[:cut], cards[cut:])
    ]
    if seed % 3 == 0:
        replicas[1] = replace(replicas[1], speculation=Speculation("ngram", 2, 0.8))
    if seed % 2:
        replicas = split(replicas[:1], replicas[1:])
    lengths = ((1, 1), *((rng.choice([1, 16, 90]), rng.choice([1, 2, 12])) for _ in range(3)))
    means = (sum(side) / 4 for side in zip(*lengths, strict=True))
    plan = plan_of(FLEET, replicas, Workload(*means, rng.choice([0, 0.5, 1]), lengths=lengths))
    for load in ({}, {"clients": rng.choice([1, 50])}, {"rate": rng.choice([1e-3, 1e6])}):
        run = simulate(plan, requests=rng.choice([5, 40]), seed=seed, **load)
        json.dumps(asdict(run), allow_nan=False)
        assert run.requests_per_s > 0
        assert 0 < run.ttft_ms_p50 <= run.ttft_ms_p99
        assert 0 < run.mfu < 1
