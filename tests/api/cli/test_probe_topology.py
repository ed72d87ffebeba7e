"""From `nvidia-smi topo -m` to a host's links, and from those to the cards that share a stage."""

from dataclasses import replace

import pytest
from nvidia_smi import paths, probe, saved, topology

from mixfleet import plan
from mixfleet.executor.tools.probe.findings import Found, HostFindings, LinkTimes
from mixfleet.executor.tools.probe.wiring import wiring
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.solver.problem import groups_of, host_classes

CUBE = paths(
    8, "SYS", NV2=["03", "04", "12", "15", "23", "47", "56", "67"], NV1=["0123", "4567", "26", "37"]
)


def fleet_of(folder, matrix, card):
    document = probe("--from", *saved(folder, topology(matrix)), "--card", card)
    return parse_fleet(document["fleet_file"])


def test_a_switch_gives_each_card_one_budget_and_not_one_for_each_peer(tmp_path):
    (host,) = fleet_of(tmp_path, paths(8, "NV18"), "H200").hosts
    assert (host.link.kind, host.link.bandwidth_bytes_s, host.topology) == ("nvlink", 450e9, ())


def test_a_cube_mesh_is_two_fours_and_not_one_eight(tmp_path):
    (host,) = fleet_of(tmp_path, CUBE, "V100-SXM-32GB").hosts
    linked = {group.cards for group in host.topology if group.link.kind == "nvlink"}
    assert linked == {(0, 1, 2, 3), (4, 5, 6, 7), (0, 4), (1, 5), (2, 6), (3, 7)}
    assert host.link_among(range(8)).kind == "pcie"
    assert host.link_among([2, 6]).bandwidth_bytes_s == 25e9


def test_each_step_outward_on_pcie_is_slower(tmp_path):
    matrix = paths(8, "SYS", PIX=["01"], PXB=["012"], PHB=["0123"], NODE=["01234"])
    (host,) = fleet_of(tmp_path, matrix, "L40S").hosts
    rates = [host.link_among([0, other]).bandwidth_bytes_s for other in range(1, 6)]
    assert rates[0] == 31.5e9
    assert rates == sorted(set(rates), reverse=True)


@pytest.mark.parametrize(
    "matrix",
    [
        CUBE,
        paths(8, "SYS", NV12=["04", "15", "26", "37"], NODE=["0123", "4567"]),
        paths(8, "SYS", PIX=["07", "16", "25", "34"], NODE=["0257", "1346"]),
    ],
)
def test_the_solver_considers_every_linked_group_of_a_large_host(matrix, tmp_path):
    fleet = fleet_of(tmp_path, matrix, "A100-PCIe-40GB")
    (kind,) = host_classes(fleet, fleet.cards)
    stages = {
        frozenset(card.index for slot in group.slots for card in kind.cards[0][slot])
        for group in groups_of(kind, load_model("Qwen/Qwen3-32B").architecture, even=True)
    }
    assert stages >= {frozenset(group.cards) for group in fleet.hosts[0].topology}


def test_a_measurement_of_p2p_overrules_the_driver():
    times = LinkTimes(25e9, 5e-6, 1e-5, p2p=False)
    cards = (Found(name="L4"),) * 2
    host = HostFindings(name="a", source="", cards=cards, paths=paths(2, "PIX"), p2p={(0, 1): True})
    links = [
        wiring(each, [card_type("L4")] * 2)["link"].value
        for each in (host, replace(host, link_times={(0, 1): times}))
    ]
    assert [link["p2p"] for link in links] == [True, False]


def test_cards_with_like_peaks_are_counted_together_only_if_their_overheads_are_alike():
    host = "- cards: [{{type: L4, measured: {{native: {{launch_s: {}}}}}}}]\n"
    fleet = parse_fleet("hosts:\n" + "".join(map(host.format, [0.0001, 0.00011, 0.0004])))
    assert sorted(len(kind.hosts) for kind in host_classes(fleet, fleet.cards)) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("near", "far", "pairs"),
    [("NV12", "PHB", ["02", "13"]), ("PIX", "NODE", ["03", "12"]), ("NODE", "SYS", ["02", "13"])],
    ids=["nvlink", "switches", "sockets"],
)
def test_the_wiring_and_not_the_numbering_decides_the_tp_groups(near, far, pairs, tmp_path):
    fleet = fleet_of(tmp_path, paths(4, far, **{near: pairs}), "A100-PCIe-40GB")
    # One card alone cannot read its share of the weights within the target.
    load = {"tpot": "22ms", "disaggregate": "never", "output_tokens": 32}
    result = plan(fleet, model="Qwen/Qwen3-14B", engine="vllm", **load)
    stages = (stage for replica in result.replicas for stage in replica.stages)
    assert sorted("".join(sorted(rank.id[-1] for rank in s.cards)) for s in stages) == pairs
