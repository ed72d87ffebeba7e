"""The built-in card and link profiles, as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from mixfleet.common.units import format_bandwidth, format_duration
from mixfleet.hardware_profiles.catalogue import CardProfile
from mixfleet.hardware_profiles.links import LinkProfile

_NOT_OF_PROFILES = ("native_speed", "mig", "rocm", "power_limit_w")
_SHOWN_FORMATS = ("fp32", "fp16", "bf16", "fp8", "int8")
_LEGEND = """\
GiB is what torch can use. fp32 to int8 are dense peaks, in TFLOP/s.
NVLink (or the maker's like) is GB/s each way; * joins two cards only.
~ marks a derived or unverified figure. `--json` gives sources and aliases.
cpu is one thread, measured in fp32; `threads` scales its rates."""


def profiles_document(
    cards: Sequence[CardProfile], links: Sequence[LinkProfile]
) -> dict[str, object]:
    return {"cards": [*map(_card_document, cards)], "links": [*map(asdict, links)]}


def _card_document(card: CardProfile) -> dict[str, object]:
    figures = asdict(card.type) | {"device": card.type.platform}
    figures = {key: value for key, value in figures.items() if key not in _NOT_OF_PROFILES}
    return {
        **figures,
        "sizes_gb": sorted(card.boards),
        "aliases": card.aliases,
        "unverified": card.unverified,
    }


def profiles_report(cards: Sequence[CardProfile], links: Sequence[LinkProfile]) -> Group:
    card_table = _table("Card", "GiB", "GB/s", *_SHOWN_FORMATS, "PCIe", "NVLink")
    for card in cards:
        card_table.add_row(card.type.name, *_card_cells(card))
    link_table = _table("Link", "Each way", "Latency")
    for link in links:
        bandwidth = link.bandwidth_bytes_s
        link_table.add_row(
            link.name,
            format_bandwidth(bandwidth, exact=True) if bandwidth else "slowest card's",
            format_duration(link.latency_s),
        )
    return Group(card_table, "", Text(_LEGEND, style="dim"), "", link_table)


def _table(first: str, *figures: str) -> Table:
    columns = (Column(heading, justify="right") for heading in figures)
    return Table(first, *columns, box=None, padding=(0, 0, 0, 1), pad_edge=False)


def _card_cells(profile: CardProfile) -> list[str]:
    card = profile.type
    cells = {
        "memory": f"{card.memory_bytes / 2**30:.1f}",
        "bandwidth": _figure(card.bandwidth_bytes_s, 1e9),
        **{name: _figure(card.flops(name), 1e12) for name in _SHOWN_FORMATS},
        "pcie_generation": _figure(card.pcie_generation, 1),
        "nvlink": _figure(card.nvlink_bytes_s, 1e9),
    }
    for key in profile.unverified:
        if cells.get(key, "-") != "-":
            cells[key] = f"~{cells[key]}"
    if card.nvlink_pairs_only:
        cells["nvlink"] = f"{cells['nvlink']}*"
    return list(cells.values())


def _figure(value: float | None, unit: float) -> str:
    if value is None:
        return "-"
    return f"{value / unit:.0f}" if value >= unit else f"{round(value / unit, 3):.2g}"
