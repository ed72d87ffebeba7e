"""Expands a fleet file's `hosts` into hosts and cards, and checks them against each other."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address

from mixfleet.common.units import format_bytes
from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.cards import (
    board_with,
    card_type,
    has_smaller_boards,
    mig_slice,
    profile_of,
    with_threads,
)
from mixfleet.hardware_profiles.fleet import (
    Card,
    CardType,
    Host,
    Link,
    LinkedGroup,
    card_without_id,
)
from mixfleet.hardware_profiles.fleet_file.schema import CardEntry, GroupEntry, HostEntry
from mixfleet.hardware_profiles.links import (
    CUSTOM_LINK_LATENCY_S,
    CardLinkEntry,
    default_link_name,
    link_profile,
)

MAX_CARDS = 1_000_000
MAX_CARDS_PER_HOST = 1024
_WHOLE_CARD_SHARE = 0.9  # of its memory: the next MIG slice down has half

_TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_COUNTED_CARDS = (
    # "2x L4", but not "4090 x2" or "7900 XT"
    re.compile(
        rf"(?P<count>[0-9]{{1,18}})\s*{_TIMES}\s*(?![0-9]{{1,2}}$|(?i:tx?)\b)(?P<name>\S.*)"
    ),
    re.compile(rf"(?P<name>.*\S)\s{_TIMES}\s*(?P<count>[0-9]{{1,18}})"),
    re.compile(r"(?P<count>[0-9]{1,2})\s+(?P<name>\S.*)"),  # "4 L40S", but not "6000 Ada"
)


class HostReader:
    """Reads one entry of `hosts` after another, keeping what must hold across them."""

    def __init__(self, own_types: Mapping[str, CardType], network: Link) -> None:
        self.hosts: dict[str, Host] = {}
        self._own_types = own_types
        self._network = network
        self._entries = 0
        self._card_count = 0
        self._origins: dict[tuple[str, str], str] = {}
        self._types: dict[CardType, CardType] = {}
        self._assumed: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def assumptions(self) -> list[str]:
        """Return a sentence for each default that was used, naming the hosts that it went to."""
        return [text.format(_some_of(list(names))) for text, names in self._assumed.items()]

    def read(self, entry: HostEntry) -> None:
        """Add the hosts that an entry stands for."""
        name = read_host_name(entry.at("name")) if entry.name else f"host{self._entries}"
        self._entries += 1
        host, count = self._host(name, entry), entry.count or 1
        self._card_count += count * len(host.cards)
        if self._card_count > MAX_CARDS:
            raise entry.at("count").error(
                f"this makes {self._card_count:,} cards, and a fleet may have at most "
                f"{MAX_CARDS:,} cards. Lower 'count', and plan one part of the fleet at a time."
            )
        if count > 1 and (host.address or any(card.uuid for card in host.cards)):
            raise entry.at("count").error(
                f"{count} hosts cannot share one {'address' if host.address else 'uuid'}. "
                "List them one by one."
            )
        for each in [f"{name}-{i}" for i in range(count)] if entry.count else [name]:
            self._claim("host name", each, entry.at("name"))
            self.hosts[each] = _named(host, each)

    def _claim(self, what: str, name: str, node: YamlNode) -> None:
        if first := self._origins.get((what, name)):
            raise node.error(f"the {what} '{name}' is used twice; the first is at {first}.")
        self._origins[what, name] = node.origin

    def _assume(self, text: str, host: str) -> None:
        """Record a default that a host got. `text` has a {} for the hosts' names."""
        self._assumed[text][host] = None

    def _host(self, name: str, entry: HostEntry) -> Host:
        cards: list[Card] = []
        for item in entry.cards:
            count, card = self._card(item, name)
            if len(cards) + count > MAX_CARDS_PER_HOST:
                raise item.at().error(
                    f"a host may have at most {MAX_CARDS_PER_HOST:,} cards. "
                    "For many hosts, use the host's 'count'."
                )
            cards += [card] * count
        if not cards:
            raise entry.at("cards").error("a host needs at least one card.")
        if entry.address and not is_address(entry.address):
            raise entry.at("address").mismatch(
                "a host name or IP address, with no user, port or prefix length"
            )
        types, network = [card.type for card in cards], self._network
        link = _card_link(entry, types) if entry.link else self._default_link(types, name)
        if link.p2p is None and _lacks_p2p(link, types):
            self._assume(
                "No p2p (peer-to-peer access) is given for {}: assumed that GeForce or unlike "
                "cards exchange data through the host's memory, which is slower.",
                name,
            )
        return Host(
            name=name,
            cards=tuple(cards),
            link=link,
            nic=entry.nic.to_link("network", network.latency_s) if entry.nic else network,
            zone=entry.zone,
            topology=tuple(_group(group, types) for group in entry.topology),
            address=entry.address,
            interface=entry.interface,
            kv_offload_bytes=entry.kv_offload,
        )

    def _default_link(self, types: Sequence[CardType], host: str) -> Link:
        name = default_link_name(types)
        if len(types) > 1:
            text = f"No link is given for {{}}: assumed {name}."
            if all(card.nvlink_bytes_s and not card.nvlink_pairs_only for card in types):
                text += " Such cards usually have NVLink: if so, write 'link: nvlink'."
            self._assume(text, host)
        return link_profile(name, types)

    def _card(self, entry: CardEntry, host: str) -> tuple[int, Card]:
        """Return how many of a card there are, and the card, which has no id yet."""
        count, base = self._counted_type(entry.at("type"))
        if entry.count and count > 1:
            raise entry.at("count").error("the count is given twice: here and in 'type'.")
        count = entry.count or count
        threads = entry.threads or len(entry.cores) or None
        figures = entry.measured.type_fields() if entry.measured else {}
        if entry.memory:
            figures.setdefault("memory_bytes", entry.memory)
        if "memory_bytes" in figures and not entry.mig:
            base = board_with(base, figures["memory_bytes"])
        reserved_bytes = self._reserved_bytes(entry, base, figures.get("memory_bytes"), host)
        if entry.power_limit:
            figures["power_limit_w"] = entry.power_limit
        if base is card_type("cpu"):
            threads = threads or 1
            base = with_threads(base, threads)
            if "memory_bytes" not in figures:
                size = format_bytes(base.memory_bytes)
                self._assume(f"No memory is given for CPU cards of {{}}: assumed {size}.", host)
        elif "memory_bytes" not in figures and has_smaller_boards(base, entry.type):
            text = f"No memory is given for {base.name} cards of {{}}: assumed "
            text += f"{format_bytes(base.memory_bytes)}, but smaller boards have that name too."
            self._assume(text, host)
        if entry.mig:
            memory_bytes = figures.get("memory_bytes", base.memory_bytes)
            _check_slice(entry.at("mig"), base, memory_bytes)
            if "bandwidth_bytes_s" not in figures:
                self._assume(_mig_assumption(memory_bytes / base.memory_bytes), host)
            base = mig_slice(base, memory_bytes)
        own_type = replace(base, **figures)
        _check_card(entry, own_type, count)
        if entry.uuid:
            self._claim("uuid", entry.uuid, entry.at("uuid"))
        return count, Card(
            id="",
            type=self._types.setdefault(own_type, own_type),
            reserved_bytes=reserved_bytes,
            price_per_hour=entry.price,
            threads=threads,
            cores=entry.cores,
            uuid=entry.uuid,
            instructions=entry.instructions,
        )

    def _reserved_bytes(
        self, entry: CardEntry, card: CardType, memory_bytes: int | None, host: str
    ) -> int:
        """Return the memory to leave alone: by default none, unless the host lives in it too."""
        profile = profile_of(card)
        if "reserved" in entry.given() or not profile or not profile.reserved_bytes:
            return entry.reserved
        reserved_bytes = min(profile.reserved_bytes, (memory_bytes or card.memory_bytes) // 2)
        text = f"The {card.name} of {{}} shares its memory with the host, which is assumed to need "
        self._assume(f"{text}{format_bytes(reserved_bytes)}. 'reserved' changes that.", host)
        return reserved_bytes

    def _counted_type(self, node: YamlNode) -> tuple[int, CardType]:
        """Read a type of card with an optional count, such as "4x L40S"."""
        text = node.text()
        if text in self._own_types:
            return 1, self._own_types[text]
        if text.isdigit() and len(text) <= 2:
            raise node.mismatch(f"a type of card as well as a count, such as '{text}x L40S'")
        match = next(filter(None, (form.fullmatch(text) for form in _COUNTED_CARDS)), None)
        count, name = (int(match["count"]), match["name"]) if match else (1, text)
        if not count:
            raise node.error(f"'{text}' is no cards at all. Remove it.")
        return count, node.parse(lambda _: card_type(name, self._own_types))


def _lacks_p2p(link: Link, types: Sequence[CardType]) -> bool:
    accelerators = [card for card in types if card.device != "cpu" and not card.mig]
    return len(accelerators) > 1 and link.among(accelerators).p2p is False


def _check_card(entry: CardEntry, card: CardType, count: int) -> None:
    if entry.uuid and count > 1:
        raise entry.at("uuid").error(f"{count} cards cannot share one uuid. List them one by one.")
    if entry.reserved >= card.memory_bytes:
        raise entry.at("reserved").error(
            f"reserving {entry.at('reserved').text()} leaves nothing of this {card.name}'s "
            f"{format_bytes(card.memory_bytes)}."
        )
    if entry.instructions and card.device != "cpu":
        raise entry.at("instructions").error(
            f"'instructions' is for CPU cards, and this is a {card.name}."
        )


def _check_slice(node: YamlNode, whole: CardType, memory_bytes: int) -> None:
    # MIG came with the A100's 8.0, and the other chips before Hopper's 9.0 lack it.
    capability = whole.compute_capability or 8.0
    if whole.platform != "cuda" or (capability != 8.0 and capability < 9.0):
        raise node.error(f"{whole.name} cards have no MIG.")
    if memory_bytes * _WHOLE_CARD_SHARE > whole.memory_bytes:
        size = format_bytes(whole.memory_bytes)
        raise node.error(f"a slice cannot have more memory than the whole card's {size}.")


def _mig_assumption(memory_share: float) -> str:
    speed = f"{memory_share:.0%} of the card's speed, which is their share of its memory"
    if memory_share > _WHOLE_CARD_SHARE:
        speed = "the whole card's speed, which a smaller slice does not have"
    return f"No speed is given for MIG slices of {{}}: assumed {speed}."


def _named(host: Host, name: str) -> Host:
    # Spelled out because `replace` takes several times as long, and this runs for every card.
    cards = tuple(Card(f"{name}/{i}", *card_without_id(card)) for i, card in enumerate(host.cards))
    return replace(host, name=name, cards=cards)


def read_host_name(node: YamlNode) -> str:
    name = node.text()
    if "/" in name or "," in name or not name.isprintable() or len(name) > 253:
        raise node.mismatch("a name of at most 253 characters, without '/' or ','")
    return name


def is_address(text: str) -> bool:
    """Whether it has the form of an IP address or a host name. A resolver takes 007 for 0.0.0.7."""
    try:
        ip_address(text)
    except ValueError:
        return bool(re.fullmatch(r"(?![0-9.]+$)\w[\w-]*(\.[\w-]+)*\.?", text))
    return True


def _group(entry: GroupEntry, types: Sequence[CardType]) -> LinkedGroup:
    if len(entry.cards) < 2:
        raise entry.at("cards").error("a topology group needs at least two cards.")
    if max(entry.cards) >= len(types):
        raise entry.at("cards").error(
            f"there is no card {max(entry.cards)}: this host's cards are 0 to {len(types) - 1}."
        )
    return LinkedGroup(entry.cards, _card_link(entry, [types[i] for i in entry.cards]))


def _card_link(entry: HostEntry | GroupEntry, types: Sequence[CardType]) -> Link:
    if isinstance(entry.link, CardLinkEntry):
        return entry.link.to_link("custom", CUSTOM_LINK_LATENCY_S)
    return entry.at("link").parse(lambda name: link_profile(name, types))


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
