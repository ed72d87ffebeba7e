"""The solver against a brute force that names every card, and shares only the cost model."""

from functools import cache
from itertools import combinations, pairwise, permutations, product

import numpy as np
import pytest
from small_fleets import DENSE, EXPERTS, LENGTHS, random_fleet, write_model

from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.options import make_options
from mixfleet.planner.plan.placement import Formats
from mixfleet.planner.solver import column_generation
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import Solver

pytestmark = pytest.mark.slow

BF16 = Formats(dtype="bf16", weights="bf16", kv="bf16")


class BruteForce:
    def __init__(self, options):
        self.options, self.model = options, options.model.architecture
        self.config = ServingConfig(options.workload, options.max_context, options.targets)
        self.points = self.config.points()
        self.batch = self.config.batch(self.points)
        self.stage_s = cache(self._stage_s)
        self.replica_rate = cache(self._replica_rate)

    def best(self, cards):
        """The first card is idle, or in a replica with any of the others."""
        if not cards:
            return 0.0
        first, *rest = cards
        options = [self.best(rest)]
        for size in range(len(rest) + 1):
            for others in combinations(rest, size):
                left = [card for card in rest if card not in others]
                options.append(self.replica_rate((first, *others)) + self.best(left))
        return max(options)

    def _replica_rate(self, cards):
        rates = [0.0]
        for stages in ordered_partitions(cards):
            if all(len({card.host for card in stage}) == 1 for stage in stages):
                for shards in product(*map(self._shardings, stages)):
                    for inner in combinations(range(1, len(self.model.layers)), len(stages) - 1):
                        ranges = list(pairwise([0, *inner, len(self.model.layers)]))
                        rates.append(self._rate(stages, shards, ranges))
        return max(rates)

    def _shardings(self, cards):
        figures = [(c.type.bandwidth_bytes_s, c.type.bf16_flops, c.free_bytes) for c in cards]
        return {split_stage(self.model, weights) for weights in zip(*figures, strict=True)}

    def _stage_s(self, cards, shards, layers):
        engine, points, link = self.options.engine, self.points, self._host(cards[0]).link
        first, last = layers[0] == 0, layers[1] == len(self.model.layers)
        cost = StageCost(self.model, engine, [card.type for card in cards], shards, BF16, link)
        seconds = cost.fixed_s(self.batch, last=last)
        seconds += sum(n * cost.layer_s(kind, self.batch) for kind, n in cost.layer_counts(layers))
        for card, shard in zip(cards, shards, strict=True):
            part = ModelShard(self.model, shard, BF16)
            rank = RankMemory(part, engine, card.type, card.free_bytes)
            used = part.ends_bytes(first=first, last=last) + rank.workspace_bytes(
                points.max_batch_tokens,
                points.max_sequences,
                self.options.max_context,
                first=first,
                last=last,
            )
            for layer in self.model.layers[slice(*layers)]:
                used += part.weights_bytes(layer.tensors) + rank.layer_workspace_bytes
                used += part.kv_bytes_per_token(layer) * points.kv_tokens
            seconds = np.where(used <= rank.usable_bytes, seconds, np.inf)
        return seconds

    def _host(self, card):
        return self.options.fleet.hosts_by_name[card.host]

    def _route(self, source, target):
        one, other = self._host(source[0]), self._host(target[0])
        links = [one.link] if one is other else [one.nic, other.nic]
        return min(k.bandwidth_bytes_s for k in links), max(k.latency_s for k in links)

    def _rate(self, stages, shards, ranges):
        busy = [self.stage_s(*stage) for stage in zip(stages, shards, ranges, strict=True)]
        latency_s = self._route(stages[-1], stages[0])[1] if len(stages) > 1 else 0
        sent = self.batch.tokens * self.model.hidden * 2 / self.options.engine.gpu.link_efficiency
        for ends in pairwise(stages):
            bandwidth, latency = self._route(*ends)
            busy.append(sent / bandwidth)
            latency_s += latency
        depth = self.points.microbatches
        round_trip_s = np.maximum(sum(busy) + latency_s, depth * np.max(busy, axis=0))
        usable = np.flatnonzero(np.isfinite(round_trip_s) & (depth < 2 * len(stages)))
        return self.config.rate(self.points, usable, round_trip_s[usable]).max(initial=0)


def ordered_partitions(cards):
    found = set()
    for order in permutations(cards):
        for count in range(len(cards)):
            for inner in combinations(range(1, len(cards)), count):
                parts = (order[a:b] for a, b in pairwise([0, *inner, len(cards)]))
                found.add(tuple(tuple(sorted(part, key=rank_order)) for part in parts))
    return found


def rank_order(card):
    return -card.type.bandwidth_bytes_s, -card.free_bytes, card.type.name, card.id


def solved_both_ways(seed, tmp_path, config, **targets):
    fleet = random_fleet(seed, cards=3 + seed % 2)
    options = make_options(fleet, {"model": write_model(tmp_path, config), **LENGTHS, **targets})
    best = BruteForce(options).best(list(fleet.cards.values()))
    return Solver(options).solve(["both"], Effort.PROVEN), best


TARGETS = [{}, {"ttft": 0.4, "tpot": 0.04}]


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("seed", range(8))
def test_a_small_fleet_is_solved_exactly(seed, targets, tmp_path):
    placement, best = solved_both_ways(seed, tmp_path, DENSE, **targets)
    assert placement.solution.exhaustive
    assert placement.rate == pytest.approx(best, rel=1e-3)
    assert placement.solution.bound == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("seed", range(8, 12))
def test_unlike_layers_are_placed_as_well_as_by_brute_force(seed, tmp_path):
    placement, best = solved_both_ways(seed, tmp_path, EXPERTS)
    assert placement.rate == pytest.approx(best, rel=1e-3)
    assert placement.solution.bound >= best


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("seed", range(17, 21))
def test_the_bound_holds_where_two_heavy_kinds_of_layer_take_turns(seed, targets, tmp_path):
    turns = {"mlp_only_layers": [], "decoder_sparse_step": 2, "intermediate_size": 8192}
    placement, best = solved_both_ways(seed, tmp_path, EXPERTS | turns, **targets)
    assert placement.solution.bound >= best >= placement.rate / 1.001


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("seed", range(12, 17))
def test_the_method_for_large_fleets_comes_close_and_bounds_truly(
    seed, targets, tmp_path, monkeypatch
):
    monkeypatch.setattr(column_generation, "_MOST_TO_ENUMERATE", 0)
    placement, best = solved_both_ways(seed, tmp_path, DENSE, **targets)
    assert not placement.solution.exhaustive
    assert 0.99 * best <= placement.rate <= 1.001 * best
    assert placement.solution.bound >= best
