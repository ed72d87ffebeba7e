import json
from pathlib import Path

import pytest

from mixfleet import estimate
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.cards import card_profiles, card_type
from mixfleet.hardware_profiles.catalogue import catalogue_rows, usable_gib
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, parse_fleet

GIB = 2**30
ROWS = catalogue_rows()


def cards_of(text):
    return list(parse_fleet(f"hosts: [{{cards: {text}}}]").cards.values())


def test_cores_and_clocks_give_the_rates_that_datasheets_state():
    both = {name: row for name, row in ROWS.items() if row.tflops and row.cores and row.per_clock}
    assert len(both) >= 19
    for name, row in both.items():
        assert row.derived_tflops == pytest.approx(row.tflops, rel=0.03), name


@pytest.mark.parametrize(
    ("name", "gb_s"),
    [("T4", 320), ("L4", 300), ("A40", 696), ("RTX 3090", 936), ("RTX 5090", 1792), ("GB10", 273)],
)
def test_the_bus_and_its_data_rate_give_the_datasheets_bandwidth(name, gb_s):
    assert card_type(name).bandwidth_bytes_s == pytest.approx(gb_s * 1e9, rel=0.001)


def test_a_board_has_a_whole_number_of_memory_chips():
    for name, row in ROWS.items():
        if 0 < row.bus <= 512 and row.gbps > 9:  # GDDR, whose channels have 32 bits
            for gb, keys in {row.gb: {}, **row.boards}.items():
                assert gb / (keys.get("bus", row.bus) / 32) in (1, 2, 3, 4, 6), (name, gb)


def test_the_estimate_of_memory_is_just_under_what_real_cards_report():
    reported = [
        (name, row)
        for name, row in ROWS.items()
        if row.memory and "memory" not in row.unverified and row.source != "recalled"
        if row.device == "cuda" and not row.reserved
    ]
    assert len(reported) >= 15
    for name, row in reported:
        assert 0.97 < usable_gib(row.gb, ecc=row.ecc) / row.memory <= 1, name


def test_every_board_is_plausible():
    for profile in card_profiles():
        for gb, card in profile.boards.items():
            assert 0.7 * gb < card.memory_bytes / GIB < gb, card.name
            rate = card.fp16_flops or card.fp32_flops
            assert 10 < rate / card.bandwidth_bytes_s < 600, card.name
            assert 0.02e12 < rate / card.rated_power_w < 3e12, card.name
            if capability := card.compute_capability:
                formats = [bool(card.flops(name)) for name in ("bf16", "fp8", "fp4")]
                assert formats == [capability >= least for least in (8.0, 8.9, 10.0)], card.name
            assert (card.platform == "cuda") == bool(capability), card.name


def test_every_released_name_still_means_its_card():
    released = json.loads(Path(__file__).with_name("released_card_names.json").read_text())
    for name, aliases in released.items():
        assert {card_type(each).name for each in (name, *aliases)} == {name}


@pytest.mark.parametrize(
    ("typed", "name", "gib", "gb_s"),
    [
        ("3090 24GB", "RTX-3090", 23.57, 936),
        ("4090 48GB", "RTX-4090", 46.93, 1008),
        ("2x RTX 4090 (48 GB)", "RTX-4090", 46.93, 1008),
        ("4090D-48G x2", "RTX-4090-D", 46.93, 1008),
        ("5060 Ti 8GB", "RTX-5060-Ti", 7.53, 448),
        ("RTX 3060 8GB", "RTX-3060", 7.53, 240),
        ("{type: RTX 3060, memory: 7.7 GiB}", "RTX-3060", 7.7, 240),
        ("7900 XTX 24GB", "RX-7900-XTX", 23.98, 960),
        ("A100 80G PCIe", "A100-PCIe-80GB", 78.75, 1935),
        ("GH200 480GB", "GH200-96GB", 94.21, 4000),
    ],
)
def test_a_size_chooses_the_board(typed, name, gib, gb_s):
    card = cards_of(typed)[0].type
    assert (card.name, round(card.memory_bytes / GIB, 2)) == (name, gib)
    assert card.bandwidth_bytes_s == gb_s * 1e9


def test_a_fleet_of_consumer_cards():
    fleet = parse_fleet(
        """
        hosts:
          - cards: [3x RTX 2080, {type: RTX 2080 Ti, memory: 22 GiB}, {type: RTX 3080, memory: 20 GiB}]
          - cards: [RTX 5070 Ti, 5060 Ti 16GB, 4090 48GB]
          - cards: DGX Spark
        """  # noqa: E501
    )
    free_gib = [round(card.free_bytes / GIB, 1) for card in fleet.cards.values()]
    assert free_gib == [7.5, 7.5, 7.5, 22, 20, 15.4, 15.4, 46.9, 99.7]
    assert fleet_from_document(fleet_to_document(fleet)) == fleet


def test_unified_memory_leaves_room_for_the_host_unless_the_file_says():
    (assumed,) = parse_fleet("hosts: [{cards: GB10}]").assumptions
    assert "assumed to need 20 GiB" in assumed
    assert cards_of("{type: GB10, reserved: 0}")[0].reserved_bytes == 0


def test_a_card_with_eight_lanes_narrows_the_default_link():
    (host,) = parse_fleet("hosts: [{cards: 2x RTX 4060 Ti}]").hosts
    assert host.link.bandwidth_bytes_s == 15.75e9


@pytest.mark.parametrize(
    ("name", "platform", "p2p"),
    [("GTX 1080 Ti 11GB", "cuda", False), ('Radeon "VII": #2 16GB', "rocm", True)],
)
def test_an_unknown_card_gets_an_entry_that_needs_only_its_blanks_filled(name, platform, p2p):
    with pytest.raises(InputError) as refused:
        card_type(name)
    text = f"{str(refused.value).partition(chr(10))[2]}\nhosts: [{{cards: [{json.dumps(name)}]}}]"
    with pytest.raises(InputError, match="needs 'bandwidth'"):
        parse_fleet(text)
    text = text.replace("bandwidth:", "bandwidth: 484 GB/s").replace("fp16: ,", "fp16: 11,")
    (card,) = (card.type for card in parse_fleet(text).cards.values())
    assert (card.platform, card.pcie_p2p, card.bf16_flops) == (platform, p2p, None)
    assert 0.9 < card.memory_bytes / GIB / int(name[-4:-2]) < 0.96


def test_estimate_takes_a_power_limit_and_p2p():
    def ttft_ms(**flags):
        return estimate(model="Qwen/Qwen3-8B", card="3090", tp=2, concurrency=1, **flags).ttft_ms

    assert ttft_ms(p2p=True) < ttft_ms() == ttft_ms(p2p=False) < ttft_ms(power_limit=150)
