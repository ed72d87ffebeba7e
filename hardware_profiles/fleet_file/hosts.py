"""A fleet file's `hosts`, and the cards in them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address

from mixfleet.common.units import format_bytes, parse_bytes
from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.cards import (
    card_type,
    has_smaller_boards,
    mig_slice,
    read_figures,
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
from mixfleet.hardware_profiles.instruction_sets import INSTRUCTION_SETS
from mixfleet.hardware_profiles.links import (
    default_link_name,
    link_profile,
    read_card_link,
    read_link,
    states_latency,
)

MAX_CARDS = 1_000_000
MAX_CARDS_PER_HOST = 1024
_MAX_THREADS = 10_000
_MAX_PRICE = 1e12  # in any currency
_WHOLE_CARD_SHARE = 0.9  # of its memory: the next MIG slice down has half

_HOST_KEYS = ("name", "count", "link", "topology", "nic", "zone", "address", "interface")
_CPU_KEYS = ("threads", "cores", "instructions")
_CARD_KEYS = ("count", "memory", "reserved", "price", "uuid", "mig", "measured", *_CPU_KEYS)
_TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_COUNTED_CARDS = (
    # "2x L4", but not "4090 x2" or "7900 XT"
    re.compile(rf"(?P<count>[0-9]{{1,18}})\s*{_TIMES}\s*(?!(?i:[0-9]{{1,2}}|tx?)$)(?P<name>\S.*)"),
    re.compile(rf"(?P<name>.*\S)\s{_TIMES}\s*(?P<count>[0-9]{{1,18}})"),
    re.compile(r"(?P<count>[0-9]{1,2})\s+(?P<name>\S.*)"),  # "4 L40S", but not "6000 Ada"
)


class HostReader:
    """Reads one entry of `hosts` after another, keeping what must hold across them."""

    def __init__(self, own_types: Mapping[str, CardType], network: Link) -> None:
        self.hosts: dict[str, Host] = {}
        self.uses_network_bandwidth = False
        self.uses_network_latency = False
        self._own_types = own_types
        self._network = network
        self._entries = 0
        self._card_count = 0
        self._origins: dict[tuple[str, str], str] = {}
        self._types: dict[CardType, CardType] = {}
        self._assumed: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def assumptions(self) -> list[str]:
        """One sentence for each default that was used, naming the hosts that it went to."""
        return [text.format(_some_of(list(names))) for text, names in self._assumed.items()]

    def read(self, node: YamlNode) -> None:
        fields = node.fields("a host", ["cards"], _HOST_KEYS)
        name = read_host_name(fields["name"]) if "name" in fields else f"host{self._entries}"
        self._entries += 1
        host = self._host(name, fields)
        count = fields["count"].integer() if "count" in fields else 1
        self._card_count += count * len(host.cards)
        if self._card_count > MAX_CARDS:
            raise fields.get("count", node).error(
                f"this makes {self._card_count:,} cards, and a fleet may have at most "
                f"{MAX_CARDS:,} cards. Lower 'count', and plan one part of the fleet at a time."
            )
        if count > 1 and (host.address or any(card.uuid for card in host.cards)):
            raise fields["count"].error(
                f"{count} hosts cannot share one {'address' if host.address else 'uuid'}. "
                "List them one by one."
            )
        for each in [f"{name}-{i}" for i in range(count)] if "count" in fields else [name]:
            self._claim("host name", each, fields.get("name", node))
            self.hosts[each] = _named(host, each)

    def _claim(self, what: str, name: str, node: YamlNode) -> None:
        if first := self._origins.get((what, name)):
            raise node.error(f"the {what} '{name}' is used twice; the first is at {first}.")
        self._origins[what, name] = node.origin

    def _assume(self, text: str, host: str) -> None:
        """`text` has a {} for the hosts."""
        self._assumed[text][host] = None

    def _host(self, name: str, fields: Mapping[str, YamlNode]) -> Host:
        cards: list[Card] = []
        for item in fields["cards"].words(separator=r",|\s\+\s"):
            count, card = self._card(item, name)
            if len(cards) + count > MAX_CARDS_PER_HOST:
                raise item.error(
                    f"a host may have at most {MAX_CARDS_PER_HOST:,} cards. "
                    "For many hosts, use the host's 'count'."
                )
            cards += [card] * count
        if not cards:
            raise fields["cards"].error("a host needs at least one card.")
        types = [card.type for card in cards]
        nic, topology = fields.get("nic"), fields.get("topology")
        self.uses_network_bandwidth |= nic is None
        self.uses_network_latency |= not states_latency(nic)
        return Host(
            name=name,
            cards=tuple(cards),
            link=self._link(fields.get("link"), types, name),
            nic=read_link(nic, "network", self._network.latency_s) if nic else self._network,
            topology=tuple(_group(item, types) for item in topology.items()) if topology else (),
            address=_address(fields["address"]) if "address" in fields else None,
            **{k: fields[k].text() for k in ("zone", "interface") if k in fields},
        )

    def _link(self, node: YamlNode | None, types: Sequence[CardType], host: str) -> Link:
        if node:
            return read_card_link(node, types)
        name = default_link_name(types)
        if len(types) > 1:
            text = f"No link is given for {{}}: assumed {name}."
            if all(card.nvlink_bytes_s and not card.nvlink_pairs_only for card in types):
                text += " Such cards usually have NVLink: if so, write 'link: nvlink'."
            self._assume(text, host)
        return link_profile(name, types)

    def _card(self, node: YamlNode, host: str) -> tuple[int, Card]:
        """How many of a card there are, and the card, which has no id yet."""
        fields = node.fields("a card", ["type"], _CARD_KEYS) if node.is_mapping else {"type": node}
        count, base = self._counted_type(fields["type"])
        if "count" in fields:
            if count > 1:
                raise fields["count"].error("the count is given twice: here and in 'type'.")
            count = fields["count"].integer()
        threads, cores = _threads_and_cores(fields)
        figures = read_figures(fields)
        if measured := fields.get("measured"):
            keys = ("memory", "bandwidth", "tflops", "native")
            figures |= read_figures(measured.fields("'measured'", optional=keys))
        if base is card_type("cpu"):
            threads = threads or 1
            base = with_threads(base, threads)
            if "memory_bytes" not in figures:
                size = format_bytes(base.memory_bytes)
                self._assume(f"No memory is given for CPU cards of {{}}: assumed {size}.", host)
        elif "memory_bytes" not in figures and has_smaller_boards(base, fields["type"].text()):
            text = f"No memory is given for {base.name} cards of {{}}: assumed "
            text += f"{format_bytes(base.memory_bytes)}, but smaller boards have that name too."
            self._assume(text, host)
        if "mig" in fields and fields["mig"].flag():
            memory_bytes = figures.get("memory_bytes", base.memory_bytes)
            _check_slice(fields["mig"], base, memory_bytes)
            if "bandwidth_bytes_s" not in figures:
                self._assume(_mig_assumption(memory_bytes / base.memory_bytes), host)
            base = mig_slice(base, memory_bytes)
        own_type = replace(base, **figures)
        uuid, price = fields.get("uuid"), fields.get("price")
        if uuid:
            if count > 1:
                raise uuid.error(f"{count} cards cannot share one uuid. List them one by one.")
            self._claim("uuid", uuid.text(), uuid)
        return count, Card(
            id="",
            type=self._types.setdefault(own_type, own_type),
            reserved_bytes=_reserved(fields["reserved"], own_type) if "reserved" in fields else 0,
            price_per_hour=price.number(_MAX_PRICE, zero=True) if price else None,
            threads=threads,
            cores=cores,
            uuid=uuid.text() if uuid else None,
            instructions=_instructions(fields.get("instructions"), own_type),
        )

    def _counted_type(self, node: YamlNode) -> tuple[int, CardType]:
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


def _check_slice(node: YamlNode, whole: CardType, memory_bytes: int) -> None:
    """MIG came with the A100's 8.0, and the other chips before Hopper's 9.0 lack it."""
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


def _address(node: YamlNode) -> str:
    if not is_address(node.text()):
        raise node.mismatch("a host name or IP address, with no user, port or prefix length")
    return node.text()


def _reserved(node: YamlNode, card: CardType) -> int:
    reserved_bytes = 0 if node.text() == "0" else node.parse(parse_bytes)
    if reserved_bytes >= card.memory_bytes:
        raise node.error(
            f"reserving {node.text()} leaves nothing of this {card.name}'s "
            f"{format_bytes(card.memory_bytes)}."
        )
    return reserved_bytes


def _instructions(node: YamlNode | None, card: CardType) -> str | None:
    if node and card.device != "cpu":
        raise node.error(f"'instructions' is for CPU cards, and this is a {card.name}.")
    return node.choice("instruction set", INSTRUCTION_SETS) if node else None


def _threads_and_cores(fields: Mapping[str, YamlNode]) -> tuple[int | None, tuple[int, ...]]:
    cores: tuple[int, ...] = ()
    if node := fields.get("cores"):
        # `cores: 8` could be eight cores or core number eight.
        if isinstance(node.value, str) and node.text().isdigit():
            raise node.mismatch("core numbers, such as [0, 1] or 0-7 (a count goes in 'threads')")
        cores = read_indices(node)
    threads = fields["threads"].integer(most=_MAX_THREADS) if "threads" in fields else len(cores)
    return threads or None, cores


def read_indices(node: YamlNode) -> tuple[int, ...]:
    """Numbers and ranges with both ends included, as `taskset` and `nvidia-smi` write them."""
    indices: dict[int, None] = {}
    for item in node.words():
        match = re.fullmatch(r"([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?", item.text())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise item.mismatch("numbers or ranges, such as [0, 1] or 0-3")
        for index in span:
            if index in indices:
                raise item.error(f"{index} is listed twice.")
            indices[index] = None
    return tuple(indices)


def _group(node: YamlNode, types: Sequence[CardType]) -> LinkedGroup:
    fields = node.fields("a topology group", ["cards", "link"])
    indices = read_indices(fields["cards"])
    if len(indices) < 2:
        raise fields["cards"].error("a topology group needs at least two cards.")
    if max(indices) >= len(types):
        raise fields["cards"].error(
            f"there is no card {max(indices)}: this host's cards are 0 to {len(types) - 1}."
        )
    return LinkedGroup(indices, read_card_link(fields["link"], [types[i] for i in indices]))


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
