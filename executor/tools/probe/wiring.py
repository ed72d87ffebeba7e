"""Works out a host's `link` and `topology` from the paths between its cards and their speeds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from math import inf
from typing import Any

import networkx as nx

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bandwidth, format_duration
from mixfleet.executor.tools.probe.findings import (
    PCIE_PATHS,
    Found,
    HostFindings,
    LinkTimes,
    nvlinks,
)
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.hardware_profiles.fleet_file.edit import Commented
from mixfleet.hardware_profiles.links import link_profile, link_profiles

Cards = tuple[int, ...]

# Assumed, until it is measured: what each step further out leaves of PCIe's bandwidth.
_FARTHER_SHARE, _ACROSS_SOCKETS_SHARE = 0.9, 0.7
_LANE_BYTES_S = {1: 0.25e9, 2: 0.5e9, 3: 15.75e9 / 16, 4: 31.5e9 / 16, 5: 63e9 / 16, 6: 121e9 / 16}
_USUAL_GENERATION = 4
_NVLINK_BYTES_S, _BLACKWELL_NVLINK_BYTES_S = 25e9, 50e9  # of one link, each way
_BLACKWELL = 10.0
_MOST_GROUPS = 64


def wiring(host: HostFindings, types: Sequence[CardType]) -> dict[str, Any]:
    """Return the host's `link` and `topology` keys. A host with one card needs neither."""
    if len(host.cards) == 1:
        return {}
    if types[0].device == "cpu" or (host.link_times and not host.paths):
        return _unmapped(host)
    links = _Topology(host, types)
    everyone = tuple(range(len(types)))
    groups = dict(links.groups())
    joined = groups.pop(everyone)
    if not host.paths:
        joined = "No topology was read, so PCIe is assumed. `nvidia-smi topo -m` shows NVLink."
    keys: dict[str, Any] = {"link": Commented(links.written(everyone), [joined])}
    # Wide groups come first, which keeps neighbours together in the solver's order.
    topology = [
        Commented({"cards": list(cards), "link": links.written(cards)}, [groups[cards]])
        for cards in sorted(groups, key=lambda cards: (-len(cards), cards))[:_MOST_GROUPS]
    ]
    return keys | ({"topology": topology} if topology else {})


def measured_link(times: LinkTimes, *, bits: bool = False) -> dict[str, str]:
    """Write a link's keys, rounded so that like hosts are equal and the solver groups them."""
    return {
        "bandwidth": format_bandwidth(float(f"{times.bandwidth_bytes_s:.2g}"), bits=bits),
        "latency": format_duration(float(f"{times.latency_s:.1g}")),
    }


def _unmapped(host: HostFindings) -> dict[str, Any]:
    if not (pairs := host.link_times.values()):
        return {}
    slowest = LinkTimes(min(p.bandwidth_bytes_s for p in pairs), max(p.latency_s for p in pairs))
    link = measured_link(slowest) | _p2p_key(_all_of(map(host.has_p2p, host.link_times)))
    return {"link": Commented(link, ["Measured between its slowest pair."])}


def _all_of(pairs: Iterable[bool | None]) -> bool | None:
    """Whether every pair has p2p. None if that depends on a pair of which nothing is known."""
    known = set(pairs)
    if False in known:
        return False
    return None if None in known else True


def _p2p_key(p2p: bool | None) -> dict[str, Any]:
    return {} if p2p is None else {"p2p": p2p}


class _Topology:
    """The links among the cards of one host."""

    def __init__(self, host: HostFindings, types: Sequence[CardType]) -> None:
        self._host, self._types = host, types
        present = {self._path(*pair) for pair in combinations(range(len(types)), 2)}
        self._levels = [level for level in PCIE_PATHS if level in present]

    def groups(self) -> Iterator[tuple[Cards, str]]:
        """Yield the largest sets of cards that NVLink or each PCIe path joins, each to all."""
        graph: nx.Graph[int] = nx.Graph()
        seen = set()
        pairs = list(combinations(range(len(self._types)), 2))
        for level in ["NV", *self._levels]:
            graph.add_edges_from(pair for pair in pairs if self._path(*pair).startswith(level))
            for cards in sorted(tuple(sorted(clique)) for clique in nx.find_cliques(graph)):
                if cards not in seen:
                    seen.add(cards)
                    yield cards, f"Joined by {PCIE_PATHS.get(level, 'NVLink')}.{self._note(cards)}"
        peers = nx.Graph(pair for pair in pairs if self._p2p(pair))
        for cards in sorted(tuple(sorted(clique)) for clique in nx.find_cliques(peers)):
            if cards not in seen:
                yield cards, f"These reach each other's memory.{self._note(cards)}"

    def written(self, cards: Cards) -> str | dict[str, Any]:
        """Write the link among these cards, by its profile's name where that says the same."""
        link = self._link(cards)
        for name in ("nvlink", "pcie3", "pcie4", "pcie5"):
            try:
                if link_profile(name, [self._types[card] for card in cards]) == link:
                    return name
            except InputError:  # these cards are not known to have it
                continue
        bandwidth, latency = (
            format_bandwidth(link.bandwidth_bytes_s),
            format_duration(link.latency_s),
        )
        return {"kind": link.kind, "bandwidth": bandwidth, "latency": latency} | _p2p_key(link.p2p)

    def _link(self, cards: Cards) -> Link:
        """Return the rated link, scaled down if a pair measured less than engines get of it."""
        rated = self._rated(cards)
        if not (timed := self._timed(cards)):
            return rated
        efficiency = load_engine("native").gpu.link_efficiency
        shares = (
            times.bandwidth_bytes_s / efficiency / self._rated(pair).bandwidth_bytes_s
            for pair, times in timed.items()
        )
        # An all-reduce is two trips. It is the truer figure where the host waits for each ping.
        latency_s = max(min(times.latency_s, times.all_reduce_s / 2) for times in timed.values())
        bandwidth = rated.bandwidth_bytes_s * float(f"{min(1, *shares):.2g}")
        return replace(rated, bandwidth_bytes_s=bandwidth, latency_s=float(f"{latency_s:.1g}"))

    def _rated(self, cards: Cards) -> Link:
        paths = {self._path(*pair) for pair in combinations(cards, 2)}
        if all(map(nvlinks, paths)):
            bandwidth = min(self._nvlink_bytes_s(card, cards) for card in cards)
            return Link("nvlink", bandwidth, _profile_latency_s("nvlink"))
        farthest = max(self._levels.index(path) for path in paths if not nvlinks(path))
        share = _FARTHER_SHARE**farthest
        if farthest and self._levels[farthest] == "SYS":
            share *= _ACROSS_SOCKETS_SHARE / _FARTHER_SHARE
        slot = min(_slot_bytes_s(self._host.cards[card], self._types[card]) for card in cards)
        p2p = _all_of(
            self._p2p(pair) for pair in combinations(cards, 2) if not nvlinks(self._path(*pair))
        )
        return Link("pcie", slot * share, _profile_latency_s("pcie4"), p2p)

    def _p2p(self, pair: tuple[int, int]) -> bool | None:
        """Whether collectives go from card to card. Across sockets NCCL uses host memory."""
        return False if self._path(*pair) == "SYS" else self._host.has_p2p(pair)

    def _nvlink_bytes_s(self, card: int, cards: Cards) -> float:
        """Add up a card's NVLinks, up to its own rate: through a switch, each peer shows all."""
        own = self._types[card]
        links = [nvlinks(self._path(card, other)) for other in cards if other != card]
        newest = (own.compute_capability or 0) >= _BLACKWELL
        each = _BLACKWELL_NVLINK_BYTES_S if newest else _NVLINK_BYTES_S
        switched = not own.nvlink_bytes_s and len(set(links)) == 1
        return min((links[0] if switched else sum(links)) * each, own.nvlink_bytes_s or inf)

    def _timed(self, cards: Cards) -> dict[tuple[int, int], LinkTimes]:
        times = self._host.link_times
        return {pair: times[pair] for pair in combinations(cards, 2) if pair in times}

    def _note(self, cards: Cards) -> str:
        rates = [times.bandwidth_bytes_s for times in self._timed(cards).values()]
        return f" Its slowest pair measured {format_bandwidth(min(rates))}." if rates else ""

    def _path(self, one: int, other: int) -> str:
        return self._host.paths[one][other] if self._host.paths else "PHB"


def _slot_bytes_s(found: Found, card: CardType) -> float:
    generation = found.pcie_generation or card.pcie_generation or _USUAL_GENERATION
    return _LANE_BYTES_S[min(generation, max(_LANE_BYTES_S))] * (
        found.pcie_lanes or card.pcie_lanes
    )


def _profile_latency_s(name: str) -> float:
    return next(profile.latency_s for profile in link_profiles() if profile.name == name)
