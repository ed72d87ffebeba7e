"""A fleet as plain data: hosts, their cards, and the links between them."""

from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Literal

LinkKind = Literal["nvlink", "pcie", "network", "custom"]
Role = Literal["both", "prefill", "decode"]


@dataclass(frozen=True)
class CardType:
    """A kind of accelerator. Rates are dense peaks, and None where it lacks the format."""

    name: str
    device: str  # a torch device type
    memory_bytes: int  # the total that torch reports, which is less than the name suggests
    bandwidth_bytes_s: float
    fp32_flops: float | None = None
    fp16_flops: float | None = None
    bf16_flops: float | None = None
    fp8_flops: float | None = None
    int8_flops: float | None = None
    compute_capability: float | None = None
    pcie_generation: int | None = None
    nvlink_bytes_s: float | None = None  # each way
    source: str = field(default="", compare=False)
    nvlink_pairs_only: bool = False  # a PCIe card's NVLink is a bridge to one neighbour
    # Speed constants of the native engine, by name, that were fitted to steps on this very card.
    native_speed: tuple[tuple[str, float], ...] = ()
    rocm: bool = False  # an AMD card, which torch calls cuda too
    mig: bool = False  # a slice of a card, which has no link to any other
    fp4_flops: float | None = None
    rated_power_w: float | None = None  # the board's rated power
    power_limit_w: float | None = None  # a limit that its owner set
    pcie_lanes: int = 16
    pcie_p2p: bool = True  # whether its maker's driver allows peer-to-peer access over PCIe

    def __hash__(self) -> int:
        return hash((self.name, self.bandwidth_bytes_s))  # quick, for fleets of 100,000 cards

    @property
    def platform(self) -> str:
        """The build of torch or vLLM that it takes. Files give this as `device`."""
        return "rocm" if self.rocm else self.device

    def flops(self, number_format: str) -> float | None:
        """Return the peak rate in fp32, fp16, bf16, fp8, fp4 or int8."""
        rate: float | None = getattr(self, f"{number_format}_flops")
        return rate


def torch_device(platform: str) -> str:
    """Return the torch device type of a platform."""
    return "cuda" if platform == "rocm" else platform


@dataclass(frozen=True)
class Link:
    """A connection between cards, or between hosts."""

    kind: LinkKind
    bandwidth_bytes_s: float  # each way
    latency_s: float  # one way
    p2p: bool | None = None  # whether its cards reach each other's memory; None if nobody said
    # Where NVLink joins some of its cards, as in bridged pairs: how many sets are left for it to
    # join. `Host.link_among` works this out, and no file gives it.
    nvlink_islands: int | None = None

    def among(self, card_types: Iterable[CardType]) -> "Link":
        """Return the link as these cards have it: with no `p2p` if they rule it out.

        Over PCIe, NVIDIA's driver gives peer-to-peer access only to cards with the same chip,
        and never to GeForce cards. For the rest it depends on the host, so it stays unknown.
        """
        if self.p2p is not None or self.kind in ("nvlink", "network"):
            return self
        cards = list(card_types)
        if len({card.name for card in cards}) > 1 or not all(card.pcie_p2p for card in cards):
            return replace(self, p2p=False)
        return self


@dataclass(frozen=True)
class Card:
    """One accelerator of a host, or a share of its CPU."""

    id: str  # host/index
    type: CardType  # with this card's own memory, threads and measured figures applied
    reserved_bytes: int = 0
    price_per_hour: float | None = None
    threads: int | None = None
    cores: tuple[int, ...] = ()
    uuid: str | None = None
    instructions: str | None = None  # the newest instruction set that a CPU card may use

    @property
    def host(self) -> str:
        return self.id.rpartition("/")[0]

    @property
    def index(self) -> int:
        return int(self.id.rpartition("/")[2])

    @property
    def free_bytes(self) -> int:
        return self.type.memory_bytes - self.reserved_bytes


card_without_id = attrgetter(*(each.name for each in fields(Card)[1:]))


@dataclass(frozen=True)
class LinkedGroup:
    """Cards of one host, by index, with a link of their own."""

    cards: tuple[int, ...]
    link: Link


@dataclass(frozen=True)
class Host:
    """One machine: its cards, the links among them, and its NIC."""

    name: str
    cards: tuple[Card, ...]
    link: Link  # between any two of its cards
    nic: Link  # shared by all of its cards
    zone: str = "default"
    topology: tuple[LinkedGroup, ...] = ()
    address: str | None = None
    interface: str | None = None
    kv_offload_bytes: int = 0  # of its own memory, in which replicas may keep cached prefixes

    @property
    def kv_offload_bytes_per_card(self) -> int:
        return self.kv_offload_bytes // len(self.cards)

    def link_among(self, indices: Iterable[int]) -> Link:
        """Return the fastest link that joins all of these cards, as they have it."""
        wanted = set(indices)
        links = [group.link for group in self.topology if wanted.issubset(group.cards)]
        types = [self.cards[index].type for index in wanted]
        fastest = max(
            (link.among(types) for link in [*links, self.link]),
            key=lambda link: (link.bandwidth_bytes_s, bool(link.p2p), -link.latency_s),
        )
        if fastest.kind != "nvlink" and 1 < (islands := self._islands(wanted)) < len(wanted):
            return replace(fastest, nvlink_islands=islands)
        return fastest

    def _islands(self, indices: set[int]) -> int:
        """Count the sets that NVLink joins these cards into. A card without it is a set."""
        islands, left = 0, set(indices)
        for group in self.topology:
            if group.link.kind == "nvlink" and left.intersection(group.cards):
                islands += 1
                left.difference_update(group.cards)
        return islands + len(left)


@dataclass(frozen=True)
class ZoneLink:
    """A link whose bandwidth, each way, is shared by all traffic between two zones."""

    between: tuple[str, str]
    link: Link


@dataclass(frozen=True)
class PinnedStage:
    """The cards of one stage of a pin, and its number of layers if the user chose that."""

    cards: tuple[str, ...]
    layers: int | None = None


@dataclass(frozen=True)
class Pin:
    """A replica that the user placed. The solver fills in what is left out."""

    stages: tuple[PinnedStage, ...]
    role: Role = "both"
    limits: Mapping[str, int] = field(default_factory=dict)
    weights: str | None = None
    kv: str | None = None
    speculation: Mapping[str, str | float] | None = None
    origin: str = field(default="", compare=False)  # file:line, for messages
    model: str | None = None  # the name of an entry of `models`
    is_running: bool = False  # so what it leaves out of its formats is the checkpoint's own

    @property
    def cards(self) -> tuple[str, ...]:
        return tuple(card for stage in self.stages for card in stage.cards)


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """What a fleet file describes, with every default filled in."""

    name: str
    hosts: tuple[Host, ...]
    zone_links: tuple[ZoneLink, ...] = ()
    pins: tuple[Pin, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)  # flags of `plan`, parsed
    models: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # likewise, by name
    current: tuple[Pin, ...] = ()  # what runs today
    taken: frozenset[str] = frozenset()  # cards of its hosts that are other models'
    assumptions: tuple[str, ...] = field(default=(), compare=False)  # what the file left out

    @cached_property
    def cards(self) -> dict[str, Card]:
        """Its cards by id, without those that are taken."""
        return {c.id: c for host in self.hosts for c in host.cards if c.id not in self.taken}

    @cached_property
    def hosts_by_name(self) -> dict[str, Host]:
        return {host.name: host for host in self.hosts}

    def host_of(self, card_id: str) -> Host:
        return self.hosts_by_name[self.cards[card_id].host]

    def price_of(self, cards: Iterable[str]) -> float | None:
        """The price of these cards for an hour. None unless each has one."""
        prices = [self.cards[card].price_per_hour for card in cards]
        return None if None in prices else sum(sorted(filter(None, prices)), 0.0)

    def cost_of(self, cards: Collection[str]) -> float:
        """What the cost objective counts: the cards' price, or without one their number."""
        price = self.price_of(cards)
        return len(cards) if price is None else price

    def only(self, cards: Set[str]) -> "Fleet":
        """The fleet with these cards alone, and so without the hosts that have none of them."""
        hosts = tuple(host for host in self.hosts if any(c.id in cards for c in host.cards))
        zones = {host.zone for host in hosts}
        return replace(
            self,
            hosts=hosts,
            zone_links=tuple(link for link in self.zone_links if zones.issuperset(link.between)),
            current=(),
            taken=frozenset(c.id for host in hosts for c in host.cards if c.id not in cards),
        )

    def zone_link(self, zone: str, other: str) -> Link | None:
        return next((z.link for z in self.zone_links if set(z.between) == {zone, other}), None)
