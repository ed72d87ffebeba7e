"""The cost of a step through a placed replica."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, Fleet
from mixfleet.planner.cost.amounts import Amount
from mixfleet.planner.cost.draft import DraftCost
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize, layer_work, matmuls
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Replica, Stage
from mixfleet.planner.topology import NetworkPath, Topology, inside


def round_trip_s(
    through_s: Amount, slowest_stage_s: Amount, slowest_hop_s: Amount, microbatches: Amount
) -> Amount:
    """The time from one step of a microbatch to its next, in a full pipeline.

    A step takes `through_s` to pass every stage and hop and come back. Meanwhile each stage and
    each link must carry all the microbatches, one at a time. A hop's latency does not occupy its
    link, so `slowest_hop_s` is time on the wire alone.
    """
    return np.maximum(through_s, microbatches * np.maximum(slowest_stage_s, slowest_hop_s))


class PlacedStage:
    """The cost of a step on one stage, with its own cards and layers."""

    def __init__(
        self, fleet: Fleet, architecture: Architecture, engine: EngineProfile, stage: Stage
    ):
        cards = [fleet.cards[rank.id] for rank in stage.cards]
        link = fleet.host_of(cards[0].id).link_among(card.index for card in cards)
        types = [card.type for card in cards]
        self.link = link
        shards = [(rank.heads, rank.kv_heads, rank.mlp, rank.vocab) for rank in stage.cards]
        # Stages that are equal in this take the same time for a layer.
        formats = (stage.dtype, stage.weights, stage.kv)
        self.build = (*formats, *types, *shards, link if len(cards) > 1 else None)
        self.cost = StageCost(architecture, engine, types, stage.cards, stage, link)
        self.link_efficiency = engine.speed(types[0]).link_efficiency
        self.counts = self.cost.layer_counts(stage.layers)
        self._last = stage.layers[1] == len(architecture.layers)
        whole = ModelShard(architecture, split_stage(architecture, [1])[0], stage)
        layers = Counter(architecture.layers[slice(*stage.layers)])
        self._work = [(layer_work(whole, layer), count) for layer, count in layers.items()]
        self._head = matmuls(whole, architecture.head) if self._last else ()

    def step_s(self, batch: StepSize) -> Amount:
        layers_s = sum(count * self.cost.layer_s(kind, batch) for kind, count in self.counts)
        return layers_s + self.cost.fixed_s(batch, last=self._last)

    def flops(self, batch: StepSize) -> Amount:
        """The model's own arithmetic, without what ranks repeat."""
        return sum(group.flops(batch.sampled) for group in self._head) + sum(
            count
            * (
                sum(group.flops(batch.tokens) for group in work.projections + work.mlp)
                + work.attention.decode_flops(batch)
                + work.attention.prefill_flops(batch)
            )
            for work, count in self._work
        )

    def bytes_read(self, batch: StepSize) -> Amount:
        """The weights and cache that a step reads, without what ranks repeat."""
        head = sum(group.stored_bytes * group.touched_share(batch.sampled) for group in self._head)
        return head + sum(
            count
            * (
                sum(
                    group.stored_bytes * group.touched_share(batch.tokens)
                    for group in work.projections + work.mlp
                )
                + work.attention.decode_bytes(batch)
            )
            for work, count in self._work
        )


@dataclass(frozen=True)
class Hop:
    """The link from one stage to the next. It takes its wire time plus the route's latency."""

    route: NetworkPath
    wire_bytes_per_token: float  # grossed up for protocol overhead

    def wire_s(self, tokens: Amount) -> Amount:
        return tokens * self.wire_bytes_per_token / self.route.bandwidth_bytes_s


class ReplicaCost:
    """The cost of a step through a replica's stages and the hops between them."""

    def __init__(
        self,
        fleet: Fleet,
        architecture: Architecture,
        engine: EngineProfile,
        replica: Replica,
        draft: Architecture | None = None,
    ) -> None:
        """`draft` is the plan's draft model, which costs nothing unless this replica uses it."""
        self.stages = [PlacedStage(fleet, architecture, engine, stage) for stage in replica.stages]
        leaders = [fleet.cards[stage.cards[0].id] for stage in replica.stages]
        topology = Topology(fleet, [fleet.host_of(card.id) for card in leaders])

        def route(source: Card, target: Card) -> NetworkPath:
            if source.host == target.host:
                return inside(fleet.host_of(source.id), (source.index, target.index))
            return topology.between(fleet.host_of(source.id), fleet.host_of(target.id))

        self.hops = [
            Hop(route(*ends), stage.cost.output_bytes(1) / stage.link_efficiency)
            for stage, ends in zip(self.stages, pairwise(leaders), strict=False)
        ]
        # Sampled tokens go back to the driver, which sits beside the first stage.
        self.return_s = route(leaders[-1], leaders[0]).latency_s if self.hops else 0.0
        self.draft = None
        speculation, last = replica.speculation, replica.stages[-1]
        if speculation and (drafter := speculation.drafter(architecture, draft)):
            cards = [fleet.cards[rank.id].type for rank in last.cards]
            link = self.stages[-1].link
            self.draft = DraftCost(speculation, drafter, engine, cards, last, link, last.cards)
        self._microbatches = replica.limits.microbatches
        builds = [stage.build for stage in self.stages]
        self._twins = [builds.index(build) for build in builds]

    def stages_s(self, batch: StepSize, depth: int = 0) -> list[Amount]:
        """Each stage's time, with that for drafting `depth` tokens. Like layers are priced once."""
        layer_s: dict[tuple[int, int], Amount] = {}
        stages_s, last = [], self.stages[-1]
        for stage, twin in zip(self.stages, self._twins, strict=True):
            seconds = stage.cost.fixed_s(batch, last=stage is last)
            for kind, count in stage.counts:
                if (each_s := layer_s.get((twin, kind))) is None:
                    each_s = layer_s[twin, kind] = stage.cost.layer_s(kind, batch)
                seconds = seconds + count * each_s
            stages_s.append(seconds)
        if self.draft and depth:
            stages_s[-1] = stages_s[-1] + self.draft.step_s(batch, depth)
        return stages_s

    def decode_s(self, decodes: int, depth: int, context: float = 1024) -> float:
        """The round trip of steps of decodes alone, each with `depth` drafts."""
        batch = StepSize(decodes, decodes * context, 0, 0, decodes * (1 + depth), decodes * depth)
        stages_s: list[float] = self.stages_s(batch, depth)
        hops_s = sum(hop.route.latency_s + hop.wire_s(batch.tokens) for hop in self.hops)
        slowest_hop_s = max((hop.wire_s(batch.tokens) for hop in self.hops), default=0.0)
        through_s = sum(stages_s) + hops_s + self.return_s
        return float(round_trip_s(through_s, max(stages_s), slowest_hop_s, self._microbatches))
