"""What a uniform replica holds, and how long one step takes to pass through it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from math import ceil, inf
from typing import NamedTuple

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.planner.cost.amounts import Amount, maximum
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats, Limits, Shard, Span


@dataclass(frozen=True)
class UniformReplica:
    """TP x PP like cards. Hosts hold equal numbers of ranks, in order of stage."""

    architecture: Architecture = field(hash=False)
    card: CardType
    tp: int
    pp: int
    hosts: int
    link: Link
    network: Link
    formats: Formats

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        return split_stage(self.architecture, [1] * self.tp)

    @property
    def cards_per_host(self) -> int:
        return self.tp * self.pp // self.hosts

    @property
    def stage_link(self) -> Link:
        """The link of a stage's all-reduce: the network, if its ring leaves a host."""
        return self.network if self.cards_per_host % self.tp else self.link

    def link_into(self, stage: int) -> Link:
        return self.link if stage * self.tp % self.cards_per_host else self.network

    def layers(self, engine: EngineProfile) -> list[Span]:
        each, spare = divmod(len(self.architecture.layers), self.pp)
        starts = {"first": 0, "middle": self.pp - 1 - spare, "last": self.pp - spare}
        start = starts[capabilities_of(engine).batching.spare_layers]
        counts = (each + 1 if start <= i < start + spare else each for i in range(self.pp))
        return list(pairwise(accumulate(counts, initial=0)))


class KvCapacity(NamedTuple):
    weights_bytes: tuple[int, ...]  # on each stage's fullest rank
    kv_tokens: int  # that the tightest rank has room for
    state_tokens: float  # of those, that one sequence's recurrent state displaces


def kv_capacity(replica: UniformReplica, engine: EngineProfile, limits: Limits) -> KvCapacity:
    """The KV cache that weights and workspace leave room for. `limits.kv_tokens` is not read."""
    model, card = replica.architecture, replica.card
    parts = [ModelShard(model, shard, replica.formats) for shard in replica.shards]
    distinct = {tuple(part.shares.values()): part for part in parts}.values()
    ranks = [RankMemory(part, engine, card, card.memory_bytes) for part in distinct]
    weights, pools = [], []
    for span in replica.layers(engine):
        accounts = [(rank, rank.account(span, limits)) for rank in ranks]
        weights.append(max(round(held.weights_bytes + r.vision_bytes) for r, held in accounts))
        for rank, held in accounts:
            free_bytes = held.usable_bytes - held.weights_bytes - held.workspace_bytes
            layers = model.layers[slice(*span)]
            token_bytes = sum(map(rank.slice.kv_bytes_per_token, layers))
            if engine.memory.pads_layer_groups:
                token_bytes *= _group_padding(model)
            state_bytes = sum(map(rank.slice.state_bytes_per_sequence, layers))
            if token_bytes:
                pools.append((free_bytes / token_bytes, state_bytes / token_bytes))
            else:  # a stage of linear attention alone limits no tokens, so long as it fits
                pools.append((inf if free_bytes > state_bytes else 0.0, 0.0))
    tokens, state_tokens = min(pools)
    pages = int(min(max(tokens, 0), 2**40) // PAGE_TOKENS)
    return KvCapacity(tuple(weights), pages * PAGE_TOKENS, state_tokens)


def _group_padding(model: Architecture) -> float:
    counts = Counter(layer.attention.window for layer in model.layers).values()
    size = min(counts)
    return sum(ceil(count / size) * size for count in counts) / len(model.layers)


class StepTime(NamedTuple):
    through_s: Amount  # from the first stage to a sampled token
    slowest_stage_s: Amount
    slowest_hop_s: Amount


class UniformCost:
    def __init__(self, replica: UniformReplica, engine: EngineProfile) -> None:
        cards = [replica.card] * replica.tp
        self._cost = StageCost(
            replica.architecture, engine, cards, replica.shards, replica.formats, replica.stage_link
        )
        self._counts = [self._cost.layer_counts(span) for span in replica.layers(engine)]
        self._hops = [replica.link_into(stage) for stage in range(1, replica.pp)]
        self._link_efficiency = engine.speed(replica.card).link_efficiency
        back = replica.network if replica.hosts > 1 else replica.link
        self._latency_s = sum(hop.latency_s for hop in [*self._hops, back]) if self._hops else 0.0

    def step(self, batch: StepSize) -> StepTime:
        cost = self._cost
        layer_s = [cost.layer_s(kind, batch) for kind in range(len(cost.kinds))]
        fixed_s = [cost.fixed_s(batch, last=False)] * len(self._hops)
        fixed_s.append(cost.fixed_s(batch, last=True))
        stages_s = [
            seconds + sum(count * layer_s[kind] for kind, count in counts)
            for seconds, counts in zip(fixed_s, self._counts, strict=True)
        ]
        wire_bytes = cost.output_bytes(batch.tokens) / self._link_efficiency
        hops_s = [wire_bytes / hop.bandwidth_bytes_s for hop in self._hops]
        through_s = sum(stages_s + hops_s) + self._latency_s
        return StepTime(through_s, reduce(maximum, stages_s), reduce(maximum, hops_s, 0.0))
