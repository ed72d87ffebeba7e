"""Which replicas are alike, and which links they share. This keeps large fleets cheap."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import ceil, log2
from typing import Self

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, Fleet
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Replica, Stage, length
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology, inside

_CONTEXT_GRID = 256  # tokens of mean context between exact prices
# Roughly, for weighing a link's users: a cache's bytes for a layer over a hop's, for one request.
_CACHE_WEIGHT = 0.3
_NEGLIGIBLE = 0.005  # of the requests: the most that the kinds left out of a sample may serve


@dataclass(eq=False)
class ReplicaClass:
    """Replicas whose steps cost the same, and whose links are about as crowded."""

    cost: ReplicaCost
    replicas: list[Replica]
    _lines: dict[tuple[int, ...], list[tuple[float, float]]] = field(default_factory=dict)

    def stages_s(self, batch: StepSize, depth: int) -> list[float]:
        """Each stage's time. Steps of decodes alone come again and again, so are interpolated."""
        decodes, context, prefill_tokens, _, sampled, drafts = batch
        if prefill_tokens:
            return self.cost.stages_s(batch, depth)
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
    """Of the replicas that have a share. Those that split the phases form a pool in each zone."""

    def __init__(
        self,
        fleet: Fleet,
        architecture: Architecture,
        engine: EngineProfile,
        replicas: Sequence[Replica],
        draft: Architecture | None = None,
    ) -> None:
        self.fleet, self.given, self.replicas = fleet, replicas, _serving(replicas)
        self.engine = engine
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
        kinds: dict[Hashable, ReplicaClass] = {}
        self.kind_of: dict[str, ReplicaClass] = {}
        for replica in self.replicas:
            if (kind := kinds.get(key := self._key(replica))) is None:
                kind = kinds[key] = ReplicaClass(
                    ReplicaCost(fleet, architecture, engine, replica, draft), []
                )
            self.kind_of[replica.name] = kind
            kind.replicas.append(replica)
        self.kinds = list(kinds.values())

    @classmethod
    def of(cls, plan: Plan, replicas: Sequence[Replica] | None = None) -> Self:
        """Of the plan's own replicas, or of others in their place."""
        draft = plan.draft_model.architecture if plan.draft_model else None
        replicas = plan.replicas if replicas is None else replicas
        return cls(plan.fleet, plan.model.architecture, plan.engine, replicas, draft)

    @property
    def is_split(self) -> bool:
        return any(self.pool_of.values())

    def with_shares(self, shares: Mapping[str, float]) -> Self:
        layout = copy(self)
        layout.shares, layout._whole_share = dict(shares), {}
        layout._traffic = layout._traffic_of(self.replicas)
        return layout

    def share_of(self, some: Iterable[Replica], without: str = "decode") -> float:
        """Of the fleet's arrivals; or `without` prefill replicas, of its decoding."""
        if without not in self._whole_share:
            self._whole_share[without] = self._sum_shares(self.replicas, without)
        return self._sum_shares(some, without) / self._whole_share[without]

    def _sum_shares(self, some: Iterable[Replica], without: str) -> float:
        return sum(self.shares[replica.name] for replica in some if replica.role != without)

    def sample(self, part: float) -> list[Replica]:
        """About this part of each kind and at least one, with enough prefill for its decoders."""
        kinds = self._weighty_kinds()
        chosen = [
            replica
            for kind in kinds
            if kind.replicas[0].role != "prefill"
            for replica in kind.replicas[: max(1, round(len(kind.replicas) * part))]
        ]
        decoding = self._pool_parts(chosen, "decode")
        for kind in kinds:
            if (first := kind.replicas[0]).role == "prefill":
                count = ceil(len(kind.replicas) * decoding[self.pool_of[first.name]] - 1e-9)
                chosen += kind.replicas[:count]
        return chosen

    def kept(self, sample: Sequence[Replica]) -> dict[str, float]:
        """For each replica, the share of its pool's prefills that the sample also decodes."""
        decoding, prefilling = (self._pool_parts(sample, role) for role in ("decode", "prefill"))
        pools = {replica.name: self.pool_of[replica.name] for replica in sample}
        return {
            name: min(1.0, decoding[pool] / prefilling[pool]) if pool else 1.0
            for name, pool in pools.items()
        }

    def rewired(self, sample: Sequence[Replica]) -> Sequence[Replica]:
        """In a sample, each prefill replica hands off to all the decode replicas of its pool."""
        if len(sample) == len(self.replicas):
            return sample
        decoders = defaultdict(list)
        for replica in sample:
            if replica.role == "decode":
                decoders[self.pool_of[replica.name]].append(replica.name)
        return [
            replace(r, hands_off_to=tuple(decoders[self.pool_of[r.name]])) if r.hands_off_to else r
            for r in sample
        ]

    def crowding(self, simulated: Iterable[Replica]) -> dict[NetworkChannel, float]:
        """For each channel that these replicas use: all the plan's traffic in it, over theirs."""
        traffic = self._traffic_of(simulated)
        return {channel: self._traffic[channel] / share for channel, share in traffic.items()}

    def hand_off(
        self, source: Replica, target: Replica, *, apart: bool
    ) -> Iterator[tuple[NetworkPath, float, float]]:
        """For each two stages with layers in common: the route, and bytes a token and a sequence.

        A sample is kept `apart`, since few of the replicas that it stands for share a host.
        """
        targets = zip(target.stages, self.kind_of[target.name].cost.stages, strict=True)
        for ours, (theirs, priced) in product(source.stages, targets):
            common = max(ours.layers[0], theirs.layers[0]), min(ours.layers[1], theirs.layers[1])
            if length(common) > 0:
                ends = self._leader(ours), self._leader(theirs)
                route = self._route(*ends, apart=apart and len(self.fleet.hosts) > 1)
                token_bytes, sequence_bytes = priced.cache_bytes(common)
                efficiency = priced.link_efficiency
                yield route, token_bytes / efficiency, sequence_bytes / efficiency

    def _weighty_kinds(self) -> list[ReplicaClass]:
        """Without the odd ones made of leftover cards, too few to move a percentile."""
        rivals: dict[Hashable, list[tuple[float, ReplicaClass]]] = defaultdict(list)
        for kind in self.kinds:
            first = kind.replicas[0]
            job = first.role, self.pool_of[first.name], longest_request(first.limits)
            rivals[job].append((sum(self.shares[r.name] for r in kind.replicas), kind))
        odd = set()
        for kinds in rivals.values():
            spare = _NEGLIGIBLE * sum(share for share, _ in kinds)
            for share, kind in sorted(kinds, key=lambda pair: pair[0]):
                if (spare := spare - share) > 0:
                    odd.add(kind)
        return [kind for kind in self.kinds if kind not in odd]

    def _pool(self, replica: Replica) -> str | None:
        if replica.role == "prefill":
            replica = next(self._named[n] for n in replica.hands_off_to if n in self._named)
        zone = self.fleet.host_of(replica.stages[0].cards[0].id).zone
        return zone if replica.role == "decode" else None

    def _pool_parts(self, some: Iterable[Replica], role: str) -> dict[str | None, float]:
        part: dict[str | None, float] = defaultdict(float)
        whole = part.copy()
        for totals, replicas in ((part, some), (whole, self.replicas)):
            for replica in replicas:
                if replica.role == role:
                    totals[self.pool_of[replica.name]] += self.shares[replica.name]
        return defaultdict(lambda: 1.0, {pool: part[pool] / whole[pool] for pool in whole})

    def _channels(self, replica: Replica) -> Iterator[tuple[NetworkChannel, float]]:
        """Those that it uses, each with a weight for the bytes that a request sends."""
        for route in self.routes[replica.name][:-1]:
            for channel in route.channels:
                yield channel, 1.0
        if pool := self.pool_of[replica.name]:
            for stage in replica.stages:
                host, sends = self.fleet.host_of(stage.cards[0].id), replica.role == "prefill"
                weight = _CACHE_WEIGHT * length(stage.layers)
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

    def _key(self, replica: Replica) -> Hashable:
        budgets = [
            channel.bandwidth_bytes_s / crowding
            for channel, crowding in self.crowding([replica]).items()
        ]
        return (
            (replica.role, self.pool_of[replica.name], replica.speculation, replica.limits),
            tuple(map(self._stage_key, replica.stages)),
            tuple(
                (route.bandwidth_bytes_s, route.latency_s) for route in self.routes[replica.name]
            ),
            round(2 * log2(min(budgets, default=1))),
        )

    def _stage_key(self, stage: Stage) -> Hashable:
        cards = [self.fleet.cards[rank.id] for rank in stage.cards]
        link = self.fleet.host_of(cards[0].id).link_among(card.index for card in cards)
        return (
            (stage.layers, stage.dtype, stage.weights, stage.kv),
            tuple(card.type for card in cards),
            tuple((rank.heads, rank.kv_heads, rank.mlp, rank.vocab) for rank in stage.cards),
            link if len(cards) > 1 else None,
        )


def _serving(replicas: Sequence[Replica]) -> list[Replica]:
    """Those with a share, and with a partner if they need one."""
    shared = [replica for replica in replicas if replica.share > 0]
    fed = {name for replica in shared for name in replica.hands_off_to}
    fed &= {replica.name for replica in shared}
    return [
        replica
        for replica in shared
        if replica.role == "both" or not fed.isdisjoint((replica.name, *replica.hands_off_to))
    ]
