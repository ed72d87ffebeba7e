"""Links between cards and between hosts: the built-in profiles, and the keys that describe one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import field_serializer

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.units import format_bandwidth, parse_bandwidth
from mixfleet.common.validation import (
    DURATION,
    Bandwidth,
    Flag,
    LocatedSection,
    Section,
    Text,
    one_of,
    optional,
    required,
    validate,
)
from mixfleet.common.yaml import parse_yaml
from mixfleet.hardware_profiles.fleet import Card, CardType, Host, Link, LinkKind

DEFAULT_NETWORK = Link("network", 10e9 / 8, 0.2e-3)
CUSTOM_LINK_LATENCY_S = 5e-6
_MAX_LATENCY_S = 3600
_UNKNOWN_PCIE_GENERATION = 4

Kind = Annotated[LinkKind, one_of("kind of link", get_args(LinkKind))]
_SHORT_ENOUGH = f"a duration of at most {_MAX_LATENCY_S:,} s, such as 0.2 ms"
Latency = Annotated[float, DURATION.within(_SHORT_ENOUGH, le=_MAX_LATENCY_S)]


@dataclass(kw_only=True)
class LinkEntry(LocatedSection):
    """A link as a fleet file gives it."""

    shorthand = "bandwidth"

    kind: Kind | None = optional("Chooses the constants for collectives.")
    bandwidth: Bandwidth = required("Each way. Gbit/s is bits, and GB/s is bytes.")
    latency: Latency | None = optional("One way.")

    @classmethod
    def of(cls, link: Link, **more: Any) -> Self:
        """Make the entry that spells out a link."""
        return cls(kind=link.kind, bandwidth=link.bandwidth_bytes_s, latency=link.latency_s, **more)

    @field_serializer("bandwidth")
    def _write_bandwidth(self, bytes_s: float) -> str:
        return format_bandwidth(bytes_s, bits=self.kind == "network", exact=True)

    def to_link(self, kind: LinkKind, latency_s: float) -> Link:
        """Make the link. The arguments stand in for the keys that were left out."""
        if self.latency is not None:
            latency_s = self.latency
        return Link(self.kind or kind, self.bandwidth, latency_s)


@dataclass(kw_only=True)
class CardLinkEntry(LinkEntry):
    """A link between the cards of one host."""

    p2p: Flag | None = optional(
        "Whether the cards can reach each other's memory. Over PCIe, GeForce cards and "
        "unlike cards are assumed not to."
    )

    @classmethod
    def of(cls, link: Link, **more: Any) -> Self:
        return super().of(link, p2p=link.p2p, **more)

    def to_link(self, kind: LinkKind, latency_s: float) -> Link:
        return replace(super().to_link(kind, latency_s), p2p=self.p2p)


@dataclass(frozen=True)
class LinkProfile:
    """A built-in link, such as pcie4."""

    name: str
    kind: LinkKind
    bandwidth_bytes_s: float | None  # None where it is the cards' own
    latency_s: float
    source: str


@dataclass
class _ProfileFile(Section):
    what = "a profile"

    kind: Kind
    latency: Latency
    source: Text
    bandwidth: Bandwidth | None = None


@cache
def link_profiles() -> tuple[LinkProfile, ...]:
    paths = sorted(Path(__file__).with_name("link_profiles").glob("*.yaml"))
    return tuple(_read_profile(path) for path in paths)


def link_profile(typed: str, card_types: Iterable[CardType]) -> Link:
    """Return the link of this name or bandwidth among some cards, given one type for each card."""
    if typed.strip()[:1].isdigit():
        return Link("custom", parse_bandwidth(typed), CUSTOM_LINK_LATENCY_S)
    profiles = {profile.name: profile for profile in link_profiles()}
    # "PCIe Gen4 x16" and "pcie 4.0" are pcie4.
    name = re.sub(r"gen|\.0|x16$|[\s_-]", "", typed.strip().casefold())
    name = "nvlink" if name == "nvswitch" else name
    if name == "pcie":
        raise InputError(f"'{typed}' needs its generation: pcie3, pcie4 or pcie5.")
    if (slot := re.fullmatch(r"(pcie[0-9])x([1248])", name)) and slot[1] in profiles:
        profile = profiles[slot[1]]
        assert profile.bandwidth_bytes_s
        return Link(profile.kind, profile.bandwidth_bytes_s * int(slot[2]) / 16, profile.latency_s)
    if name not in profiles:
        raise InputError(
            f"unknown link '{typed}'. {suggestion(name, profiles)} "
            "Any other link is given by its bandwidth, such as '8 GB/s'."
        )
    profile = profiles[name]
    bandwidth = profile.bandwidth_bytes_s or _nvlink_bandwidth(list(card_types))
    return Link(profile.kind, bandwidth, profile.latency_s)


def default_link_name(card_types: Iterable[CardType]) -> str:
    """Choose PCIe of the oldest generation and the fewest lanes, or loopback among CPUs alone."""
    cards = [card for card in card_types if card.device != "cpu"]
    if not cards:
        return "loopback"
    generation = min(card.pcie_generation or _UNKNOWN_PCIE_GENERATION for card in cards)
    lanes = max(width for width in (1, 2, 4, 8, 16) if all(width <= c.pcie_lanes for c in cards))
    return f"pcie{min(max(generation, 3), 5)}" + (f" x{lanes}" if lanes < 16 else "")


def host_memory_link(host: Host, card: Card) -> Link:
    """Return the link between a card and its host's memory.

    It is the card's PCIe, unless the host's `link` is a slower one. A CPU reads and then writes.
    """
    if card.type.device == "cpu":
        return Link("custom", card.type.bandwidth_bytes_s / 2, CUSTOM_LINK_LATENCY_S)
    own = link_profile(default_link_name([card.type]), [card.type])
    if host.link.kind in ("pcie", "custom") and host.link.bandwidth_bytes_s < own.bandwidth_bytes_s:
        return host.link
    return own


def parse_network(text: str) -> Link:
    """Make a NIC of this bandwidth, with the default latency."""
    return Link("network", parse_bandwidth(text), DEFAULT_NETWORK.latency_s)


def _nvlink_bandwidth(cards: Sequence[CardType]) -> float:
    rates = []
    for card in cards:
        if card.nvlink_bytes_s is None:
            raise InputError(
                f"{card.name} has no NVLink. Use {default_link_name(cards)}, "
                "or give the link's bandwidth."
            )
        if card.nvlink_pairs_only and len(cards) > 2:
            raise InputError(
                f"NVLink joins {card.name} cards only in bridged pairs, not {len(cards)} together. "
                f"Use {default_link_name(cards)}, and in a fleet file name each pair: "
                "'topology: [{cards: [0, 1], link: nvlink}]'. `estimate` takes nvlink-pairs."
            )
        rates.append(card.nvlink_bytes_s)
    return min(rates)


def _read_profile(path: Path) -> LinkProfile:
    file = validate(_ProfileFile, parse_yaml(path.read_text(encoding="utf-8"), path.name))
    return LinkProfile(path.stem, file.kind, file.bandwidth, file.latency, file.source)
