import json
import re

import pytest
from typer.testing import CliRunner

from mixfleet.api.cli.app import app
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.cards import (
    builtin_cards,
    card_profiles,
    card_type,
    same_card,
    with_threads,
)
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.hardware_profiles.links import link_profile, parse_network

REPORTED_NAMES = {
    "NVIDIA A100-SXM4-40GB": "A100-SXM-40GB",
    "NVIDIA A100-PCIE-40GB": "A100-PCIe-40GB",
    "NVIDIA A100 80GB PCIe": "A100-PCIe-80GB",
    "NVIDIA A10G": "A10G",
    "Tesla T4": "T4",
    "Tesla V100-SXM2-32GB": "V100-SXM-32GB",
    "NVIDIA GeForce RTX 3090": "RTX-3090",
    "NVIDIA GeForce RTX 3090 Ti": "RTX-3090-Ti",
    "AMD Radeon RX 7900 XTX": "RX-7900-XTX",
    "NVIDIA RTX 6000 Ada Generation": "RTX-6000-Ada",
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "RTX-PRO-6000-Workstation",
    "NVIDIA H100 80GB HBM3": "H100-SXM",
    "NVIDIA H100 PCIe": "H100-PCIe",
    "AMD Instinct MI300X": "MI300X",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "RTX-4070-Ti-Super",
    "NVIDIA GeForce RTX 5090 D v2": "RTX-5090-D-v2",
    "NVIDIA RTX A2000 12GB": "RTX-A2000",
    "NVIDIA RTX PRO 5000 72GB Blackwell": "RTX-PRO-5000-72GB",
    "NVIDIA RTX PRO 4000 Blackwell SFF Edition": "RTX-PRO-4000-SFF",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX-PRO-6000-Max-Q",
    "Quadro RTX 6000": "Quadro-RTX-6000",
    "NVIDIA TITAN RTX": "Titan-RTX",
    "NVIDIA A800-SXM4-80GB": "A800-SXM-80GB",
    "NVIDIA H800": "H800-SXM",
    "NVIDIA H20-3e": "H20-3e",
    "NVIDIA GH200 480GB": "GH200-96GB",
    "NVIDIA GH200 144G HBM3e": "GH200-144GB",
    "NVIDIA B300 SXM6 AC": "B300",
    "NVIDIA GB10": "GB10",
    "AMD Instinct MI325 OAM": "MI325X",
    "AMD Radeon AI PRO R9700": "AI-PRO-R9700",
    "Radeon 8060S Graphics": "Strix-Halo",
    "Intel(R) Arc(TM) Pro B60 Graphics": "Arc-Pro-B60",
    "Intel(R) Data Center GPU Max 1550": "Max-1550",
    "910B3": "Ascend-910B",
}


@pytest.mark.parametrize(("reported", "name"), REPORTED_NAMES.items())
def test_a_reported_name_matches_one_gpu_type(reported, name):
    assert card_type(reported).name == name
    gpus = [card for card in builtin_cards() if card.device != "cpu"]
    assert [card.name for card in gpus if same_card(reported, card)] == [name]


def test_an_unknown_device_can_only_be_a_users_own_type():
    assert not same_card("Tesla P40", card_type("A40"))
    assert same_card("Tesla P40", CardType("old-one", "cuda", 2**34, 3e11, fp32_flops=1e13))


def test_no_alias_belongs_to_two_cards():
    for profile in card_profiles():
        for name in (profile.type.name, *profile.aliases):
            assert card_type(name.lower()) is profile.type


def test_figures_reach_the_record():
    l40s, t4 = card_type("l40s"), card_type("t4")
    assert (l40s.bandwidth_bytes_s, l40s.bf16_flops, l40s.fp8_flops) == (864e9, 362e12, 733e12)
    assert (t4.bf16_flops, t4.fp16_flops, t4.pcie_generation) == (None, 65e12, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("A100", "A100-PCIe-40GB, A100-PCIe-80GB, A100-SXM-40GB, A100-SXM-80GB."),
        ("NVIDIA A100 80GB", "Choose from: A100-PCIe-80GB, A100-SXM-80GB."),
        ("Tesla V100", "several cards"),
        ("L4OS", "Did you mean 'L40S'"),
        ("NVIDIA GeForce RXT 3090", "Did you mean 'RTX-3090'"),
        ("H100 SMX", "Did you mean 'H100-SXM'"),
        ("Gaudi", "card_types"),
    ],
)
def test_names_that_match_no_single_card(name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        card_type(name)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("RTX 3060 Laptop GPU", "RTX-3060"),
        ("RTX 5080 Ti", "RTX-5070-Ti"),
        ("RTX 2000E Ada", "RTX-2000-Ada"),
        ("RX 6900 XT", "RX-7900-XT"),
        ("MI100", "MI210"),
    ],
)
def test_another_model_is_never_offered_as_the_card_that_was_meant(name, other):
    with pytest.raises(InputError, match=f"'{name}'. Other cards have similar names: .*{other}"):
        card_type(name)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("A100-80G", "Choose from: A100-PCIe-80GB, A100-SXM-80GB."),
        ("V100S", "V100-SXM-32GB"),
        ("RTX PRO 6000 Blackwell", "RTX-PRO-6000-Max-Q, RTX-PRO-6000-Server, RTX-PRO-6000-Work"),
        ("4090 32GB", "has 24 GB or 48 GB. If yours differs, write {type: RTX-4090, memory: SIZE}"),
        ("H100 94GB", "The H100-SXM has 80 GB. The H100-NVL has 94 GB."),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "{type: H100-SXM, memory: 9.4 GiB, mig: true}"),
    ],
)
def test_a_hint_leads_to_the_card_that_was_meant(name, hint):
    with pytest.raises(InputError) as refused:
        card_type(name)
    assert hint in str(refused.value)


def test_cpu_rates_follow_threads_until_memory_is_saturated():
    two, many, more = (with_threads(card_type("cpu"), threads) for threads in (2, 32, 64))
    assert 1.8 < two.bandwidth_bytes_s / card_type("cpu").bandwidth_bytes_s < 2
    assert 1.9 < two.fp32_flops / card_type("cpu").fp32_flops < 2
    assert more.bandwidth_bytes_s == many.bandwidth_bytes_s
    assert more.fp32_flops > 1.9 * many.fp32_flops


def test_links():
    a100, h100 = card_type("A100-SXM-40GB"), card_type("H100-SXM")
    assert link_profile("NVLink", [h100, a100, h100]) == Link("nvlink", 300e9, 3e-6)
    assert link_profile("PCIe Gen4 x16", [a100]) == Link("pcie", 31.5e9, 5e-6)
    assert link_profile("pcie 3.0", [a100]).bandwidth_bytes_s == 15.75e9
    assert link_profile("8 GB/s", [a100]) == Link("custom", 8e9, 5e-6)
    assert parse_network("10 Gbit/s") == Link("network", 1.25e9, 0.2e-3)


def test_nvlink_on_pcie_cards_joins_a_pair_only():
    bridged = card_type("A100-PCIe-40GB")
    assert link_profile("nvlink", [bridged] * 2).bandwidth_bytes_s == 300e9
    with pytest.raises(InputError, match="bridged pairs"):
        link_profile("nvlink", [bridged] * 4)


def test_the_command_lists_every_card_whole_in_80_columns():
    result = CliRunner().invoke(app, ["cards"], env={"COLUMNS": "200"})
    lines = result.stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert {card.name for card in builtin_cards()} <= {line.split(" ")[0] for line in lines}


def test_the_command_gives_a_source_for_every_profile():
    document = json.loads(CliRunner().invoke(app, ["cards", "--json"]).stdout)
    assert [card["name"] for card in document["cards"]] == [card.name for card in builtin_cards()]
    assert all(entry["source"] for entry in document["cards"] + document["links"])
