"""Links between cards and between hosts: the built-in profiles, and the keys that describe one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import get_args

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.units import parse_bandwidth, parse_duration
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.fleet import CardType, Link, LinkKind

DEFAULT_NETWORK = Link("network", 10e9 / 8, 0.2e-3)
CUSTOM_LINK_LATENCY_S = 5e-6
_MAX_LATENCY_S = 3600
_UNKNOWN_PCIE_GENERATION = 4


@dataclass(frozen=True)
class LinkProfile:
    name: str
    kind: LinkKind
    bandwidth_bytes_s: float | None  # None where it is the cards' own
    latency_s: float
    source: str


@cache
def link_profiles() -> tuple[LinkProfile, ...]:
    paths = sorted(Path(__file__).with_name("link_profiles").glob("*.yaml"))
    return tuple(_read_profile(path) for path in paths)


def link_profile(typed: str, card_types: Iterable[CardType]) -> Link:
    """The link of this name or bandwidth among some cards, given one type for each card."""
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
    """PCIe of the oldest accelerator's generation, or loopback among CPUs alone."""
    generations = [
        card.pcie_generation or _UNKNOWN_PCIE_GENERATION
        for card in card_types
        if card.device != "cpu"
    ]
    return f"pcie{min(max(min(generations), 3), 5)}" if generations else "loopback"


def parse_network(text: str) -> Link:
    """A NIC of this bandwidth, with the default latency."""
    return Link("network", parse_bandwidth(text), DEFAULT_NETWORK.latency_s)


def read_card_link(node: YamlNode, card_types: Iterable[CardType]) -> Link:
    """A host's `link`, or that of a group in its `topology`."""
    if node.is_mapping:
        return read_link(node, "custom", CUSTOM_LINK_LATENCY_S)
    return node.parse(lambda text: link_profile(text, card_types))


def read_link(node: YamlNode, kind: LinkKind, latency_s: float) -> Link:
    """A bandwidth, or {bandwidth, latency, kind}. The arguments stand in for what is left out."""
    if not node.is_mapping:
        return Link(kind, node.parse(parse_bandwidth), latency_s)
    fields = node.fields(f"'{node.key or 'link'}'", ["bandwidth"], ["latency", "kind"])
    return Link(
        fields["kind"].choice("kind of link", get_args(LinkKind)) if "kind" in fields else kind,
        fields["bandwidth"].parse(parse_bandwidth),
        _latency_s(fields["latency"]) if "latency" in fields else latency_s,
    )


def _latency_s(node: YamlNode) -> float:
    if (seconds := node.parse(parse_duration)) > _MAX_LATENCY_S:
        raise node.mismatch(f"a duration of at most {_MAX_LATENCY_S:,} s, such as 0.2 ms")
    return seconds


def states_latency(node: YamlNode | None) -> bool:
    """Whether a link, if there is one, gives its own latency."""
    entries = node.entries() if node and node.is_mapping else {}
    return any(key.casefold() == "latency" and entry.value for key, entry in entries.items())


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
                "'topology: [{cards: [0, 1], link: nvlink}]'."
            )
        rates.append(card.nvlink_bytes_s)
    return min(rates)


def _read_profile(path: Path) -> LinkProfile:
    node = parse_yaml(path.read_text(encoding="utf-8"), path.name)
    fields = node.fields("a profile", ["kind", "latency", "source"], ["bandwidth"])
    bandwidth = fields.get("bandwidth")
    return LinkProfile(
        name=path.stem,
        kind=fields["kind"].choice("kind of link", get_args(LinkKind)),
        bandwidth_bytes_s=bandwidth.parse(parse_bandwidth) if bandwidth else None,
        latency_s=fields["latency"].parse(parse_duration),
        source=fields["source"].text(),
    )
