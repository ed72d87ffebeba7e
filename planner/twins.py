"""Cards and links whose measured figures nearly agree, which planning takes as alike.

No two probed hosts measure quite the same. Taken apart, they would multiply the search for nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import isclose
from typing import TypeVar

from mixfleet.hardware_profiles.cards import RATE_FORMATS
from mixfleet.hardware_profiles.fleet import CardType, Link

Item = TypeVar("Item")

_TOLERANCE = 0.05
_OVERHEAD_TOLERANCE = 0.25  # of probed overheads and latencies, which are noisier and matter less
_CARD_FIGURES = ("memory_bytes", "bandwidth_bytes_s", *(f"{name}_flops" for name in RATE_FORMATS))


def card_twins(types: Iterable[CardType]) -> dict[CardType, CardType]:
    """Maps each type to one that stands for its twins, with the least of each figure."""
    twins: dict[CardType, CardType] = {}
    ordered = sorted(set(types), key=lambda card: (card.bandwidth_bytes_s, repr(card)))
    for cluster in _clusters(ordered, _cards_near):
        present = [name for name in _CARD_FIGURES if getattr(cluster[0], name)]
        least = {name: min(getattr(card, name) for card in cluster) for name in present}
        twins |= dict.fromkeys(cluster, replace(cluster[0], **least))
    return twins


def link_twins(links: Iterable[Link]) -> dict[Link, Link]:
    """Maps each link to the narrowest of its twins."""
    ordered = sorted(set(links), key=lambda link: (link.bandwidth_bytes_s, repr(link)))
    return {link: cluster[0] for cluster in _clusters(ordered, _links_near) for link in cluster}


def _clusters(items: Iterable[Item], near: Callable[[Item, Item], bool]) -> list[list[Item]]:
    clusters: list[list[Item]] = []
    for item in items:
        if cluster := next((cluster for cluster in clusters if near(cluster[0], item)), None):
            cluster.append(item)
        else:
            clusters.append([item])
    return clusters


def _cards_near(one: CardType, other: CardType) -> bool:
    if _kind(one) != _kind(other):
        return False
    pairs = [(getattr(one, name) or 0, getattr(other, name) or 0) for name in _CARD_FIGURES]
    own, others = dict(one.native_speed), dict(other.native_speed)
    return all(abs(a - b) <= _TOLERANCE * a for a, b in pairs) and all(
        isclose(own[name], others[name], rel_tol=_OVERHEAD_TOLERANCE) for name in own
    )


def _kind(card: CardType) -> object:
    return card.name, card.platform, card.mig, card.power_limit_w, dict(card.native_speed).keys()


def _links_near(one: Link, other: Link) -> bool:
    return (
        (one.kind, one.p2p) == (other.kind, other.p2p)
        and isclose(one.bandwidth_bytes_s, other.bandwidth_bytes_s, rel_tol=_TOLERANCE)
        and isclose(one.latency_s, other.latency_s, rel_tol=_OVERHEAD_TOLERANCE)
    )
