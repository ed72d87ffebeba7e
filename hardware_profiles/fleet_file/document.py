"""A fleet as JSON-ready data in the fleet file's own format.

Every card type and link is spelled out, so a saved plan outlives changes to the built-in profiles.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import groupby
from operator import attrgetter
from typing import Any

from mixfleet.common.units import format_bandwidth, format_bytes, format_duration
from mixfleet.hardware_profiles.cards import RATE_FORMATS, fold_name
from mixfleet.hardware_profiles.fleet import Card, CardType, Fleet, Host, Link, Pin, card_without_id
from mixfleet.hardware_profiles.fleet_file.defaults import DURATION_KEYS

Document = dict[str, Any]

_host_without_cards = attrgetter("link", "nic", "zone", "topology", "address", "interface")


def fleet_to_document(fleet: Fleet) -> Document:
    """Data that `fleet_from_document` reads back as an equal fleet."""
    runs = list(_fold(fleet.hosts))
    type_keys = _type_keys([host for host, _ in runs])
    network = Counter(host.nic for host, _ in runs).most_common(1)[0][0]
    return _present(
        name=fleet.name,
        defaults={key: _default(key, value) for key, value in fleet.defaults.items()},
        network=_link(network),
        card_types={key: _card_type(card, key) for card, key in type_keys.items()},
        hosts=[_host(host, count, network, type_keys) for host, count in runs],
        links=[{"between": list(zone.between), **_link(zone.link)} for zone in fleet.zone_links],
        pin=[_pin(pin) for pin in fleet.pins],
    )


def _card_type(card: CardType, key: str) -> Document:
    nvlink = card.nvlink_bytes_s
    return _present(
        name=None if card.name == key else card.name,
        device=card.platform,
        memory=format_bytes(card.memory_bytes, exact=True),
        bandwidth=format_bandwidth(card.bandwidth_bytes_s, exact=True),
        tflops={name: _tflops(rate) for name in RATE_FORMATS if (rate := card.flops(name))},
        compute_capability=card.compute_capability,
        pcie_generation=card.pcie_generation,
        nvlink=format_bandwidth(nvlink, exact=True) if nvlink else None,
        nvlink_pairs_only=card.nvlink_pairs_only or None,
        mig=card.mig or None,
        native=dict(card.native_speed),
    )


def _present(**values: object) -> Document:
    return {key: value for key, value in values.items() if value not in (None, [], {})}


def _fold(hosts: Sequence[Host]) -> Iterator[tuple[Host, int]]:
    """The first host and the length of each run that `count` would expand to."""

    def shape(host: Host) -> object:
        return _host_without_cards(host), [card_without_id(card) for card in host.cards]

    start = 0
    while start < len(hosts):
        first, count = hosts[start], 1
        if first.name.endswith("-0") and first.name != "-0" and not first.address:
            first_shape = shape(first)
            while (
                start + count < len(hosts)
                and hosts[start + count].name == f"{first.name[:-2]}-{count}"
                and shape(hosts[start + count]) == first_shape
            ):
                count += 1
        yield first, count
        start += count


def _type_keys(hosts: Sequence[Host]) -> dict[CardType, str]:
    """Cards of one name can differ, by memory or threads. Each variant gets its own key."""
    keys: dict[CardType, str] = {}
    taken: set[str] = set()
    variants: Counter[str] = Counter()
    for card in dict.fromkeys(card.type for host in hosts for card in host.cards):
        key = card.name
        while fold_name(key) in taken:
            variants[card.name] += 1
            key = f"{card.name} (variant {variants[card.name]})"
        taken.add(fold_name(key))
        keys[card] = key
    return keys


def _host(host: Host, count: int, network: Link, type_keys: Mapping[CardType, str]) -> Document:
    runs = [list(run) for _, run in groupby(host.cards, card_without_id)]
    return _present(
        name=host.name[:-2] if count > 1 else host.name,
        count=count if count > 1 else None,
        zone=None if host.zone == "default" else host.zone,
        address=host.address,
        interface=host.interface,
        cards=[_card(run[0], len(run), type_keys) for run in runs],
        link=_link(host.link),
        nic=None if host.nic == network else _link(host.nic),
        topology=[{"cards": list(g.cards), "link": _link(g.link)} for g in host.topology],
    )


def _card(card: Card, count: int, type_keys: Mapping[CardType, str]) -> Document:
    return _present(
        type=type_keys[card.type],
        count=count if count > 1 else None,
        reserved=format_bytes(card.reserved_bytes, exact=True) if card.reserved_bytes else None,
        price=card.price_per_hour,
        threads=card.threads,
        cores=list(card.cores),
        uuid=card.uuid,
        instructions=card.instructions,
    )


def _link(link: Link) -> Document:
    in_bits = link.kind == "network"
    return {
        "kind": link.kind,
        "bandwidth": format_bandwidth(link.bandwidth_bytes_s, bits=in_bits, exact=True),
        "latency": format_duration(link.latency_s, exact=True),
    }


def _pin(pin: Pin) -> Document:
    return _present(
        role=pin.role,
        limits=dict(pin.limits),
        weights=pin.weights,
        kv=pin.kv,
        speculation=dict(pin.speculation or {}),
        stages=[_present(cards=list(stage.cards), layers=stage.layers) for stage in pin.stages],
    )


def _default(key: str, value: Any) -> object:
    if key in DURATION_KEYS:
        return format_duration(value, exact=True)
    return list(value) if isinstance(value, tuple) else value


def _tflops(flops: float) -> float | str:
    """A number, or text in the rare case that a float would lose its last digit."""
    exact = Decimal(str(flops)).scaleb(-12)
    return float(exact) if Decimal(str(float(exact))) == exact else str(exact)
