"""What the solver is given, and the replica templates that it works with."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain, pairwise, product
from math import isclose, prod

from mixfleet.hardware_profiles.cards import RATE_FORMATS
from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, CardType, Fleet, Host, Link
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.sharding import divides_evenly, max_ranks, split_stage
from mixfleet.planner.plan.placement import Shard
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology

# The fleet by counts: classes of identical hosts, and the stages that one host can form.

MAX_TENSOR_PARALLEL = 16
_MOST_MIXES = 64  # of one host's cards; beyond it, only the likely ones are tried
_TWIN_TOLERANCE = 0.05
_CONSTANT_TOLERANCE = 0.25  # of probed overheads, which are noisier and matter less


@dataclass(frozen=True)
class CardClass:
    """Cards of a host that can stand in for one another."""

    type: CardType
    free_bytes: int
    price_per_hour: float | None
    linked_groups: frozenset[int]  # indices into the host's topology


@dataclass(frozen=True, eq=False)
class HostClass:
    slots: tuple[CardClass, ...]
    hosts: tuple[Host, ...]
    cards: tuple[tuple[tuple[Card, ...], ...], ...]  # by host, then by slot

    @property
    def zone(self) -> str:
        return self.hosts[0].zone

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The cards in each slot of one host."""
        return tuple(map(len, self.cards[0]))

    def link_among(self, slots: Iterable[int]) -> Link:
        return self.hosts[0].link_among(self.cards[0][slot][0].index for slot in slots)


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
    def counts(self) -> tuple[int, ...]:
        return tuple(self.slots.count(slot) for slot in range(len(self.host.slots)))

    @property
    def free_bytes(self) -> int:
        return sum(card.free_bytes for card in self.cards)


def host_classes(fleet: Fleet, cards: Collection[str]) -> list[HostClass]:
    """Classes of the hosts that have any of these cards, in an order that ignores their names."""
    twins = _twins({fleet.cards[card].type for card in cards})
    members: dict[object, list[tuple[Host, dict[CardClass, list[Card]]]]] = defaultdict(list)
    for host in fleet.hosts:
        by_slot: dict[CardClass, list[Card]] = defaultdict(list)
        for card in host.cards:
            if card.id in cards:
                linked = (i for i, group in enumerate(host.topology) if card.index in group.cards)
                twin = twins[card.type]
                free_bytes = twin.memory_bytes - card.reserved_bytes
                by_slot[CardClass(twin, free_bytes, card.price_per_hour, frozenset(linked))].append(
                    card
                )
        if by_slot:
            contents = frozenset((slot, len(alike)) for slot, alike in by_slot.items())
            links = tuple(group.link for group in host.topology)
            members[contents, host.zone, host.nic, host.link, links].append((host, by_slot))
    classes = []
    for alike in members.values():
        slots = tuple(sorted(alike[0][1], key=_slot_order))
        held = tuple(tuple(tuple(by_slot[slot]) for slot in slots) for _, by_slot in alike)
        classes.append(HostClass(slots, tuple(host for host, _ in alike), held))
    return sorted(classes, key=_class_order)


def _slot_order(slot: CardClass) -> tuple[float, int, str]:
    rest = (astuple(slot.type), slot.price_per_hour, sorted(slot.linked_groups))
    return -slot.type.bandwidth_bytes_s, -slot.free_bytes, repr(rest)


def _class_order(host: HostClass) -> tuple[object, ...]:
    sample = host.hosts[0]
    links = (sample.nic, sample.link, [group.link for group in sample.topology])
    return host.zone, [*map(_slot_order, host.slots)], host.counts, repr(links)


def _twins(types: Collection[CardType]) -> dict[CardType, CardType]:
    """Cards whose measured figures nearly agree all take the least of each, and so share a slot."""
    figures = ["memory_bytes", "bandwidth_bytes_s"]
    figures += [f"{name}_flops" for name in RATE_FORMATS]

    def near(one: CardType, other: CardType) -> bool:
        pairs = [(getattr(one, name) or 0, getattr(other, name) or 0) for name in figures]
        own, others = dict(one.native_speed), dict(other.native_speed)
        alike = _kind(one) == _kind(other) and all(
            isclose(own[name], others[name], rel_tol=_CONSTANT_TOLERANCE) for name in own
        )
        return alike and all(abs(a - b) <= _TWIN_TOLERANCE * a for a, b in pairs)

    clusters: list[list[CardType]] = []
    for card in sorted(types, key=lambda card: (card.bandwidth_bytes_s, repr(card))):
        if cluster := next((cluster for cluster in clusters if near(cluster[0], card)), None):
            cluster.append(card)
        else:
            clusters.append([card])
    twins: dict[CardType, CardType] = {}
    for cluster in clusters:
        present = [name for name in figures if getattr(cluster[0], name)]
        least = {name: min(getattr(card, name) for card in cluster) for name in present}
        twins |= dict.fromkeys(cluster, replace(cluster[0], **least))
    return twins


def _kind(card: CardType) -> object:
    return card.name, card.platform, card.mig, dict(card.native_speed).keys()


def groups_of(host: HostClass, architecture: Architecture, *, even: bool) -> Iterator[TpGroup]:
    """Every stage that one such host can form. `even` keeps to equal shards."""
    for counts in _mixes(host):
        slots = tuple(slot for slot, count in enumerate(counts) for _ in range(count))
        yield from shardings(host, slots, architecture, even=even)


def shardings(
    host: HostClass, slots: tuple[int, ...], architecture: Architecture, *, even: bool
) -> list[TpGroup]:
    """Unlike cards are cut by bandwidth, by arithmetic or by memory: whichever binds."""
    cards = [host.slots[slot] for slot in slots]
    if len({card.type.platform for card in cards}) > 1 or len(cards) > max_ranks(architecture):
        return []
    if len(cards) > 1 and any(card.type.mig for card in cards):
        return []
    proportions: list[Sequence[float]] = [
        [card.type.bandwidth_bytes_s for card in cards],
        [_peak_flops(card.type) for card in cards],
        [card.free_bytes for card in cards],
    ]
    if even:
        proportions = [[1] * len(cards)] * divides_evenly(architecture, len(cards))
    cuts = dict.fromkeys(split_stage(architecture, weights) for weights in proportions)
    return [TpGroup(host, slots, shards) for shards in cuts]


def _peak_flops(card: CardType) -> float:
    return max(card.flops(name) or 0 for name in FLOAT_FORMATS)


def _mixes(host: HostClass) -> list[tuple[int, ...]]:
    """How many cards a stage may take from each slot."""
    mixes: Iterable[tuple[int, ...]]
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
            tuple(host.counts[slot] * (group in host.slots[slot].linked_groups) for slot in slots)
            for group in range(len(host.hosts[0].topology))
        )
        mixes = dict.fromkeys([*(tuple(run[slot] for slot in slots) for run in runs), *linked])
    return sorted((mix for mix in mixes if 1 <= sum(mix) <= MAX_TENSOR_PARALLEL), key=sum)


MAX_STAGES = 32

Segment = tuple[int, ...]  # consecutive stages on one host, as indices into `Inventory.groups`
PipelineTemplate = tuple[Segment, ...]  # a replica's stages in order, without layers or real hosts
SlotKey = tuple[HostClass, int]


def stages_of(template: PipelineTemplate) -> tuple[int, ...]:
    return tuple(chain.from_iterable(template))


@dataclass(frozen=True)
class Problem:
    fleet: Fleet
    architecture: Architecture
    engine: EngineProfile
    draft: Architecture | None = None  # of the draft model, if one may be used
    max_weight_share: float = 1.0


class Inventory:
    """Some of a fleet's cards, and the stages that they can form."""

    def __init__(
        self, fleet: Fleet, classes: Sequence[HostClass], groups: Iterable[TpGroup]
    ) -> None:
        self.classes = classes
        self.groups = list(groups)
        self.topology = Topology(fleet, [host.hosts[0] for host in classes])
        self._routes: dict[tuple[int, int, bool], NetworkPath] = {}
        self._fitting: dict[Segment, bool] = {}
        self._segments: dict[Segment, tuple[int, ...]] = {}

    @classmethod
    def of(cls, problem: Problem, cards: Collection[str]) -> "Inventory":
        classes = host_classes(problem.fleet, cards)
        even = capabilities_of(problem.engine).uniform_layout
        groups = (g for host in classes for g in groups_of(host, problem.architecture, even=even))
        return cls(problem.fleet, classes, groups)

    @cached_property
    def stock(self) -> dict[SlotKey, int]:
        return {
            (host, slot): count * len(host.hosts)
            for host in self.classes
            for slot, count in enumerate(host.counts)
        }

    @cached_property
    def zones(self) -> list[str]:
        return list(dict.fromkeys(host.zone for host in self.classes))

    @cached_property
    def _class_sizes(self) -> dict[tuple[str, str], int]:
        return {("host", host.hosts[0].name): len(host.hosts) for host in self.classes}

    def capacity_bytes_s(self, channel: NetworkChannel) -> float:
        """A class's first host stands for all of its hosts, so their NICs add up."""
        sizes = self._class_sizes
        return channel.bandwidth_bytes_s * sizes.get(channel.source, sizes.get(channel.target, 1))

    def host_of(self, segment: Segment) -> HostClass:
        return self.groups[segment[0]].host

    def counts(self, segment: Segment) -> tuple[int, ...]:
        """The cards that it takes from each slot of its host."""
        if segment not in self._segments:
            rows = (self.groups[group].counts for group in segment)
            self._segments[segment] = tuple(map(sum, zip(*rows, strict=True)))
        return self._segments[segment]

    def fits_a_host(self, segment: Segment) -> bool:
        if segment not in self._fitting:
            host = self.host_of(segment)
            self._fitting[segment] = all(self.groups[g].host is host for g in segment) and all(
                taken <= have for taken, have in zip(self.counts(segment), host.counts, strict=True)
            )
        return self._fitting[segment]

    def cards(self, template: PipelineTemplate) -> Counter[SlotKey]:
        groups = (self.groups[group] for group in stages_of(template))
        return Counter((group.host, slot) for group in groups for slot in group.slots)

    def holds(self, template: PipelineTemplate) -> bool:
        return all(map(self.fits_a_host, template)) and all(
            count <= self.stock[slot] for slot, count in self.cards(template).items()
        )

    def route(self, source: int, target: int, *, same_host: bool) -> NetworkPath:
        key = (source, target, same_host)
        if key not in self._routes:
            one, other = self.groups[source], self.groups[target]
            if same_host:
                link = one.host.link_among((one.slots[0], other.slots[0]))
                self._routes[key] = NetworkPath(link.bandwidth_bytes_s, link.latency_s)
            else:
                self._routes[key] = self.topology.between(one.host.hosts[0], other.host.hosts[0])
        return self._routes[key]

    def hops(self, template: PipelineTemplate) -> Iterator[NetworkPath]:
        """From each stage to the next."""
        placed = [(group, host) for host, segment in enumerate(template) for group in segment]
        for (source, here), (target, there) in pairwise(placed):
            yield self.route(source, target, same_host=here == there)

    def return_s(self, template: PipelineTemplate) -> float:
        """For sampled tokens to get back to the first stage."""
        if len(stages_of(template)) == 1:
            return 0.0
        return self.route(template[-1][-1], template[0][0], same_host=len(template) == 1).latency_s
