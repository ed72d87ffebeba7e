"""The time and memory of every possible stage, at every operating point of a serving config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, repeat
from math import inf
from statistics import median
from typing import Any

import numpy as np

from mixfleet.planner.cost.amounts import Amount, FloatArray
from mixfleet.planner.cost.draft import DraftCost
from mixfleet.planner.cost.kv_pool import kv_layout
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.cost.offload import host_copy_bytes_s
from mixfleet.planner.cost.queueing import Ints, OperatingPoints, ServingConfig
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.capabilities import TransferEnd
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import stage_formats
from mixfleet.planner.plan.placement import Formats, Span
from mixfleet.planner.solver.problem import Inventory, PipelineTemplate, Problem, TpGroup, stages_of
from mixfleet.planner.solver.tables.kv_table import KvTable

MIDDLE, FIRST, LAST = range(3)  # a stage's position, of four: an only stage is FIRST | LAST


def positions(stages: int) -> Ints:
    where = np.zeros(stages, dtype=np.int64)
    where[0] |= FIRST
    where[-1] |= LAST
    return where


def _portable(seconds: list[FloatArray]) -> FloatArray:
    """Rounds times to seven digits, on which processors agree.

    NumPy's powers differ in their last bit with AVX-512 and without. The search meets many ties,
    and one that breaks the other way leads it to another plan.
    """
    return np.array(seconds, dtype=np.float32).astype(np.float64)


class Layers:
    """A model's layers by kind, and as a number of equal units for the quick estimates.

    A unit is a layer of ordinary weight. The few light ones, such as the dense layers that open
    a mixture of experts, are spread over the units.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.kinds = list(dict.fromkeys(architecture.layers))
        self.alike = len(self.kinds) == 1
        sequence = np.array([self.kinds.index(layer) for layer in architecture.layers])
        self.count = len(sequence)
        self.examples = np.unique(sequence, return_index=True)[1].tolist()  # a layer of each kind
        # before[i, k] is how many of the first i layers are of kind k.
        self.before = np.zeros((self.count + 1, len(self.kinds)))
        self.before[1:] = np.cumsum(sequence[:, None] == np.arange(len(self.kinds)), axis=0)
        weight = np.array([sum(t.parameters for t in kind.tensors) for kind in self.kinds])
        self._ordinary = weight >= median(weight[sequence]) / 2
        self.units = int(self._ordinary[sequence].sum())
        self._ordinary_before = self.before * self._ordinary

    def held(self, cuts: Sequence[int]) -> FloatArray:
        """[stage, kind]: the layers between each cut and the next."""
        return np.diff(self.before[list(cuts)], axis=0)

    def mean(self, by_kind: FloatArray) -> FloatArray:
        """The mean cost of a unit, from an array whose last two axes are (kind, point)."""
        return np.asarray(self.before[-1] @ by_kind / self.units)

    def lower_line(self, by_kind: FloatArray) -> tuple[FloatArray, FloatArray]:
        """(unit, saving), such that any range of n units costs at least n x unit - saving."""
        unit = self._ordinary_before[-1] @ by_kind / self.units
        drift = self._ordinary_before @ (by_kind - unit[..., None, :])
        return unit, np.ptp(drift, axis=-2)

    def light(self, by_kind: FloatArray) -> FloatArray:
        """The total cost of the layers that are not units."""
        return np.asarray((self.before[-1] * ~self._ordinary) @ by_kind)

    def least(self, by_kind: FloatArray) -> FloatArray:
        return np.asarray(by_kind[..., self._ordinary, :].min(axis=-2))


@dataclass(frozen=True)
class CacheLevel:
    """A size of the fleet's prefix cache, of which each card must hold its part."""

    tokens: float
    memory_bytes: float  # of all the cards that hold it
    in_host: bool = False  # each card's part is in its host's memory

    def part_bytes(self, rank: RankMemory, token_bytes: float) -> float:
        """A card's part, if one token takes `token_bytes` in a replica of stages like its own."""
        return self.tokens * token_bytes * rank.free_bytes / self.memory_bytes


@dataclass(frozen=True)
class StageTable:
    """One group's costs. Memory has a row for each limit: every rank's bytes, and its weights."""

    formats: Formats
    cost: StageCost
    ranks: tuple[RankMemory, ...]
    kv: tuple[KvTable, ...]  # for each rank
    draft: DraftCost | None  # charged if this is the last stage
    layer_s: FloatArray  # [kind, point]
    fixed_s: FloatArray  # [position, point]
    lull: FloatArray  # [point]: a step's time without its prefill, over its time with it
    layer_bytes: FloatArray  # [row, kind, point]
    room_bytes: FloatArray  # [row, position, point], for layers
    wire_bytes_per_token: float
    kv_transfer_bytes: FloatArray  # [kind], on the wire for one request
    token_bytes: float  # that a cached token takes over all the model's layers and these ranks

    def at(self, points: np.ndarray) -> "StageTable":
        """The table for just the points of this mask."""
        arrays = ("layer_s", "fixed_s", "lull", "layer_bytes", "room_bytes")
        kept: dict[str, Any] = {name: getattr(self, name)[..., points] for name in arrays}
        return replace(self, kv=tuple(each.at(points) for each in self.kv), **kept)

    def kv_excess_bytes(self, first: Any, end: Any, stages: int, point: Any) -> Any:
        """[..., row]: what these layers take beyond `layer_bytes`. See `KvTable.excess_bytes`."""
        is_rank = np.arange(len(self.layer_bytes)) < len(self.ranks)
        excess = self.kv[0].excess_bytes(first, end, stages, point)  # vLLM's ranks are all alike
        return np.where(is_rank, np.expand_dims(excess, -1), 0.0)

    def spare_bytes(
        self, kinds: FloatArray, layers: Span, position: int, stages: int
    ) -> FloatArray:
        """[row, point]: the memory that a stage has left with these layers, of these kinds."""
        excess = np.atleast_2d(self.kv_excess_bytes(*layers, stages, slice(None))).T
        return np.asarray(self.room_bytes[:, position] - kinds @ self.layer_bytes - excess)


class StageCostTable:
    """A `StageTable` for each of an inventory's TP groups, under one serving config."""

    def __init__(
        self,
        problem: Problem,
        inventory: Inventory,
        config: ServingConfig,
        cache_level: CacheLevel | None = None,
        only: tuple[Collection[int], OperatingPoints] | None = None,
    ) -> None:
        """With `only`, it has just those groups and those points."""
        self.problem, self.inventory, self.config = problem, inventory, config
        self.cache_level = cache_level
        self.layers = Layers(problem.architecture)
        self._engine = capabilities_of(problem.engine)
        self._refusals = [self._stage_refusal(group) for group in inventory.groups]
        # The search asks these for every template.
        self._joined_refusal, self._transfer_end = cache(self._cannot_join), cache(self._end_of)
        groups, self.points = only or (range(len(inventory.groups)), config.points())
        self.tokens: FloatArray = config.batch(self.points).tokens
        # Groups that the engine cannot run under this config are left out.
        self.stages: dict[int, StageTable] = {
            index: self._tabulate(inventory.groups[index])
            for index in sorted(set(groups))
            if not self._refusals[index]
        }
        if self.stages and not only and not (useful := self._useful_points()).all():
            useful[0] = True  # the least demanding one explains why a model does not fit
            self.points, self.tokens = self.points[useful], self.tokens[useful]
            self.stages = {group: stage.at(useful) for group, stage in self.stages.items()}

    def _useful_points(self) -> np.ndarray:
        """A mask that leaves out the points that no placement could reach, or hold in memory."""
        fastest_s = np.min([self.layers.least(s.layer_s) for s in self.stages.values()], axis=0)
        every = np.arange(len(self.points))
        least_lull = np.min([stage.lull for stage in self.stages.values()], axis=0)
        rate = self.config.rate(self.points, every, fastest_s * self.layers.units, least_lull)
        least_bytes = np.min(
            [self.layers.mean(s.layer_bytes[: len(s.ranks)].sum(0)) for s in self.stages.values()],
            axis=0,
        )
        stock = self.inventory.stock
        free_bytes = sum(host.slots[slot].free_bytes * n for (host, slot), n in stock.items())
        fits = least_bytes * self.layers.units <= free_bytes
        per_card = 1 if self.config.batching_rule.microbatch_per_stage else 2
        shallow = self.points.microbatches <= per_card * sum(stock.values())
        if self.one_stage_only:
            shallow = self.points.microbatches == 1
        return np.asarray((rate > 0) & fits & (shallow | self.config.pins_microbatches))

    @property
    def one_stage_only(self) -> bool:
        """Whether the engine allows no pipeline in this role."""
        return not self._engine.allows_pipeline(self.config.role)

    def pipeline_kind(self, group: int) -> object:
        """What all the stages of a pipeline must have in common."""
        stage = self.stages[group]
        kind = len(stage.ranks), stage.formats, stage.ranks[0].card.platform
        return kind if self._engine.uniform_layout else None

    @cached_property
    def least_weights_bytes(self) -> float:
        """The least that one replica's layers take, over all its cards."""
        kinds = self.layers.kinds
        by_group = [
            [sum(rank.layer_weights_bytes(kind) for rank in stage.ranks) for kind in kinds]
            for stage in self.stages.values()
        ]
        return float(self.layers.before[-1] @ np.min(by_group, axis=0)) if by_group else inf

    def _tabulate(self, group: TpGroup) -> StageTable:
        problem, config, points = self.problem, self.config, self.points
        model, engine = problem.architecture, problem.engine
        types = [card.type for card in group.cards]
        formats = stage_formats(config.formats, model.dtype, types)
        assert formats
        link = group.host.link_among(group.slots)
        cost = StageCost(model, engine, types, group.shards, formats, link)
        ranks = tuple(
            RankMemory(ModelShard(model, shard, formats), engine, card.type, card.free_bytes)
            for card, shard in zip(group.cards, group.shards, strict=True)
        )
        batch = config.batch(points)
        last_s = cost.fixed_s(batch, last=True)
        draft, speculation = None, config.speculation
        if speculation and (drafter := speculation.drafter(model, problem.draft)):
            draft = DraftCost(speculation, drafter, engine, types, formats, link, group.shards)
            last_s = last_s + draft.step_s(batch, speculation.tokens)
        earlier_s = cost.fixed_s(batch, last=False) + np.zeros(len(points))
        efficiency = engine.speed(types[0]).link_efficiency
        drafts = chain(draft.parts if draft else (), repeat(None))
        step_tokens = self._step_tokens(points)
        kv = tuple(
            KvTable(
                kv_layout(engine, rank.slice, rank.card, speculation, part),
                config,
                points,
                step_tokens,
            )
            for rank, part in zip(ranks, drafts, strict=False)
        )
        kv_transfer_bytes = [
            sum(each.transfer_bytes(layer) for each in kv) for layer in self.layers.examples
        ]
        token_bytes = self.layers.before[-1] @ kv_transfer_bytes / config.workload.input_tokens
        layer_bytes, room_bytes = self._memory_rows(ranks, kv, draft, token_bytes)
        if (level := self.cache_level) and level.in_host:
            most = self._host_cache_tokens(group, cost, token_bytes, level.memory_bytes)
            if most < level.tokens:
                room_bytes[:] = 0
        if block_tokens := kv[0].layout.state_block_tokens:  # no stage may take such a point
            room_bytes[..., config.stalls_prefill(points, block_tokens)] = 0
        return StageTable(
            formats,
            cost,
            ranks,
            kv,
            draft,
            _portable([cost.layer_s(kind, batch) for kind in range(len(cost.kinds))]),
            _portable([earlier_s, earlier_s, last_s, last_s]),
            self._lull(cost, batch),
            layer_bytes,
            room_bytes,
            wire_bytes_per_token=cost.output_bytes(1) / efficiency,
            kv_transfer_bytes=np.array(kv_transfer_bytes) / efficiency,
            token_bytes=float(token_bytes),
        )

    def _lull(self, cost: StageCost, batch: StepSize) -> FloatArray:
        """That of a replica of this one stage. It is 1 unless lulls are counted on."""
        if not self.config.has_lulls:
            return np.ones(len(self.points))
        counts = cost.layer_counts((0, self.layers.count))

        def step_s(size: StepSize) -> Amount:
            layers_s = sum(count * cost.layer_s(kind, size) for kind, count in counts)
            return layers_s + cost.fixed_s(size, last=True)

        none, sampled = np.zeros(len(self.points)), batch.decodes + batch.drafts
        decoding = batch._replace(prefill_tokens=none, prefill_pairs=none, sampled=sampled)
        return _portable([np.minimum(step_s(decoding) / step_s(batch), 1)])[0]  # type: ignore[no-any-return]

    def host_cache_tokens(self, memory_bytes: float) -> set[float]:
        """For each group, the fleet's cache if all hosts offloaded as much as its own does."""
        groups = self.inventory.groups
        return {
            self._host_cache_tokens(groups[index], stage.cost, stage.token_bytes, memory_bytes)
            for index, stage in self.stages.items()
        }

    def _host_cache_tokens(
        self, group: TpGroup, cost: StageCost, token_bytes: float, memory_bytes: float
    ) -> float:
        """Zero if the engine cannot offload, or if loading is slower than computing."""
        host, engine = group.host.hosts[0], self.problem.engine
        cards = [group.host.cards[0][slot][0] for slot in group.slots]
        if not host.kv_offload_bytes or not token_bytes:
            return 0.0
        if any(self._engine.kv_offload_refusal(card.type) for card in cards):
            return 0.0
        prompt = self.config.workload.input_tokens
        prefill = StepSize(0, 0, prompt, prompt**2 / 2, 1)
        counts = cost.layer_counts((0, self.layers.count))
        compute_s = sum(count * cost.layer_s(kind, prefill) for kind, count in counts)
        bytes_s = sum(host_copy_bytes_s(host, card, engine) for card in cards)
        if prompt * token_bytes / bytes_s >= compute_s:
            return 0.0
        share = host.kv_offload_bytes_per_card * len(cards) / group.free_bytes
        return share * memory_bytes / token_bytes

    @property
    def sizes_host_tier_by_first_stage(self) -> bool:
        level = self.cache_level
        return bool(level and level.in_host and self._engine.first_stage_sizes_host_tier)

    def _memory_rows(
        self,
        ranks: tuple[RankMemory, ...],
        kv: tuple[KvTable, ...],
        draft: DraftCost | None,
        token_bytes: float,
    ) -> tuple[FloatArray, FloatArray]:
        points, share = self.points, self.problem.max_weight_share
        ones = np.ones(len(points))
        totals, weight_limits, cache_limits = [], [], []
        for index, rank in enumerate(ranks):
            part = rank.slice
            weights = np.outer([rank.layer_weights_bytes(k) for k in self.layers.kinds], ones)
            cache = [kv[index].layer_bytes(layer) for layer in self.layers.examples]
            ends = [part.ends_bytes(first=bool(p & FIRST), last=bool(p & LAST)) for p in range(4)]
            end_weights = np.outer(ends, ones)
            other = np.array(
                [
                    self.workspace_bytes(rank, points, bool(p & FIRST), bool(p & LAST))
                    for p in range(4)
                ]
            )
            if draft:
                end_weights[LAST] += draft.weights_bytes(index, first=False)
                end_weights[FIRST | LAST] += draft.weights_bytes(index, first=True)
            other[LAST:] += kv[index].last_stage_bytes
            # A plan's figures are whole bytes, so leave room for rounding them.
            room = rank.usable_bytes - end_weights - other - 8
            held = weights + rank.layer_workspace_bytes
            totals.append((held + cache, room))
            if share < 1:
                weight_limits.append((weights, rank.card.memory_bytes * share - end_weights))
            if (level := self.cache_level) and level.tokens and not level.in_host:
                cache_limits.append((held, room - level.part_bytes(rank, token_bytes)))
        rows = totals + weight_limits + cache_limits
        return np.array([row[0] for row in rows]), np.array([row[1] for row in rows])

    def workspace_bytes(
        self, rank: RankMemory, points: OperatingPoints, first: bool, last: bool
    ) -> FloatArray:
        sampled = points.max_sequences * (1 + self.config.draft_tokens)
        tokens, context = self._step_tokens(points), self.config.max_context
        return np.asarray(rank.workspace_bytes(tokens, sampled, context, first=first, last=last))

    def _step_tokens(self, points: OperatingPoints) -> FloatArray:
        """The tokens that the engine sizes a step's buffers for."""
        limits = points.max_batch_tokens, points.max_sequences, self.config.speculation
        return np.asarray(capabilities_of(self.problem.engine).input_slots(*limits))

    def _stacked(self, arrays: dict[int, FloatArray], missing: float) -> FloatArray:
        shape = next(iter(arrays.values())).shape
        absent = np.full(shape, missing)
        return np.array([arrays.get(group, absent) for group in range(len(self.inventory.groups))])

    @cached_property
    def unit_s(self) -> FloatArray:
        """[group, point]"""
        return self._stacked({g: self.layers.mean(s.layer_s) for g, s in self.stages.items()}, 1)

    @cached_property
    def fixed_s(self) -> FloatArray:
        """[group, position, point]"""
        return self._stacked({g: stage.fixed_s for g, stage in self.stages.items()}, 1)

    @cached_property
    def lull(self) -> FloatArray:
        """[group, point]. A pipeline is credited with the greatest of its stages'."""
        return self._stacked({g: stage.lull for g, stage in self.stages.items()}, 1)

    @cached_property
    def memory_units(self) -> FloatArray:
        """[group, position, point]: the most units that fit in memory."""
        rooms = {
            group: (stage.room_bytes / self.layers.mean(stage.layer_bytes)[:, None]).min(axis=0)
            for group, stage in self.stages.items()
        }
        return np.clip(np.floor(self._stacked(rooms, 0)), 0, self.layers.units)

    @cached_property
    def room_units(self) -> FloatArray:
        """The layer units that each stage can hold within both its memory and the targets' time."""
        ceiling_s = self.config.longest_round_trip_s / self.lull[:, None] / self.points.microbatches
        in_time = np.floor((ceiling_s - self.fixed_s) / self.unit_s[:, None])
        return np.clip(in_time, 0, self.memory_units)

    def links_s(self, template: PipelineTemplate) -> tuple[float, float, float]:
        """Seconds a token on all its hops and on the slowest, and their latency, there and back."""
        routes = list(self.inventory.hops(template))
        each = [
            self.stages[group].wire_bytes_per_token / route.bandwidth_bytes_s
            for group, route in zip(stages_of(template), routes, strict=False)
        ]
        latency_s = sum(route.latency_s for route in routes) + self.inventory.return_s(template)
        return sum(each), max(each, default=0.0), latency_s

    def engine_runs(self, template: PipelineTemplate) -> bool:
        return not self.refusal(template)

    def refusal(self, template: PipelineTemplate) -> str | None:
        """Why the engine cannot run a replica of this template, as a clause."""
        stages = stages_of(template)
        if len(stages) == 1:
            return self._refusals[stages[0]]
        if reason := self._joined_refusal(frozenset(stages)):
            return reason
        return "it needs only one stage in a decode replica" if self.one_stage_only else None

    def _stage_refusal(self, group: TpGroup) -> str | None:
        engine, model, config = self._engine, self.problem.architecture, self.config
        types, degree = list(dict.fromkeys(card.type for card in group.cards)), len(group.slots)
        if not (formats := stage_formats(config.formats, model.dtype, types)):
            return "its cards lack the formats that were asked for"
        drafter = config.speculation and config.speculation.drafter(model, self.problem.draft)
        if drafter and engine.shards_draft_model and (reason := engine.tp_refusal(drafter, degree)):
            return f"the draft is sharded too, and {reason}"
        reasons = [engine.formats_refusal(model, formats, card) for card in types]
        reasons += [engine.tp_refusal(model, degree), engine.stage_refusal(types)]
        reasons.append(engine.mixing_refusal(model, formats, types))
        reasons.append(self.problem.maker_refusal(group.host.hosts[0], types[0]))
        return next(filter(None, reasons), None)

    def _cannot_join(self, groups: frozenset[int]) -> str | None:
        """Why these groups cannot be the stages of one pipeline, in any order or number."""
        engine, model = self._engine, self.problem.architecture
        if reason := next(filter(None, (self._refusals[group] for group in sorted(groups))), None):
            return reason
        stages = [self.stages[group] for group in sorted(groups)]
        if any(stage.ranks[0].card.mig for stage in stages):
            return "NCCL cannot join a MIG slice to other cards"
        if len(set(map(self.pipeline_kind, groups))) > 1:
            return "it needs one TP degree, device and format for all stages"
        types = [rank.card for stage in stages for rank in stage.ranks]
        return engine.pipeline_refusal(model) or engine.mixing_refusal(
            model, stages[0].formats, types
        )

    @cached_property
    def joinable_types(self) -> list[frozenset[str]]:
        """For each type of card, the types that the engine lets share a pipeline with it."""
        single = {s.ranks[0].card.name: g for g, s in self.stages.items() if len(s.ranks) == 1}
        return [
            frozenset(
                name
                for name, other in single.items()
                if not self._joined_refusal(frozenset((group, other)))
            )
            for group in single.values()
        ]

    def transfer_end(self, groups: Sequence[int]) -> TransferEnd:
        """What the engine's rules on KV transfers need to know of a replica with these stages."""
        return self._transfer_end(groups[0], frozenset(groups), len(groups))

    def _end_of(self, first: int, groups: frozenset[int], stages: int) -> TransferEnd:
        cards = frozenset(rank.card for group in groups for rank in self.stages[group].ranks)
        stage, speculation = self.stages[first], self.config.speculation
        draft = speculation.draft if speculation and stage.draft else None
        return TransferEnd(stage.formats, len(stage.ranks), stages, cards, draft)

    @cached_property
    def may_begin(self) -> np.ndarray:
        """A mask of the cuts, from 0 to the number of layers, at which a stage may begin."""
        model = self.problem.architecture
        inner = (not self._engine.cut_refusal(model, n) for n in range(1, self.layers.count))
        return np.array([True, *inner, True])

    def depth_suits(self, stages: int) -> np.ndarray:
        """A mask of the points whose microbatches suit a pipeline of so many stages."""
        return self.config.suits_stages(self.points, stages)
