"""What the probe makes of timings. These are made up, so that the right figures are known."""

import socket
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from nvidia_smi import paths

from mixfleet.common.threads import in_background
from mixfleet.executor.launch.local import free_port
from mixfleet.executor.tools.probe import links as link_timing
from mixfleet.executor.tools.probe.findings import CardTimes, Found, HostFindings, LinkTimes
from mixfleet.executor.tools.probe.fit import formats_of, pooled, timed_steps, trials_for
from mixfleet.executor.tools.probe.links import dial, listen, rounds, with_nics
from mixfleet.executor.tools.probe.timing import card as rates
from mixfleet.executor.tools.probe.write import add_hosts, open_fleet
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.calibration.steps import TimedStep, predict_steps
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.sources import load_model

L40S = card_type("L40S")


def steps_on(card):
    steps = timed_steps(card.device, [0] * len(trials_for(card.device)))
    return tuple(predict_steps(card, steps).tolist())


def l40s_times(pace=1):
    flops = (("fp16", 0.8 * pace * L40S.fp16_flops), ("bf16", 0.8 * pace * L40S.bf16_flops))
    return CardTimes(steps_on(L40S), 0.88 * pace * L40S.bandwidth_bytes_s, flops)


def findings(card, *times, name="box", **more):
    cards = (card,) * len(times)
    return HostFindings(
        name=name, source="", cards=cards, card_times=dict(enumerate(times)), **more
    )


def written(*hosts):
    fleet = open_fleet(None)
    warnings = add_hosts(fleet, pooled(hosts), replacing=False)
    return parse_fleet(fleet.text), warnings


@pytest.mark.slow
def test_a_cpu_fitted_to_the_trials_predicts_a_real_model_despite_a_disturbed_step():
    constants = {"layer_overhead_s": 1e-4, "tile_tokens": 6, "roofline_sharpness": 3}
    constants |= {"int8_weight_efficiency": 0.9, "int8_matmul_efficiency": 0.6}
    truth = replace(
        card_type("cpu"),
        bandwidth_bytes_s=7e9,
        fp32_flops=25e9,
        native_speed=tuple(constants.items()),
    )
    steps_s = list(steps_on(truth))
    steps_s[8] *= 2
    cpu = Found(name="cpu", device="cpu", threads=1)
    fleet, warnings = written(findings(cpu, CardTimes(tuple(steps_s))))
    model = load_model("meta-llama/Llama-3.2-1B").architecture
    unseen = [
        TimedStep(model, formats_of("fp32", weights), batch, 0)
        for weights in ("fp32", "int8")
        for batch in (
            StepSize(1, 900, 0, 0, 1),
            StepSize(24, 9000, 0, 0, 24),
            StepSize(0, 0, 400, 8e4, 1),
        )
    ]
    true_s = predict_steps(truth, unseen)
    assert true_s[3] < 0.7 * true_s[0]  # the head stays in fp32
    assert predict_steps(fleet.cards["box/0"].type, unseen) == pytest.approx(true_s, rel=0.1)
    assert not warnings


@pytest.mark.slow
def test_a_healthy_gpu_keeps_its_peaks_and_a_throttled_one_loses_them():
    fleet, _ = written(findings(Found(name="NVIDIA L40S"), l40s_times(), l40s_times(pace=0.5)))
    healthy, throttled = (card.type for card in fleet.cards.values())
    for figure in ("bandwidth_bytes_s", "bf16_flops", "fp8_flops"):
        assert getattr(healthy, figure) == pytest.approx(getattr(L40S, figure), rel=0.001)
        assert 0.45 < getattr(throttled, figure) / getattr(L40S, figure) < 0.6


@pytest.mark.slow
def test_a_slow_host_changes_the_native_engines_overheads_and_no_other_engines():
    slow = replace(L40S, native_speed=(("launch_s", 5e-4), ("step_overhead_s", 4e-3)))
    times = replace(l40s_times(), steps_s=steps_on(slow))
    card = written(findings(Found(name="NVIDIA L40S"), times))[0].cards["box/0"].type
    assert steps_on(card) == pytest.approx(times.steps_s, rel=0.05)
    assert load_engine("vllm").speed(card) == load_engine("vllm").gpu


@pytest.mark.slow
def test_a_card_with_no_profile_is_described_by_what_it_reached():
    times = replace(
        l40s_times(), steps_s=tuple(s * 3 ** (i % 3) for i, s in enumerate(steps_on(L40S)))
    )
    fleet, (warning,) = written(findings(Found(name="Z9", device="npu", usable_bytes=2**34), times))
    card = fleet.cards["box/0"].type
    assert (card.name, card.device, card.memory_bytes, card.fp8_flops) == ("Z9", "npu", 2**34, None)
    assert 1 <= card.bandwidth_bytes_s / times.bandwidth_bytes_s < 1.3
    assert "fit the cost model poorly" in warning


def test_noise_does_not_set_like_cards_apart():
    card, paces = Found(name="NVIDIA L40S"), (0.7, 0.72, 0.5)
    hosts = pooled([findings(card, l40s_times(pace)) for pace in paces])
    one, other, slow = (host.card_times[0] for host in hosts)
    assert one == other != slow


def test_a_link_that_falls_short_of_its_rating_is_written_as_measured():
    def timed(bytes_s):
        return LinkTimes(bytes_s, 4e-6, 2e-5)

    links = dict.fromkeys(combinations(range(4), 2), timed(20e9)) | {(0, 1): timed(280e9)}
    host = HostFindings(
        name="box",
        source="",
        cards=(Found(name="NVIDIA A100-PCIE-40GB"),) * 4,
        paths=paths(4, "PHB", NV12=["01", "23"]),
        link_times=links,
    )
    (host,) = written(host)[0].hosts
    assert host.link_among([0, 1]).bandwidth_bytes_s == 300e9
    assert host.link_among([2, 3]).bandwidth_bytes_s < 30e9  # a bridge that carries nothing


def test_a_nic_is_its_best_pair_and_narrow_or_broken_pairs_are_named():
    fast, narrow = LinkTimes(1.2e9, 1e-4), LinkTimes(1e7, 5e-3)
    outcomes = dict.fromkeys(combinations(range(4), 2), narrow) | {(0, 1): fast, (2, 3): fast}
    hosts = [HostFindings(name=name, source="", cards=(Found(name="L4"),)) for name in "abcd"]
    fleet, warnings = written(*with_nics(hosts, outcomes | {(0, 3): "timed out"}))
    assert {(h.nic.bandwidth_bytes_s, h.nic.latency_s) for h in fleet.hosts} == {(1.2e9, 1e-4)}
    assert warnings[0].startswith("a: it reaches c at only 80 Mbit/s")
    assert warnings[1].startswith("a: its link to d failed: timed out")


@pytest.mark.parametrize(("bytes_s", "latency_s"), [(1e6, 1e-4), (1.25e8, 0.04), (3e11, 3e-6)])
def test_bandwidth_is_told_from_latency(bytes_s, latency_s, monkeypatch):
    elapsed_s = []
    monkeypatch.setattr(link_timing, "perf_counter", lambda: sum(elapsed_s))
    times = link_timing.time_link(lambda size: elapsed_s.append(2 * latency_s + size / bytes_s))
    assert (times.bandwidth_bytes_s, times.latency_s) == pytest.approx((bytes_s, latency_s), 0.05)


def test_the_network_test_answers_only_the_caller_with_the_secret(monkeypatch):
    monkeypatch.setattr(link_timing, "MOST_BYTES", 2**22)
    address = ("127.0.0.1", free_port("127.0.0.1"))
    listening = in_background(lambda: listen(address, b"right", 60))
    assert isinstance(dial(address, b"wrong", 60), str)
    assert isinstance(dial(address, b"right", 60), LinkTimes)
    listening.result(60)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "refused" in dial(closed.getsockname(), b"right", 0.05)


@pytest.mark.parametrize("count", range(1, 10))
def test_every_pair_meets_once_and_nobody_twice_in_a_round(count):
    schedule = rounds(count)
    assert sorted(pair for each in schedule for pair in each) == [*combinations(range(count), 2)]
    assert all(len({end for pair in each for end in pair}) == 2 * len(each) for each in schedule)


@pytest.mark.slow
def test_an_accelerators_rates_count_its_bytes_and_operations(monkeypatch):
    calls = []
    monkeypatch.setattr(rates, "perf_counter", lambda: 0.1 * len(calls))
    monkeypatch.setattr(rates, "linear", lambda rows, matrix: calls.append(rows @ matrix.T))
    device = torch.device("cpu")
    assert rates.stream_bytes_s(device, 2**16, 64) == pytest.approx(2**16 / 0.1)
    flops = dict.fromkeys(["fp32", "fp16", "bf16"], 2 * 16**3 / 0.1)
    assert rates.matmul_flops(device, 16) == pytest.approx(flops)
