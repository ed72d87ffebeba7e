import json
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet import Link, PinnedStage
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, load_fleet, parse_fleet
from mixfleet.hardware_profiles.fleet_file.schema import LimitsEntry
from mixfleet.planner.plan.placement import Limits

EXAMPLES = Path(__file__).parents[3] / "examples"


def only_host(entry):
    (host,) = parse_fleet(f"hosts:\n- {entry}").hosts
    return host


def test_everything():
    fleet = load_fleet(EXAMPLES / "everything.yaml")
    hosts = fleet.hosts_by_name
    assert list(hosts) == ["a100", "bridged", "npu", "old-0", "old-1", "probed", "laptop"]
    assert (hosts["a100"].address, hosts["a100"].interface) == ("gpu01.example.com", "eth1")
    assert hosts["bridged"].link_among([2, 3]).kind == "nvlink"
    assert hosts["bridged"].link_among([1, 2]).kind == "pcie"
    assert hosts["old-1"].nic == Link("network", 125e6, 0.2e-3)
    assert fleet.zone_link("lab", "default") == Link("network", 125e6, 5e-3)
    modded, npu, probed = (fleet.cards[id] for id in ("old-1/1", "npu/1", "probed/0"))
    assert (modded.type.name, modded.price_per_hour) == ("RTX-4090", 0.35)
    assert modded.free_bytes == 46 * 2**30
    assert (npu.type.name, npu.type.device, npu.type.int8_flops) == ("My NPU", "npu", 600e12)
    assert (probed.type.bf16_flops, probed.type.fp8_flops) == (340e12, 733e12)
    assert probed.type.bandwidth_bytes_s == 850e9
    (pin,) = fleet.pins
    assert pin.stages == (PinnedStage(("a100/0", "a100/1"), 48), PinnedStage(("old-0/1",), 16))
    assert pin.limits == {"max_sequences": 32}
    path, line = pin.origin.rsplit(":", 1)
    assert "- role: both" in Path(path).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    "cards",
    [
        "[A10, A10, L4]",
        '["2x A10", L4]',
        "[2 x a10, nvidia l4]",
        "[2\u00d7 A10, \u201cL4\u201d]",
        "[2xA10, 1X L4]",
        "[A10 x2, L4]",
        "[2 A10, L4]",
        "2x A10, L4",
        "2x A10 + 1x L4",
        "[{type: 2x A10}, {TYPE: L4}]",
        "[{type: A10, count: 2}, L4]",
    ],
)
def test_ways_to_list_cards(cards):
    host = only_host(f"cards: {cards}")
    assert [card.type.name for card in host.cards] == ["A10", "A10", "L4"]
    assert [card.id for card in host.cards] == ["host0/0", "host0/1", "host0/2"]


@pytest.mark.parametrize(
    ("cards", "names"),
    [("4090 x2", ["RTX-4090"] * 2), ("2x4090", ["RTX-4090"] * 2), ("7900 XTX", ["RX-7900-XTX"])],
)
def test_a_model_number_is_not_a_count(cards, names):
    assert [card.type.name for card in only_host(f"cards: {cards}").cards] == names


def test_a_mig_slice_has_its_share_of_the_cards_speed_unless_it_was_measured():
    whole = card_type("H100-SXM")

    def fleet_with(keys):
        return parse_fleet(f"hosts: [{{name: a, cards: [{{type: H100, mig: true, {keys}}}]}}]")

    quarter = fleet_with(f"memory: {whole.memory_bytes // 4} B")
    sliced = quarter.cards["a/0"].type
    assert sliced.bandwidth_bytes_s == pytest.approx(whole.bandwidth_bytes_s / 4)
    assert sliced.bf16_flops == pytest.approx(whole.bf16_flops / 4)
    assert "MIG slices of a: assumed 25% of the card's speed" in quarter.assumptions[0]
    assert fleet_from_document(fleet_to_document(quarter)) == quarter
    assert "assumed the whole card's speed" in fleet_with("price: 1").assumptions[0]
    measured = fleet_with("memory: 20 GiB, measured: {bandwidth: 700 GB/s}")
    assert (measured.cards["a/0"].type.bandwidth_bytes_s, measured.assumptions) == (700e9, ())


def test_a_card_that_is_sold_in_two_sizes_says_which_was_assumed():
    (assumed,) = parse_fleet("hosts: [{cards: RTX 4060 Ti}]").assumptions
    assert "assumed 15.6 GiB, but smaller boards" in assumed
    assert not parse_fleet("hosts: [{cards: {type: RTX 4060 Ti, memory: 7.6 GiB}}]").assumptions


@pytest.mark.parametrize("name", ["no", "007", "1e3", "1.10", "12:30", "2025-01-01"])
def test_names_stay_as_typed(name):
    assert only_host(f"name: {name}\n  cards: L4").name == name


def test_anchors_and_merges():
    fleet = parse_fleet(
        """
        x-base: &base {cards: 2x L4, zone: east, link: pcie3}
        x-fast: &fast {link: pcie5}
        hosts:
          - {name: a, zone: west, <<: *base}
          - {<<: [*fast, *base], name: b}
        """
    )
    assert [(h.zone, h.link.bandwidth_bytes_s) for h in fleet.hosts] == [
        ("west", 15.75e9),
        ("east", 63e9),
    ]


def test_own_types_come_before_built_in_ones():
    fleet = parse_fleet(
        "card_types: {L4: {memory: 1 GiB, bandwidth: 1 GB/s, tflops: {fp16: 1}}}\n"
        "hosts: [{cards: 2x l4}]"
    )
    card = fleet.cards["host0/1"].type
    assert (card.memory_bytes, card.device, card.bf16_flops) == (2**30, "cuda", None)


def test_own_types_may_differ_by_brand_alone():
    types = {
        name: {"memory": "1 GiB", "bandwidth": "1 GB/s", "tflops": {"fp16": 1}}
        for name in ("amd-npu", "huawei-npu")
    }
    fleet = fleet_from_document({"card_types": types, "hosts": {"cards": "Huawei NPU"}})
    assert fleet.cards["host0/0"].type.name == "huawei-npu"


def test_cpu_threads():
    host = only_host(
        "cards: [cpu, {type: cpu, cores: 2-3}, {type: cpu, cores: [0, 1], threads: 1}]"
    )
    assert [(card.threads, card.cores) for card in host.cards] == [
        (1, ()),
        (2, (2, 3)),
        (1, (0, 1)),
    ]
    speeds = [card.type.fp32_flops / card_type("cpu").fp32_flops for card in host.cards]
    assert speeds == pytest.approx([1, 275 / 140, 1], rel=0.001)


@pytest.mark.parametrize(
    ("cards", "bandwidth"),
    [("[H100, T4]", 15.75e9), ("[H100, cpu]", 63e9), ("2x A100-SXM-40GB", 31.5e9), ("2x cpu", 2e9)],
)
def test_default_link(cards, bandwidth):
    assert only_host(f"cards: {cards}").link.bandwidth_bytes_s == bandwidth


def test_assumptions_are_folded():
    hosts = [{"name": name, "count": 9, "cards": "2x L4"} for name in "abcde"]
    fleet = fleet_from_document({"hosts": [*hosts, {"name": "f", "cards": "cpu", "zone": "lab"}]})
    assert fleet.assumptions == (
        "No link is given for a, b, c and 2 more: assumed pcie4.",
        "No memory is given for CPU cards of f: assumed 2 GiB.",
        "No network is given: assumed 10 Gbit/s and 200 us.",
        "Zones with no link between them are limited only by their hosts' NICs.",
    )


def test_only_defaults_that_matter_are_stated():
    assert parse_fleet("hosts: [{cards: L4}]").assumptions == ()
    assert load_fleet(EXAMPLES / "three-sites.yaml").assumptions == (
        "No p2p (peer-to-peer access) is given for lab-3090: assumed that GeForce or unlike cards "
        "exchange data through the host's memory, which is slower.",
    )
    fleet = parse_fleet("network: 25GbE\nhosts: [{cards: L4, count: 2}]")
    assert fleet.assumptions == ("No network latency is given: assumed 200 us.",)


def test_defaults_are_parsed_and_paths_resolved(tmp_path):
    (tmp_path / "requests.csv").touch()
    (tmp_path / "vllm").mkdir()
    (tmp_path / "fleet.yaml").write_text(
        "hosts: [{cards: L4}]\n"
        "defaults:\n"
        "  model: Qwen/Qwen3-32B\n"
        "  trace: requests.csv\n"
        "  Max-Context: 32,768\n"
        "  tpot: 100ms\n"
        "  weights: BF16, w8a8\n"
        "  kv: [fp8]\n"
        "  prefix-hit-rate: 0\n"
        "  advise: no\n"
        "  engine: vllm\n"
        "  rate:\n"
    )
    fleet = load_fleet(tmp_path / "fleet.yaml")
    assert fleet.defaults == {
        "model": "Qwen/Qwen3-32B",
        "trace": str(tmp_path / "requests.csv"),
        "max_context": 32768,
        "tpot": 0.1,
        "weights": ("bf16", "w8a8"),
        "kv": ("fp8",),
        "prefix_hit_rate": 0,
        "advise": False,
        "engine": "vllm",
    }
    assert fleet_from_document(fleet_to_document(fleet)) == fleet


def test_pins_know_the_planners_limits():
    assert {field.name for field in fields(LimitsEntry)} == {field.name for field in fields(Limits)}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_examples_round_trip_compactly(path):
    fleet = load_fleet(path)
    text = json.dumps(fleet_to_document(fleet))
    assert len(text) < 5000
    assert fleet_from_document(json.loads(text)) == fleet


def test_a_saved_fleet_needs_no_built_in_profile():
    document = fleet_to_document(load_fleet(EXAMPLES / "odd-lot.yaml"))
    assert {c["type"] for h in document["hosts"] for c in h["cards"]} == set(document["card_types"])
    assert all("bandwidth" in host["link"] for host in document["hosts"])
    document["card_types"]["L40S"]["memory"] = "1 GiB"
    assert fleet_from_document(document).cards["rack/0"].free_bytes == 2**30


def test_like_cards_share_one_type_object():
    fleet = load_fleet(EXAMPLES / "three-sites.yaml")
    assert len({id(card.type) for card in fleet.cards.values()}) == 5


bandwidths = st.floats(1e-3, 1e4).map("{} GB/s".format)
cards = st.fixed_dictionaries(
    {"type": st.sampled_from(["L4", "2x L4", "cpu", "3x T4"])},
    optional={
        "memory": st.integers(100, 10**5).map("{} MB".format),
        "reserved": st.just("1.5 MiB"),
        "price": st.floats(0, 10),
        "threads": st.integers(1, 64),
        "measured": st.fixed_dictionaries(
            {"bandwidth": bandwidths, "tflops": st.fixed_dictionaries({"fp8": st.floats(0.1, 1e3)})}
        ),
    },
)
hosts = st.fixed_dictionaries(
    {"cards": st.lists(cards, min_size=1, max_size=3)},
    optional={"zone": st.sampled_from(["no", "007"]), "nic": bandwidths, "link": bandwidths},
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(hosts, min_size=1, max_size=3), st.lists(st.integers(0, 2), min_size=1, max_size=6))
def test_any_fleet_round_trips(kinds, order):
    # Numbered names with runs of like hosts among unlike ones are what folding could get wrong.
    entries = [{"name": f"h-{i}", **kinds[kind % len(kinds)]} for i, kind in enumerate(order)]
    fleet = fleet_from_document({"hosts": entries})
    document = json.loads(json.dumps(fleet_to_document(fleet)))
    assert fleet_from_document(document) == fleet
    assert parse_fleet(yaml.safe_dump(document)) == fleet


@pytest.mark.parametrize("address", ["gpu_01", "1e3.example.com.", "10.0.0.1", "fe80::1"])
def test_addresses_stay_as_typed(address):
    assert parse_fleet(f"hosts: [{{cards: L4, address: '{address}'}}]").hosts[0].address == address


def test_a_narrow_slot_and_an_nvswitch_are_links():
    def link(name):
        return parse_fleet(f"hosts: [{{cards: 2x H100, link: {name}}}]").hosts[0].link

    assert link("PCIe 4.0 x4") == link("{bandwidth: 7.875 GB/s, kind: pcie}")
    assert link("NVSwitch") == link("nvlink")


def test_assuming_pcie_for_sxm_cards_points_to_nvlink():
    (assumption,) = parse_fleet("hosts: [{cards: 8x H100}]").assumptions
    assert "assumed pcie5" in assumption and "'link: nvlink'" in assumption


@pytest.mark.parametrize(
    ("cards", "link", "p2p"),
    [
        ("2x L40S", "pcie4", None),
        ("[L40S, {type: L40S, memory: 40 GiB}]", "pcie4", None),
        ("2x RTX 4090", "pcie4", False),
        ("2x RTX 4090", "20 GB/s", False),
        ("2x RTX 3090", "nvlink", None),
        ("[L4, L40S]", "pcie4", False),
        ("[L40S, MI300X]", "pcie4", False),
        ("2x RTX 4090", "{kind: pcie, bandwidth: 31.5 GB/s, p2p: true}", True),
        ("2x L40S", "{kind: pcie, bandwidth: 31.5 GB/s, p2p: false}", False),
    ],
)
def test_peer_to_peer_access_follows_the_cards_unless_the_file_says(cards, link, p2p):
    fleet = parse_fleet(f"hosts: [{{cards: {cards}, link: {link}}}]")
    saved = fleet_from_document(fleet_to_document(fleet))
    assert [each.hosts[0].link_among([0, 1]).p2p for each in (fleet, saved)] == [p2p, p2p]
    assert any("No p2p" in text for text in fleet.assumptions) == (
        p2p is False and "p2p" not in link
    )


def test_a_geforce_card_rules_out_p2p_only_for_groups_that_have_it():
    host = only_host("cards: [2x L40S, RTX 4090]")
    assert [host.link_among(cards).p2p for cards in ([0, 1], [1, 2])] == [None, False]


def test_a_group_may_differ_from_its_host_in_p2p_alone():
    host = only_host(
        "{cards: 4x L40S, link: {bandwidth: 30 GB/s, p2p: false}, "
        "topology: {cards: [0, 1], link: {bandwidth: 30 GB/s, p2p: true}}}"
    )
    assert [host.link_among(cards).p2p for cards in ([0, 1], [1, 2])] == [True, False]


def test_a_power_limit_is_kept_beside_the_rated_power():
    fleet = parse_fleet("hosts: [{cards: [{type: 3090, power_limit: 220 W}, 3090]}]")
    powers = [(card.type.power_limit_w, card.type.rated_power_w) for card in fleet.cards.values()]
    assert powers == [(220, 350), (None, 350)]
    assert fleet_from_document(fleet_to_document(fleet)) == fleet
