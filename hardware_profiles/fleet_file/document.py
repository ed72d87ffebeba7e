"""Writes a fleet as JSON-ready data in the fleet file's own format.

Every card type and link is spelled out, so a saved plan outlives changes to the built-in profiles.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import groupby
from operator import attrgetter
from typing import Any

from mixfleet.common.validation import adapter
from mixfleet.hardware_profiles.cards import RATE_FORMATS, CardTypeEntry, Rates, fold_name
from mixfleet.hardware_profiles.fleet import Card, CardType, Fleet, Host, Link, Pin, card_without_id
from mixfleet.hardware_profiles.fleet_file.defaults import Defaults, ModelEntry
from mixfleet.hardware_profiles.fleet_file.schema import (
    CardEntry,
    FleetFile,
    GroupEntry,
    HostEntry,
    LimitsEntry,
    PinEntry,
    SpeculationEntry,
    StageEntry,
    ZoneLinkEntry,
)
from mixfleet.hardware_profiles.links import CardLinkEntry, LinkEntry

_host_without_cards = attrgetter(
    "link", "nic", "zone", "topology", "address", "interface", "kv_offload_bytes"
)


def fleet_to_document(fleet: Fleet) -> dict[str, Any]:
    """Return data that `fleet_from_document` reads back as an equal fleet."""
    runs = list(_fold(fleet.hosts))
    type_keys = _type_keys([host for host, _ in runs])
    network = Counter(host.nic for host, _ in runs).most_common(1)[0][0]
    flags: Any = fleet.defaults
    models: Any = fleet.models
    file = FleetFile(
        name=fleet.name,
        defaults=Defaults(**flags) if flags else None,
        models=tuple(ModelEntry(name=name, **own) for name, own in models.items()),
        network=LinkEntry.of(network),
        card_types={key: _card_type(card, key) for card, key in type_keys.items()},
        hosts=tuple(_host(host, count, network, type_keys) for host, count in runs),
        links=tuple(ZoneLinkEntry.of(zone.link, between=zone.between) for zone in fleet.zone_links),
        pin=tuple(map(_pin, fleet.pins)),
        current=tuple(map(_pin, fleet.current)),
    )
    return dict(adapter(FleetFile).dump_python(file, mode="json", exclude_defaults=True))


def _card_type(card: CardType, key: str) -> CardTypeEntry:
    rates = {name: rate for name in RATE_FORMATS if (rate := card.flops(name))}
    return CardTypeEntry(
        name=None if card.name == key else card.name,
        device=card.platform,
        memory=card.memory_bytes,
        bandwidth=card.bandwidth_bytes_s,
        tflops=Rates(**{name: Decimal(str(rate)).scaleb(-12) for name, rate in rates.items()}),
        compute_capability=card.compute_capability,
        pcie_generation=card.pcie_generation,
        pcie_lanes=card.pcie_lanes,
        pcie_p2p=card.pcie_p2p,
        rated_power=card.rated_power_w,
        power_limit=card.power_limit_w,
        nvlink=card.nvlink_bytes_s,
        nvlink_pairs_only=card.nvlink_pairs_only,
        mig=card.mig,
        native=dict(card.native_speed) or None,
    )


def _fold(hosts: Sequence[Host]) -> Iterator[tuple[Host, int]]:
    """Yield the first host and the length of each run that `count` would expand to."""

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
    """Give each card type a key. Cards of one name can differ, by memory or threads."""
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


def _host(host: Host, count: int, network: Link, type_keys: Mapping[CardType, str]) -> HostEntry:
    runs = [list(run) for _, run in groupby(host.cards, card_without_id)]
    return HostEntry(
        name=host.name[:-2] if count > 1 else host.name,
        count=count if count > 1 else None,
        zone=host.zone,
        address=host.address,
        interface=host.interface,
        cards=tuple(_card(run[0], len(run), type_keys) for run in runs),
        link=CardLinkEntry.of(host.link),
        nic=None if host.nic == network else LinkEntry.of(host.nic),
        topology=tuple(
            GroupEntry(cards=g.cards, link=CardLinkEntry.of(g.link)) for g in host.topology
        ),
        kv_offload=host.kv_offload_bytes,
    )


def _card(card: Card, count: int, type_keys: Mapping[CardType, str]) -> CardEntry:
    return CardEntry(
        type=type_keys[card.type],
        count=count if count > 1 else None,
        reserved=card.reserved_bytes,
        price=card.price_per_hour,
        threads=card.threads,
        cores=card.cores,
        uuid=card.uuid,
        instructions=card.instructions,
    )


def _pin(pin: Pin) -> PinEntry:
    speculation: Any = pin.speculation
    return PinEntry(
        model=pin.model,
        role=pin.role,
        limits=LimitsEntry(**pin.limits) if pin.limits else None,
        weights=pin.weights,
        kv=pin.kv,
        speculation=SpeculationEntry(**speculation) if speculation else None,
        stages=tuple(StageEntry(cards=stage.cards, layers=stage.layers) for stage in pin.stages),
    )
