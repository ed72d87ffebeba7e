"""Groups a fleet's replicas into classes, so that a few of each can be simulated for all."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import ceil, log2
from typing import Any, Self

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, Fleet
from mixfleet.planner.cost.kv_pool import paged_layout
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.offload import HostCopyCost
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.batching import BatchingRule
from mixfleet.planner.engines.kv_layout import HybridPool, TransferSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Replica, Stage, length
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology, inside
from mixfleet.planner.twins import card_twins, link_twins

MAX_REPLICAS = 16  # a fleet of more is simulated by a few of each class
_CONTEXT_GRID = 256  # tokens of mean context between exact prices
# Roughly, for weighing a link's users: a cache's bytes for a layer over a hop's, for one request.
_KV_WEIGHT = 0.3
_NEGLIGIBLE = 0.005  # of the requests: the most that the classes left out of a sample may serve


@dataclass(eq=False)
class ReplicaClass:
    """Replicas whose steps cost the same, and whose links are about as crowded."""

    cost: ReplicaCost
    replicas: list[Replica]
    pool: HybridPool | None = None  # where they keep their KV as vLLM does
    host_copies: HostCopyCost | None = None  # where they keep KV in host memory too
    _lines: dict[tuple[int, ...], list[tuple[float, float]]] = field(default_factory=dict)

    def stages_s(self, size: StepSize, depth: int) -> list[float]:
        """Each stage's time. Steps of decodes alone come again and again, so are interpolated."""
        decodes, context, prefill_tokens, _, sampled, drafts = size
        if prefill_tokens:
            return self.cost.stages_s(size, depth)
        width = decodes * _CONTEXT_GRID
        cell, beyond = divmod(context, width)
        if (lines := self._lines.get(key := (decodes, cell, drafts, depth))) is None:
            low, high = (
                self.cost.stages_s(StepSize(decodes, edge * width, 0, 0, sampled, drafts), depth)
                for edge in (cell, cell + 1)
            )
            lines = self._lines[key] = [
                (a, (b - a) / width) for a, b in zip(low, high, strict=True)
            ]
        return [base_s + slope_s * beyond for base_s, slope_s in lines]


class FleetSample:
    """The replicas that serve, in classes from which `choose` takes a few to simulate.

    Replicas that split prefill from decode form a pool in each zone.
    """

    def __init__(
        self,
        fleet: Fleet,
        architecture: Architecture,
        engine: EngineProfile,
        replicas: Sequence[Replica],
        draft: Architecture | None = None,
    ) -> None:
        self.fleet, self.architecture, self.engine = fleet, architecture, engine
        rule = capabilities_of(engine).batching_rule
        self.given, self.replicas = replicas, [_as_run(each, rule) for each in _serving(replicas)]
        self.shares = {replica.name: replica.share for replica in self.replicas}
        self._whole_share: dict[str, float] = {}
        self._topology = Topology(fleet)
        self._named = {replica.name: replica for replica in self.replicas}
        self.pool_of = {replica.name: self._pool(replica) for replica in self.replicas}
        # From each stage to the next, and lastly back to the first.
        self.routes = {replica.name: self._routes(replica) for replica in self.replicas}
        self._uses = {replica.name: list(self._channels(replica)) for replica in self.replicas}
        self.sharers = Counter(channel for uses in self._uses.values() for channel, _ in uses)
        self._traffic = self._traffic_of(self.replicas)
        # A few replicas are all simulated, each with its own figures.
        self._twins: dict[Any, Hashable] = {}
        if len(self.replicas) > MAX_REPLICAS:
            self._twins.update(card_twins(card.type for card in fleet.cards.values()))
            self._twins.update(link_twins(link for h in fleet.hosts for link in (h.nic, h.link)))
        classes: dict[Hashable, ReplicaClass] = {}
        self.class_of: dict[str, ReplicaClass] = {}
        for replica in self.replicas:
            if (key := self._class_key(replica)) not in classes:
                cost = ReplicaCost(fleet, architecture, engine, replica, draft)
                pool = capabilities_of(engine).hybrid_pool(replica, fleet, architecture, draft)
                classes[key] = ReplicaClass(cost, [], pool)
                if replica.host_kv_tokens:
                    classes[key].host_copies = HostCopyCost(fleet, engine, replica, cost)
            self.class_of[replica.name] = classes[key]
            classes[key].replicas.append(replica)
        self.classes = list(classes.values())

    @classmethod
    def of(cls, plan: Plan, replicas: Sequence[Replica] | None = None) -> Self:
        """Build it from the plan's own replicas, or from others in their place."""
        draft = plan.draft_model.architecture if plan.draft_model else None
        replicas = plan.replicas if replicas is None else replicas
        return cls(plan.fleet, plan.model.architecture, plan.engine, replicas, draft)

    @property
    def is_split(self) -> bool:
        return any(self.pool_of.values())

    def with_shares(self, shares: Mapping[str, float]) -> Self:
        changed = copy(self)
        changed.shares, changed._whole_share = dict(shares), {}
        changed._traffic = changed._traffic_of(self.replicas)
        return changed

    def share_of(self, some: Iterable[Replica], without: str = "decode") -> float:
        """The share of all arrivals that some replicas get, or `without` "prefill", of decoding."""
        if without not in self._whole_share:
            self._whole_share[without] = self._sum_shares(self.replicas, without)
        return self._sum_shares(some, without) / self._whole_share[without]

    def _sum_shares(self, some: Iterable[Replica], without: str) -> float:
        return sum(self.shares[replica.name] for replica in some if replica.role != without)

    def choose(self, part: float) -> list[Replica]:
        """About this part of each class and at least one, with enough prefill for the decoders."""
        classes = self._significant_classes()
        chosen = [
            replica
            for each in classes
            if each.replicas[0].role != "prefill"
            for replica in each.replicas[: max(1, round(len(each.replicas) * part))]
        ]
        decoding = self._pool_parts(chosen, "decode")
        for each in classes:
            if (first := each.replicas[0]).role == "prefill":
                count = ceil(len(each.replicas) * decoding[self.pool_of[first.name]] - 1e-9)
                chosen += each.replicas[:count]
        return chosen

    def kept(self, chosen: Sequence[Replica]) -> dict[str, float]:
        """For each replica, the share of its pool's prefills that the sample also decodes."""
        decoding, prefilling = (self._pool_parts(chosen, role) for role in ("decode", "prefill"))
        pools = {replica.name: self.pool_of[replica.name] for replica in chosen}
        return {
            name: min(1.0, decoding[pool] / prefilling[pool]) if pool else 1.0
            for name, pool in pools.items()
        }

    def rewired(self, chosen: Sequence[Replica]) -> Sequence[Replica]:
        """The sample, with each prefill replica sending KV to all its pool's decode replicas."""
        if len(chosen) == len(self.replicas):
            return chosen
        decoders = defaultdict(list)
        for replica in chosen:
            if replica.role == "decode":
                decoders[self.pool_of[replica.name]].append(replica.name)
        return [
            replace(r, hands_off_to=tuple(decoders[self.pool_of[r.name]])) if r.hands_off_to else r
            for r in chosen
        ]

    def crowding(self, simulated: Iterable[Replica]) -> dict[NetworkChannel, float]:
        """For each channel that the simulated replicas use, all its traffic divided by theirs."""
        traffic = self._traffic_of(simulated)
        return {channel: self._traffic[channel] / share for channel, share in traffic.items()}

    def kv_paths(
        self, source: Replica, target: Replica, *, apart: bool
    ) -> Iterator[tuple[NetworkPath, TransferSize]]:
        """For each two stages with layers in common: the route, and what crosses it.

        A sample is kept `apart`, since few of the replicas that it stands for share a host.
        """
        pool = self.class_of[target.name].pool
        targets = zip(target.stages, self.class_of[target.name].cost.stages, strict=True)
        for ours, (theirs, priced) in product(source.stages, targets):
            common = max(ours.layers[0], theirs.layers[0]), min(ours.layers[1], theirs.layers[1])
            if length(common) > 0:
                ends = self._leader(ours), self._leader(theirs)
                route = self._route(*ends, apart=apart and len(self.fleet.hosts) > 1)
                parts = (ModelShard(self.architecture, rank, theirs) for rank in theirs.cards)
                layouts = (pool.layout if pool else paged_layout(part) for part in parts)
                sent = [layout.transfer_size(common) for layout in layouts]
                yield route, TransferSize.on_wire(sent, priced.link_efficiency)

    def _significant_classes(self) -> list[ReplicaClass]:
        """The classes, without those of leftover cards that serve too few to move a percentile."""
        rivals: dict[Hashable, list[tuple[float, ReplicaClass]]] = defaultdict(list)
        for each in self.classes:
            first = each.replicas[0]
            duty = first.role, self.pool_of[first.name], longest_request(first.limits)
            rivals[duty].append((sum(self.shares[r.name] for r in each.replicas), each))
        negligible = set()
        for classes in rivals.values():
            spare = _NEGLIGIBLE * sum(share for share, _ in classes)
            for share, each in sorted(classes, key=lambda pair: pair[0]):
                if (spare := spare - share) > 0:
                    negligible.add(each)
        return [each for each in self.classes if each not in negligible]

    def _pool(self, replica: Replica) -> str | None:
        """The zone where a prefill or decode replica's requests decode. None if it does both."""
        if replica.role == "prefill":
            replica = next(self._named[n] for n in replica.hands_off_to if n in self._named)
        zone = self.fleet.host_of(replica.stages[0].cards[0].id).zone
        return zone if replica.role == "decode" else None

    def _pool_parts(self, some: Iterable[Replica], role: str) -> dict[str | None, float]:
        """For each pool, the fraction of this role's share that `some` replicas have."""
        part: dict[str | None, float] = defaultdict(float)
        whole = part.copy()
        for totals, replicas in ((part, some), (whole, self.replicas)):
            for replica in replicas:
                if replica.role == role:
                    totals[self.pool_of[replica.name]] += self.shares[replica.name]
        return defaultdict(lambda: 1.0, {pool: part[pool] / whole[pool] for pool in whole})

    def _channels(self, replica: Replica) -> Iterator[tuple[NetworkChannel, float]]:
        """The channels that a replica uses, each weighted by the bytes that a request sends."""
        for route in self.routes[replica.name][:-1]:
            for channel in route.channels:
                yield channel, 1.0
        if pool := self.pool_of[replica.name]:
            for stage in replica.stages:
                host, sends = self.fleet.host_of(stage.cards[0].id), replica.role == "prefill"
                weight = _KV_WEIGHT * length(stage.layers)
                yield self._topology.nic(host, outward=sends), weight
                if sends and (link := self._topology.channel(("zone", host.zone), ("zone", pool))):
                    yield link, weight

    def _traffic_of(self, replicas: Iterable[Replica]) -> dict[NetworkChannel, float]:
        traffic: dict[NetworkChannel, float] = defaultdict(float)
        for replica in replicas:
            for channel, weight in self._uses[replica.name]:
                traffic[channel] += self.shares[replica.name] * weight
        return traffic

    def _leader(self, stage: Stage) -> Card:
        return self.fleet.cards[stage.cards[0].id]

    def _routes(self, replica: Replica) -> list[NetworkPath]:
        leaders = [self._leader(stage) for stage in replica.stages]
        return [self._route(*ends) for ends in pairwise([*leaders, leaders[0]])]

    def _route(self, source: Card, target: Card, *, apart: bool = False) -> NetworkPath:
        host = self.fleet.host_of(source.id)
        if source.host == target.host and not apart:
            return inside(host, (source.index, target.index))
        return self._topology.between(host, self.fleet.host_of(target.id))

    def _class_key(self, replica: Replica) -> Hashable:
        budgets = [
            channel.bandwidth_bytes_s / crowding
            for channel, crowding in self.crowding([replica]).items()
        ]
        return (
            (replica.role, self.pool_of[replica.name], replica.speculation, replica.limits),
            replica.host_kv_tokens,
            tuple(map(self._stage_key, replica.stages)),
            tuple(map(self._route_key, self.routes[replica.name])),
            round(2 * log2(min(budgets, default=1))),
        )

    def _route_key(self, route: NetworkPath) -> Hashable:
        if not (self._twins and route.channels):
            return route.bandwidth_bytes_s, route.latency_s
        ends = route.channels[0].source[1], route.channels[-1].target[1]
        nics = (self._twins[self.fleet.hosts_by_name[host].nic] for host in ends)
        return *nics, *route.channels[1:-1]

    def _stage_key(self, stage: Stage) -> Hashable:
        cards, twins = [self.fleet.cards[rank.id] for rank in stage.cards], self._twins
        host = self.fleet.host_of(cards[0].id)
        links: Hashable = None
        if len(cards) > 1 and host.topology:
            links = host.link_among(card.index for card in cards)
        elif len(cards) > 1:
            links = twins.get(host.link, host.link)
        return (
            (stage.layers, stage.dtype, stage.weights, stage.kv),
            tuple([twins.get(card.type, card.type) for card in cards]),
            tuple([(rank.heads, rank.kv_heads, rank.mlp, rank.vocab) for rank in stage.cards]),
            links,
        )


def _as_run(replica: Replica, rule: BatchingRule) -> Replica:
    """The replica with as many steps in flight as its engine will keep, whatever its plan says."""
    microbatches = rule.microbatches(replica.limits.microbatches, len(replica.stages))
    if microbatches == replica.limits.microbatches:
        return replica
    return replace(replica, limits=replace(replica.limits, microbatches=microbatches))


def _serving(replicas: Sequence[Replica]) -> list[Replica]:
    """The replicas that have a share, and a partner if they only prefill or only decode."""
    shared = [replica for replica in replicas if replica.share > 0]
    fed = {name for replica in shared for name in replica.hands_off_to}
    fed &= {replica.name for replica in shared}
    return [
        replica
        for replica in shared
        if replica.role == "both" or not fed.isdisjoint((replica.name, *replica.hands_off_to))
    ]
