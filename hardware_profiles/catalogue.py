"""Reads the table of built-in cards, and derives the figures that it leaves out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from mixfleet.hardware_profiles.fleet import CardType, torch_device

_GIB = 2**30
# torch gets a little more than this of a card's memory, in every public report that we have.
_USABLE_SHARE, _DRIVER_GIB = 0.985, 0.35
_ECC_SHARE = 15 / 16  # what GDDR6 has left beside its check bits
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class CardProfile:
    """A built-in card type, with what is known about its names and its figures."""

    type: CardType
    aliases: tuple[str, ...]
    unverified: tuple[str, ...]  # keys whose figures are derived, or weakly sourced
    smaller_boards: bool  # boards with less memory report the same name
    # Every board that reports this name, by the GB that it is sold as.
    boards: Mapping[int, CardType] = field(default_factory=dict, hash=False)
    reserved_bytes: int = 0  # of memory that the host shares, what the host needs


@dataclass(frozen=True, kw_only=True)
class CatalogueRow:
    """One card of the table. A figure that is stated replaces the one that would be derived."""

    gb: int  # the memory that it is sold with
    ecc: bool = False  # check bits may take a sixteenth of that
    memory: float | None = None  # GiB that torch reports
    reserved: float = 0  # GiB
    bus: int = 0  # bits
    gbps: float = 0  # of each of them
    bandwidth: float | None = None  # GB/s
    cores: int = 0  # SMs, compute units or Xe cores
    mhz: int = 0  # the boost clock
    # The operations of one core in one clock: dense, and accumulating in fp32.
    per_clock: Mapping[str, int] = field(default_factory=dict)
    tflops: Mapping[str, float] = field(default_factory=dict)
    watts: float
    device: str = "cuda"
    capability: float | None = None
    pcie: int
    lanes: int = 16
    p2p: bool = True
    nvlink: float | None = None  # GB/s each way
    bridged: bool = False  # NVLink joins only pairs
    boards: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # other sizes' own keys
    aliases: Sequence[str] = ()
    source: str = "database"
    unverified: Sequence[str] = ()
    note: str = ""

    @property
    def derived_bandwidth(self) -> float:
        return round(self.bus * self.gbps / 8, 1)

    @property
    def derived_tflops(self) -> dict[str, float]:
        clocks = self.cores * self.mhz / 1e6
        return {name: round(clocks * each, 1) for name, each in self.per_clock.items()}


def usable_gib(sold_as_gb: float, *, ecc: bool = False) -> float:
    """Estimate, on the low side, the memory that torch gets of a card that is sold with so much."""
    return round(sold_as_gb * (_ECC_SHARE if ecc else 1) * _USABLE_SHARE - _DRIVER_GIB, 2)


@cache
def _table() -> Any:
    text = Path(__file__).with_name("catalogue.yaml").read_text(encoding="utf-8")
    return yaml.load(text, _LOADER)


def catalogue_rows() -> dict[str, CatalogueRow]:
    """Return the rows by name, with their families' keys. A name may drop its family's prefix."""
    rows = {}
    for family in _table()["families"]:
        for name, keys in family["cards"].items():
            row = CatalogueRow(**{**family["defaults"], **keys})
            if "prefix" in family and (prefix := re.match(family["prefix"], name)):
                row = replace(row, aliases=[name[prefix.end() :], *row.aliases])
            rows[name] = row
    return rows


def catalogue_profiles() -> list[CardProfile]:
    return [_profile(name, row) for name, row in catalogue_rows().items()]


def _profile(name: str, row: CatalogueRow) -> CardProfile:
    boards = {row.gb: _card_type(name, row)}
    for gb, keys in row.boards.items():
        boards[gb] = _card_type(name, replace(row, **{"gb": gb, "memory": None, **keys}))
    return CardProfile(
        type=boards[row.gb],
        aliases=tuple(row.aliases),
        unverified=_unverified(row),
        smaller_boards=min(boards) < row.gb,
        boards=boards,
        reserved_bytes=int(row.reserved * _GIB),
    )


def _card_type(name: str, row: CatalogueRow) -> CardType:
    tflops = row.tflops or row.derived_tflops
    rates: dict[str, Any] = {f"{each}_flops": float(f"{rate}e12") for each, rate in tflops.items()}
    return CardType(
        name=name,
        device=torch_device(row.device),
        rocm=row.device == "rocm",
        memory_bytes=int((row.memory or usable_gib(row.gb, ecc=row.ecc)) * _GIB),
        bandwidth_bytes_s=float(f"{row.bandwidth or row.derived_bandwidth}e9"),
        compute_capability=row.capability,
        pcie_generation=row.pcie,
        pcie_lanes=row.lanes,
        pcie_p2p=row.p2p,
        nvlink_bytes_s=row.nvlink * 1e9 if row.nvlink else None,
        nvlink_pairs_only=row.bridged and bool(row.nvlink),
        rated_power_w=row.watts,
        source=_source(row),
        **rates,
    )


def _unverified(row: CatalogueRow) -> tuple[str, ...]:
    keys = list(row.unverified)
    if not row.memory:
        keys.append("memory")
    if not row.tflops:
        keys += row.per_clock
    if row.source == "recalled":
        keys += ["memory", "bandwidth", *row.tflops, "rated_power", "pcie_generation"]
    if row.nvlink and row.source in ("database", "recalled"):
        keys.append("nvlink")
    return tuple(dict.fromkeys(keys))


def _source(row: CatalogueRow) -> str:
    sentences = [_table()["sources"][row.source]]
    if not row.tflops:
        sentences.append("Rates are cores x clock x the architecture's rate, which is recalled.")
    if row.nvlink and row.source == "database":
        sentences.append("The link's bandwidth is recalled.")
    if not row.memory:
        sentences.append("Memory is estimated from the size that it is sold with.")
    elif "memory" in _unverified(row):
        sentences.append("Memory is estimated from a like card's, or from the driver's total.")
    else:
        sentences.append("Memory is the least that real cards gave in public reports.")
    return " ".join([*sentences, row.note]).strip()
