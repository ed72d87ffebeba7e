"""The simulator against cases whose answers can be worked out by hand."""

from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
from pytest import approx
from simulated_fleets import ENGINE, MODEL, fleet_of, limits, place, run_of, split

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.simulator.arrivals import (
    AllAtOnce,
    ClosedLoop,
    Poisson,
    TraceReplay,
    draw_requests,
)
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import Slo, Workload

FLEET = fleet_of(2)


def run(replicas, load, fleet=FLEET, **options):
    return run_of(fleet, replicas, load, **options)


def cost_of(replica, fleet=FLEET):
    return ReplicaCost(fleet, MODEL.architecture, ENGINE, replica)


def prefill(tokens):
    return StepSize(0, 0, tokens, tokens * (tokens + 1) / 2, 1)


def decode(context, requests=1):
    return StepSize(requests, requests * context, 0, 0, requests)


def round_trip_s(cost, batch):
    hops_s = sum(
        hop.route.latency_s + batch.tokens * hop.wire_bytes_per_token / hop.route.bandwidth_bytes_s
        for hop in cost.hops
    )
    return sum(stage.step_s(batch) for stage in cost.stages) + hops_s + cost.return_s


def trace(*requests):
    return Trace("trace", tuple(TraceRequest(*request) for request in requests), timed=True)


def test_one_request_takes_the_sum_of_its_stages_and_hops():
    replica = place(FLEET, ["h-0/0", "h-0/1", "h-1/0"], limits(microbatches=3))
    cost, batches = cost_of(replica), [prefill(300), *map(decode, range(301, 320))]
    steps_s = [round_trip_s(cost, batch) for batch in batches]
    result = run([replica], AllAtOnce(Workload(300, 20), 1))

    assert result.ttft_ms_p50 == approx(1e3 * steps_s[0])
    assert result.tpot_ms_p50 == approx(1e3 * fmean(steps_s[1:]), rel=1e-4)
    assert result.itl_ms_p99 == approx(1e3 * steps_s[-1], rel=1e-4)
    assert result.tokens_per_gpu_s == approx(20 / sum(steps_s) / 4, rel=1e-4)
    first_s = sum(map(cost.stages[0].step_s, batches))
    assert result.card_busy["h-0/0"] == approx(first_s / sum(steps_s), rel=1e-4)
    card = FLEET.cards["h-0/0"].type
    flops = sum(stage.flops(batch) for stage in cost.stages for batch in batches)
    assert result.mfu == approx(flops / sum(steps_s) / (4 * card.bf16_flops), rel=1e-4)
    read = sum(stage.bytes_read(batch) for stage in cost.stages for batch in batches)
    assert result.mbu == approx(read / sum(steps_s) / (4 * card.bandwidth_bytes_s), rel=1e-4)


def test_one_request_at_a_time_is_an_md1_queue():
    replica = place(FLEET, ["h-0/0"], limits(sequences=1))
    service_s, load = round_trip_s(cost_of(replica), prefill(8)), 0.6
    result = run([replica], Poisson(Workload(8, 1), load / service_s, 8000))
    assert result.ttft_ms_mean == approx(1e3 * service_s * (1 + load / (2 - 2 * load)), rel=0.05)
    assert result.card_busy["h-0/0"] == approx(load, rel=0.02)
    assert result.stable


def test_overload_is_flagged_and_serves_the_capacity():
    replica = place(FLEET, ["h-0/0"], limits(sequences=1))
    capacity = 1 / round_trip_s(cost_of(replica), prefill(8))
    result = run([replica], Poisson(Workload(8, 1), 1.2 * capacity, 1000))
    assert not result.stable
    assert result.requests_per_s == approx(capacity, rel=0.01)


@pytest.mark.parametrize("microbatches", [1, 2, 4, 8])
def test_a_pipeline_decodes_its_requests_once_a_round_trip(microbatches):
    cards = ["h-0/0", "h-0/1", "h-1/0", "h-1/1"]
    replica = place(FLEET, cards, limits(microbatches=microbatches))
    cost, batch = cost_of(replica), decode(150, 16 // microbatches)
    slowest_s = max(stage.step_s(batch) for stage in cost.stages)
    expected = 16 / max(round_trip_s(cost, batch), microbatches * slowest_s)
    result = run([replica], AllAtOnce(Workload(1, 300), 16))
    assert result.output_tokens_per_s == approx(expected, rel=0.02)


def test_two_replicas_share_a_saturated_nic():
    fleet = fleet_of(2, bandwidth="20 Mbit/s")
    replicas = [place(fleet, [f"h-0/{i}", f"h-1/{i}"], limits(microbatches=2)) for i in (0, 1)]
    request_bytes = (100 + 9) * cost_of(replicas[0], fleet).hops[0].wire_bytes_per_token
    result = run(replicas, AllAtOnce(Workload(100, 10), 200), fleet)
    assert result.requests_per_s == approx(20e6 / 8 / request_bytes, rel=0.01)
    assert result.link_busy == approx({"h-0 out": 1, "h-1 in": 1}, abs=0.01)


@pytest.mark.parametrize(("second", "budgets"), [(["a-1/0", "b-1/0"], 1), (["b-1/0", "a-1/0"], 2)])
def test_a_zone_link_has_one_budget_each_way(second, budgets):
    fleet = parse_fleet(
        "hosts:\n- {name: a, count: 2, cards: 1x L40S}\n"
        "- {name: b, count: 2, cards: 1x L40S, zone: b}\n"
        "links: [{between: [default, b], bandwidth: 20 Mbit/s, latency: 1 ms}]"
    )
    replicas = [place(fleet, c, limits(microbatches=2)) for c in (["a-0/0", "b-0/0"], second)]
    request_bytes = (100 + 9) * cost_of(replicas[0], fleet).hops[0].wire_bytes_per_token
    result = run(replicas, AllAtOnce(Workload(100, 10), 200), fleet)
    assert result.requests_per_s == approx(budgets * 20e6 / 8 / request_bytes, rel=0.02)


KV_TOKEN_BYTES = 36 * 2 * 8 * 128 * 2


def kv_transfer_s(replica, tokens, bandwidth_bytes_s):
    return tokens * KV_TOKEN_BYTES / cost_of(replica).stages[0].link_efficiency / bandwidth_bytes_s


def test_a_kv_transfer_delays_the_second_token_by_its_last_chunk_only():
    source, target = (place(FLEET, [card], limits(batch=1000)) for card in ("h-0/0", "h-1/0"))
    fleet = fleet_of(2, bandwidth="100 Gbit/s")
    result = run(split([source], [target]), AllAtOnce(Workload(3000, 2), 1), fleet)
    gap_s = kv_transfer_s(target, 1000, 100e9 / 8) + 1e-3
    assert result.tpot_ms_p50 == approx(
        1e3 * (gap_s + round_trip_s(cost_of(target), decode(3001))), rel=1e-3
    )


@pytest.mark.parametrize(
    ("source", "target", "crossing"),
    [(["h-0/0"], ["h-1/0"], 1), (["h-0/0"], ["h-0/1", "h-1/0"], 1 / 2), (["h-0/0"], ["h-0/1"], 0)],
)
def test_only_the_layers_that_change_host_load_the_nic(source, target, crossing):
    fleet = fleet_of(2, bandwidth="100 Mbit/s")
    replicas = split([place(fleet, source, limits())], [place(fleet, target, limits())])
    result = run(replicas, AllAtOnce(Workload(100, 2), 100), fleet)
    if crossing:
        each_s = crossing * kv_transfer_s(replicas[1], 100, 100e6 / 8)
        assert result.requests_per_s == approx(1 / each_s, rel=0.02)
        assert result.link_busy["h-0 out"] == approx(1, abs=0.02)
    else:
        assert not result.link_busy


def test_a_full_decode_replica_holds_up_its_prefill_replica():
    source, target = place(FLEET, ["h-0/0"], limits()), place(FLEET, ["h-0/1"], limits(sequences=2))
    result = run(split([source], [target]), AllAtOnce(Workload(16, 201), 60))
    step_s = round_trip_s(cost_of(target), decode(116, 2))
    assert result.requests_per_s == approx(2 / (200 * step_s), rel=0.02)
    assert result.ttft_ms_p99 > 0.5 * 1e3 * result.measured_s


@pytest.mark.parametrize("draft", [None, MODEL.architecture])
def test_speculation_gains_the_accepted_drafts_unless_it_would_lose(draft):
    speculation = Speculation("a model as large" if draft else "ngram", 3, 0.7)
    plain = place(FLEET, ["h-0/0"], limits())
    sample = FleetSample(
        FLEET, MODEL.architecture, ENGINE, [replace(plain, speculation=speculation)], draft
    )
    load = AllAtOnce(Workload(1, 2000), 2)
    gain = (
        simulate_sample(sample, load, 0, Slo()).requests_per_s / run([plain], load).requests_per_s
    )
    cost = cost_of(plain)
    expected = speculation.tokens_per_step * cost.decode_s(2, 0) / cost.decode_s(2, 3)
    assert gain == approx(1 if draft else expected, rel=0.04)


def test_closed_loop_clients_obey_littles_law():
    replica = place(FLEET, ["h-0/0"], limits())
    result = run([replica], ClosedLoop(Workload(200, 30), clients=24, requests=300))
    latency_s = (result.ttft_ms_mean + 29 * result.tpot_ms_mean) / 1e3
    assert result.requests_per_s * latency_s == approx(24, rel=0.02)


def test_a_short_run_is_not_diluted_by_ramp_up_or_drain():
    replica = place(FLEET, ["h-0/0"], limits(sequences=64))
    short, long = (run([replica], ClosedLoop(Workload(100, 100), 64, n)) for n in (64, 640))
    assert short.output_tokens_per_s == approx(long.output_tokens_per_s, rel=0.02)


def test_preempted_work_is_not_useful_work():
    def useful(kv):
        result = run([place(FLEET, ["h-0/0"], limits(kv=kv))], AllAtOnce(Workload(20, 200), 16))
        return result.preemptions, result.mfu * result.measured_s

    (none, roomy), (some, tight) = useful(65536), useful(1024)
    assert none == 0 < some
    assert tight == approx(roomy, rel=1e-3)


def test_a_prefix_hit_rate_comes_from_pages_really_shared():
    replica = place(FLEET, ["h-0/0"], limits())
    cold, warm = (run([replica], ClosedLoop(Workload(512, 2, hit), 1, 20)) for hit in (0, 0.75))
    assert (cold.prefix_hit_rate, warm.prefix_hit_rate) == (0, 0.75)
    rest = StepSize(0, 0, 128, 128 * (384 + 64.5), 1)
    assert warm.ttft_ms_p50 == approx(1e3 * round_trip_s(cost_of(replica), rest))


def test_a_conversation_returns_to_the_replica_that_holds_its_blocks():
    replicas = [place(FLEET, [card], limits()) for card in FLEET.cards]
    turns = trace((1000, 2, 0, ("a", "b")), (900, 2, 5, ("x", "y")), (1100, 2, 9, ("a", "c", "d")))
    assert run(replicas, TraceReplay(turns)).prefix_hit_rate == 512 / 3000


def test_a_replay_rescales_rejects_and_counts_goodput():
    replica = place(FLEET, ["h-0/0"], limits(batch=4096))
    requests = trace((10, 1, 0), (5000, 1, 10), (3000, 1, 20), (10, 1, 40))
    service_s = round_trip_s(cost_of(replica), prefill(10))
    assert run([replica], TraceReplay(requests)).measured_s == approx(40 + service_s)
    result = run([replica], TraceReplay(requests, rate=0.5), targets=Slo(ttft_s=2 * service_s))
    assert result.measured_s == approx(8 + service_s)
    assert (result.requests, result.rejected, result.offered_requests_per_s) == (4, 1, 0.5)
    assert result.goodput_requests_per_s == approx(2 / result.measured_s)


def test_a_trace_without_times_needs_a_rate():
    replica = place(FLEET, ["h-0/0"], limits())
    lengths = replace(trace(*[(10, 1)] * 50), timed=False)
    with pytest.raises(InputError, match="no time stamps"):
        run([replica], TraceReplay(lengths))
    assert run([replica], TraceReplay(lengths, rate=2)).requests_per_s == approx(2, rel=0.01)


def test_a_seed_decides_the_result():
    replicas = [place(FLEET, [card], limits()) for card in FLEET.cards]
    load = Poisson(Workload(55, 10, lengths=((10, 15), (100, 5))), 50, 100)
    assert run(replicas, load, seed=1) == run(replicas, load, seed=1) != run(replicas, load, seed=2)


def test_drawn_lengths_keep_both_means():
    rng = Random(0)
    lengths = [(rng.randint(1, 4000), int(rng.expovariate(1 / 200)) + 1) for _ in range(2000)]
    for seed in range(5):
        drawn = draw_requests(Workload(lengths=tuple(lengths)), 300, Random(seed))
        for side, name in enumerate(("input_tokens", "output_tokens")):
            mean = fmean(pair[side] for pair in lengths)
            assert fmean(getattr(request, name) for request in drawn) == approx(mean, rel=0.025)
