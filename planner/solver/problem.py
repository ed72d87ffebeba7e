"""What the solver is given: the fleet by counts, and the pipelines that its cards can form.

Identical hosts make a class. Within a host, interchangeable cards make a card class, and a slot is
the index of one. The solver counts hosts and cards, and never names them.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from itertools import chain, pairwise, product
from math import prod

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, CardType, Fleet, Host, Link
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.sharding import divides_evenly, max_ranks, split_stage
from mixfleet.planner.plan.placement import Shard
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology
from mixfleet.planner.twins import card_twins, link_twins

MAX_STAGES = 32
MAX_TENSOR_PARALLEL = 16
_MOST_MIXES = 64  # of one host's cards; beyond it, only the likely ones are tried

Counts = tuple[int, ...]  # of cards, for each slot of one host
Segment = tuple[int, ...]  # consecutive stages on one host, as indices into `Inventory.groups`
PipelineTemplate = tuple[Segment, ...]  # a replica's stages in order, without layers or real hosts


@dataclass(frozen=True)
class CardClass:
    """Cards of a host that can stand in for one another."""

    type: CardType
    free_bytes: int
    price_per_hour: float | None
    linked_groups: frozenset[int]  # indices into the host's topology


@dataclass(frozen=True, eq=False)
class HostClass:
    """Hosts with the same zone, and the same cards and links or their near twins."""

    slots: tuple[CardClass, ...]
    hosts: tuple[Host, ...]
    cards: tuple[tuple[tuple[Card, ...], ...], ...]  # by host, then by slot

    @property
    def name(self) -> str:
        """That of its first host, which stands for the class in the network's topology."""
        return self.hosts[0].name

    @property
    def zone(self) -> str:
        return self.hosts[0].zone

    @cached_property
    def counts(self) -> Counts:
        return tuple(map(len, self.cards[0]))

    def link_among(self, slots: Iterable[int]) -> Link:
        """The link among one card for each time that a slot is named."""
        taken = (self.cards[0][slot][:count] for slot, count in Counter(slots).items())
        return self.hosts[0].link_among(card.index for cards in taken for card in cards)


SlotKey = tuple[HostClass, int]
Piece = tuple[HostClass, Counts]  # cards that must share a host


@dataclass(frozen=True, eq=False)
class TpGroup:
    """Cards of one host that share a stage by tensor parallelism."""

    host: HostClass
    slots: tuple[int, ...]  # of each rank
    shards: tuple[Shard, ...]

    @cached_property
    def cards(self) -> tuple[CardClass, ...]:
        return tuple(self.host.slots[slot] for slot in self.slots)

    @cached_property
    def counts(self) -> Counts:
        return tuple(self.slots.count(slot) for slot in range(len(self.host.slots)))

    @property
    def free_bytes(self) -> int:
        return sum(card.free_bytes for card in self.cards)


def host_classes(fleet: Fleet, cards: Collection[str], *, apart: bool = False) -> list[HostClass]:
    """Classes of the hosts that have any of these cards, in an order that ignores their names.

    With `apart`, each host is a class of its own.
    """
    used = [host for host in fleet.hosts if any(card.id in cards for card in host.cards)]
    twins = card_twins(fleet.cards[card].type for card in cards)
    links = link_twins(link for host in used for link in _links(host))

    @cache
    def slot_of(card: CardType, reserved: int, price: float | None, *linked: int) -> CardClass:
        return CardClass(twins[card], twins[card].memory_bytes - reserved, price, frozenset(linked))

    members: dict[object, list[tuple[Host, dict[CardClass, list[Card]]]]] = defaultdict(list)
    for host in used:
        by_slot: dict[CardClass, list[Card]] = defaultdict(list)
        for card in host.cards:
            if card.id in cards:
                linked = [i for i, group in enumerate(host.topology) if card.index in group.cards]
                slot = slot_of(card.type, card.reserved_bytes, card.price_per_hour, *linked)
                by_slot[slot].append(card)
        contents = frozenset((slot, len(alike)) for slot, alike in by_slot.items())
        key = contents, host.zone, *map(links.get, _links(host)), host.kv_offload_bytes_per_card
        members[host.name if apart else key].append((host, by_slot))
    classes = []
    for alike in members.values():
        alike.sort(key=lambda member: _weakest_first(member[0]))
        slots = tuple(sorted(alike[0][1], key=_slot_order))
        held = tuple(tuple(tuple(by_slot[slot]) for slot in slots) for _, by_slot in alike)
        classes.append(HostClass(slots, tuple(host for host, _ in alike), held))
    return sorted(classes, key=_class_order)


def _links(host: Host) -> list[Link]:
    return [host.nic, host.link, *(group.link for group in host.topology)]


def _weakest_first(host: Host) -> tuple[float, ...]:
    links = ((link.bandwidth_bytes_s, -link.latency_s) for link in _links(host))
    return (*chain.from_iterable(links), *(card.type.bandwidth_bytes_s for card in host.cards))


def _slot_order(slot: CardClass) -> tuple[float, int, str]:
    rest = (astuple(slot.type), slot.price_per_hour, sorted(slot.linked_groups))
    return -slot.type.bandwidth_bytes_s, -slot.free_bytes, repr(rest)


def _class_order(host: HostClass) -> tuple[object, ...]:
    sample = host.hosts[0]
    links = (sample.nic, sample.link, [group.link for group in sample.topology])
    slots = [*map(_slot_order, host.slots)]
    return host.zone, slots, host.counts, repr(links), sample.kv_offload_bytes_per_card


def groups_of(host: HostClass, architecture: Architecture, *, even: bool) -> Iterator[TpGroup]:
    """Every stage that one such host can form. `even` keeps to equal shards."""
    for counts in _mixes(host):
        slots = tuple(slot for slot, count in enumerate(counts) for _ in range(count))
        yield from shardings(host, slots, architecture, even=even)


def shardings(
    host: HostClass, slots: tuple[int, ...], architecture: Architecture, *, even: bool
) -> list[TpGroup]:
    """The ways to shard a stage over cards: by bandwidth, by arithmetic and by memory."""
    cards = [host.slots[slot] for slot in slots]
    if len({card.type.platform for card in cards}) > 1 or len(cards) > max_ranks(architecture):
        return []
    if len(cards) > 1 and any(card.type.mig for card in cards):
        return []
    proportions: list[Sequence[float]] = [
        [card.type.bandwidth_bytes_s for card in cards],
        [max(card.type.flops(name) or 0 for name in FLOAT_FORMATS) for card in cards],
        [card.free_bytes for card in cards],
    ]
    if even:
        proportions = [[1] * len(cards)] if divides_evenly(architecture, len(cards)) else []
    cuts = dict.fromkeys(split_stage(architecture, weights) for weights in proportions)
    return [TpGroup(host, slots, shards) for shards in cuts]


def _mixes(host: HostClass) -> list[Counts]:
    """How many cards a stage may take from each slot."""
    mixes: Iterable[Counts]
    if prod(count + 1 for count in host.counts) <= _MOST_MIXES:
        mixes = product(*(range(count + 1) for count in host.counts))
    else:
        # Runs of neighbours, in an order that keeps like and linked cards together.
        line = [slot for slot, count in enumerate(host.counts) for _ in range(count)]
        runs = (
            Counter(line[start : start + size])
            for size in range(1, len(line) + 1)
            for start in range(0, len(line) - size + 1, size)
        )
        slots = range(len(host.slots))
        # No one order has all the linked groups of a mesh as runs.
        linked = (
            tuple(host.counts[s] if group in host.slots[s].linked_groups else 0 for s in slots)
            for group in range(len(host.hosts[0].topology))
        )
        mixes = dict.fromkeys([*(tuple(run[slot] for slot in slots) for run in runs), *linked])
    return sorted((mix for mix in mixes if 1 <= sum(mix) <= MAX_TENSOR_PARALLEL), key=sum)


def stages_of(template: PipelineTemplate) -> tuple[int, ...]:
    return tuple(chain.from_iterable(template))


@dataclass(frozen=True)
class Problem:
    fleet: Fleet
    architecture: Architecture
    engine: EngineProfile
    draft: Architecture | None = None  # of the draft model, if one may be used
    max_weight_share: float = 1.0
    name: str = ""  # of the model, where several share the fleet

    @cached_property
    def topology(self) -> Topology:
        """That of the real hosts."""
        return Topology(self.fleet)

    def maker_refusal(self, host: Host, card: CardType) -> str | None:
        """Why this card must stay idle beside another maker's, on the same host.

        A host's torch, or its vLLM, is built for one maker: that of its pins, or of most memory.
        """
        gpus = [each for each in host.cards if each.type.device != "cpu"]
        if self.engine.server == "none" or card.device == "cpu":
            return None
        if all(each.type.platform == card.platform for each in gpus):
            return None
        pinned = {id for pin in self.fleet.pins for stage in pin.stages for id in stage.cards}
        free_bytes: Counter[str] = Counter()
        for each in [each for each in gpus if each.id in pinned] or gpus:
            free_bytes[each.type.platform] += each.free_bytes
        if (chosen := max(sorted(free_bytes), key=free_bytes.__getitem__)) == card.platform:
            return None
        return f"a host's torch drives one maker's cards, and on {host.name} those are {chosen}"


class Inventory:
    """Some of a fleet's cards, and the stages that they can form."""

    def __init__(
        self, fleet: Fleet, classes: Sequence[HostClass], groups: Iterable[TpGroup]
    ) -> None:
        self.classes = classes
        self.groups = list(groups)
        self.topology = Topology(fleet, [host.hosts[0] for host in classes])
        self.zones = list(dict.fromkeys(host.zone for host in classes))
        self.stock = {(h, s): n * len(h.hosts) for h in classes for s, n in enumerate(h.counts)}
        self._class_sizes = {("host", host.name): len(host.hosts) for host in classes}
        # The search asks these for every template.
        self.counts, self.fits_a_host = cache(self._counts), cache(self._fits_a_host)
        self.route, self.hops = cache(self._route), cache(self._hops)
        self.cards, self.pieces = cache(self._cards), cache(self._pieces)
        self.holds = cache(self._holds)

    @classmethod
    def of(cls, problem: Problem, classes: Sequence[HostClass]) -> "Inventory":
        even = capabilities_of(problem.engine).uniform_layout
        groups = (g for host in classes for g in groups_of(host, problem.architecture, even=even))
        return cls(problem.fleet, classes, groups)

    def pooled(self, channel: NetworkChannel) -> int:
        """How many real channels it stands for: a class's NIC is that of each of its hosts."""
        return self._class_sizes.get(channel.source, self._class_sizes.get(channel.target, 1))

    def host_of(self, segment: Segment) -> HostClass:
        return self.groups[segment[0]].host

    def _counts(self, segment: Segment) -> Counts:
        """The cards that it takes from each slot of its host."""
        return tuple(map(sum, zip(*(self.groups[group].counts for group in segment), strict=True)))

    def _fits_a_host(self, segment: Segment) -> bool:
        host = self.host_of(segment)
        return all(self.groups[group].host is host for group in segment) and all(
            taken <= have for taken, have in zip(self.counts(segment), host.counts, strict=True)
        )

    def _cards(self, template: PipelineTemplate) -> Counter[SlotKey]:
        groups = [self.groups[group] for group in stages_of(template)]
        return Counter([(group.host, slot) for group in groups for slot in group.slots])

    def _pieces(self, template: PipelineTemplate) -> Counter[Piece]:
        return Counter((self.host_of(segment), self.counts(segment)) for segment in template)

    def _holds(self, template: PipelineTemplate) -> bool:
        """Whether it has a depth that is allowed, and there are cards for one replica of it."""
        if not 1 <= len(stages_of(template)) <= MAX_STAGES:
            return False
        return all(map(self.fits_a_host, template)) and all(
            count <= self.stock[slot] for slot, count in self.cards(template).items()
        )

    def _route(self, source: int, target: int, *, same_host: bool) -> NetworkPath:
        one, other = self.groups[source], self.groups[target]
        if not same_host:
            return self.topology.between(one.host.hosts[0], other.host.hosts[0])
        link = one.host.link_among((one.slots[0], other.slots[0]))
        return NetworkPath(link.bandwidth_bytes_s, link.latency_s)

    def _hops(self, template: PipelineTemplate) -> list[NetworkPath]:
        """The route from each stage to the next."""
        placed = [(group, host) for host, segment in enumerate(template) for group in segment]
        return [
            self.route(source, target, same_host=here == there)
            for (source, here), (target, there) in pairwise(placed)
        ]

    def return_s(self, template: PipelineTemplate) -> float:
        """The time for sampled tokens to get back to the first stage."""
        if len(stages_of(template)) == 1:
            return 0.0
        return self.route(template[-1][-1], template[0][0], same_host=len(template) == 1).latency_s
