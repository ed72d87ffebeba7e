"""What a uniform replica holds, and how long one step takes to pass through it."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.planner.cost.amounts import Amount, maximum
from mixfleet.planner.cost.kv_pool import kv_layout
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.kv_layout import Running
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.estimate.vision import VisionMemory
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats, Limits, Shard, Span

_MOST_TOKENS = 2**40  # where no layer caches tokens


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
    sequences: int  # of the usual length that it holds; none if the longest request does not fit


def kv_capacity(
    replica: UniformReplica,
    engine: EngineProfile,
    limits: Limits,
    usual: Running,
    vision: VisionMemory,
) -> KvCapacity:
    """The KV cache that weights and workspace leave room for. `limits.kv_tokens` is not read.

    `usual` is one running request.
    """
    model, card = replica.architecture, replica.card
    parts = [ModelShard(model, shard, replica.formats) for shard in replica.shards]
    distinct = {tuple(part.shares.values()): part for part in parts}.values()
    pool, spans = capabilities_of(engine).pool_limits(limits, replica.pp), replica.layers(engine)
    counts = np.arange(1.0, limits.max_sequences + 1)
    running = Running(counts, counts * usual.tokens, usual.generated)
    weights, kv_tokens, sequences = [0] * len(spans), _MOST_TOKENS, limits.max_sequences
    for part in distinct:
        rank = RankMemory(part, engine, card, card.memory_bytes)
        layout = kv_layout(engine, part, card)
        encoding_bytes = vision.peak_bytes + rank.standing_bytes(
            limits.max_sequences, pool.max_context
        )
        needed = layout.blocks_to_run(running, pool)
        for stage, span in enumerate(spans):
            held = rank.account(span, limits, kv_bytes=0)
            weights_bytes = round(held.weights_bytes + vision.weights_bytes)
            weights[stage] = max(weights[stage], weights_bytes)
            workspace_bytes = max(held.workspace_bytes, encoding_bytes) + vision.cache_bytes
            free_bytes = held.usable_bytes - weights_bytes - workspace_bytes
            if block_bytes := layout.block_bytes(*span):  # or else the stage limits no tokens
                blocks = max(free_bytes // block_bytes, 0)
                kv_tokens = min(kv_tokens, int(layout.kv_tokens(blocks, pool)))
            one_request = layout.blocks_for(pool.max_context, pool)
            if layout.pool_bytes(span, one_request, 1, pool.step_tokens) > free_bytes:
                sequences = 0
            taken_bytes = layout.pool_bytes(span, needed, counts, pool.step_tokens)
            fitting = np.count_nonzero(taken_bytes <= free_bytes)
            sequences = min(sequences, max(int(fitting), 1))
    return KvCapacity(tuple(weights), kv_tokens, sequences)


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
