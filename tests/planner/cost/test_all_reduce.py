"""Figures called measured are those of the sources that docs/accuracy.md credits."""

from dataclasses import replace
from random import Random

import pytest

import mixfleet
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet import Link
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.cost.stage import all_reduce_s
from mixfleet.planner.solver.problem import host_classes

VLLM = load_engine("vllm")
PAIRS = "[{cards: [0, 1], link: nvlink}, {cards: [2, 3], link: nvlink}]"
BRIDGED = f"hosts: [{{name: h, cards: 5x A100-PCIe-80GB, link: pcie4, topology: {PAIRS}}}]"


def reduce_s(link, ranks, size=2**25, card="L40S"):
    message_s, byte_s = all_reduce_s(VLLM.gpu, link, [card_type(card)] * ranks)
    return message_s + size * byte_s


def test_an_all_reduce_is_never_faster_than_its_wire_and_p2p_and_bridges_only_help():
    rng = Random(0)
    for _ in range(200):
        link = Link("pcie", 2 ** rng.uniform(29, 36), 5e-6)
        ranks, size = rng.choice([2, 3, 4, 8]), 2 ** rng.uniform(10, 27)
        direct, unknown, copied = (
            reduce_s(replace(link, p2p=p2p), ranks, size) for p2p in (True, None, False)
        )
        assert size / link.bandwidth_bytes_s < direct < unknown < copied
        assert reduce_s(replace(link, bandwidth_bytes_s=2**28), ranks, size) > unknown
        if ranks > 2:
            bridged = replace(link, p2p=False, nvlink_islands=(ranks + 1) // 2)
            assert reduce_s(bridged, ranks, size) < copied


@pytest.mark.parametrize(("ranks", "measured_ms"), [(2, 1.78), (4, 13.6), (8, 30.1)])
def test_l40s_over_pcie_take_their_measured_time(ranks, measured_ms):
    seconds = reduce_s(Link("pcie", 31.5e9, 5e-6, p2p=True), ranks)
    assert 1e3 * seconds == pytest.approx(measured_ms, rel=0.25)


def test_a_host_knows_which_of_its_cards_bridges_join():
    (host,) = parse_fleet(BRIDGED).hosts
    islands = {(0, 1): None, (1, 2): None, (0, 2, 4): None, (0, 1, 2): 2, (0, 1, 2, 3, 4): 3}
    assert {cards: host.link_among(cards).nvlink_islands for cards in islands} == islands
    assert reduce_s(host.link_among(range(4)), 4) == pytest.approx(2.16e-3, rel=0.2)  # measured


def test_two_bridged_pairs_reach_a_first_token_in_the_measured_time(hybrid):
    def ttft_ms(link):
        flags = {"card": "A100-PCIe-80GB", "tp": 4, "concurrency": 1, "input_tokens": 8192}
        return mixfleet.estimate(model=hybrid, engine="vllm", link=link, **flags).ttft_ms

    assert ttft_ms("nvlink-pairs") == pytest.approx(1357, rel=0.15)
    assert ttft_ms("pcie4") > 2 * ttft_ms("nvlink-pairs")


@pytest.mark.parametrize("p2p", [None, False])
def test_two_rtx_pro_6000_nearly_tie_at_tp2_and_pp2(p2p):
    flags = {"card": "RTX-PRO-6000-Server", "engine": "vllm", "concurrency": 32, "p2p": p2p}
    tensor, pipeline = (
        mixfleet.estimate(model="Qwen/Qwen3-32B", **flags, **layout).output_tokens_per_s
        for layout in ({"tp": 2}, {"pp": 2})
    )
    assert tensor / pipeline == pytest.approx(496.6 / 487.6, rel=0.15)


def test_a_t4_does_not_join_a_4090_to_cut_latency(tmp_path):
    (tmp_path / "fleet.yaml").write_text("hosts: [{name: box, cards: [RTX-4090, T4], link: pcie4}]")
    flags = {"objective": "latency", "engine": "native", "input_tokens": 128}
    plan = mixfleet.plan(tmp_path / "fleet.yaml", model="Qwen/Qwen3-8B", **flags)
    assert [rank.id for replica in plan.replicas for rank in replica.ranks] == ["box/0"]


def test_the_solver_sees_the_bridges_that_the_simulator_does():
    fleet = parse_fleet(BRIDGED)
    (host_class,) = host_classes(fleet, fleet.cards)
    slots = [slot for slot, count in enumerate(host_class.counts) for _ in range(count)]
    assert host_class.link_among(slots) == fleet.hosts[0].link_among(range(5))
