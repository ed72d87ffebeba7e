"""The analytic model's form, which the solver relies on, and its TPOT allowances."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from pytest import approx

from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.engines.batching import NATIVE_BATCHING
from mixfleet.planner.engines.vllm import VllmCapabilities
from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.workload.workload import Slo, Workload

_rng = Random(0)
_lengths = tuple((_rng.randint(10, 2000), _rng.randint(20, 400)) for _ in range(500))
VARIED = Workload(*np.mean(_lengths, axis=0).tolist(), lengths=_lengths)
TARGETS = Slo(5, 0.1)


@pytest.mark.parametrize("role", ["both", "prefill", "decode"])
@pytest.mark.parametrize("speculation", [None, Speculation("ngram", 2, 0.6)])
def test_the_rate_only_falls_as_the_round_trip_grows(role, speculation):
    config = ServingConfig(VARIED, 8192, TARGETS, role, speculation=speculation)
    points, round_trips_s = config.points(), np.geomspace(1e-3, 20, 60)
    index = np.arange(len(points))
    rates = np.array([config.rate(points, index, np.full(len(points), s)) for s in round_trips_s])
    assert rates[0].max() > 0
    assert (np.diff(rates, axis=0) <= 0).all()
    assert not rates[round_trips_s > config.longest_round_trip_s].any()


@pytest.mark.parametrize(("tokens", "acceptance"), [(1, 0.6), (2, 0.6), (4, 0.8)])
def test_the_longest_round_trip_allows_for_unlucky_drafts(tokens, acceptance):
    rng, steps_per_gap = Random(0), []
    for _, output in _lengths * 4:
        steps, produced = 0, 1
        while produced < output:
            steps += 1
            produced += next((n for n in range(tokens) if rng.random() > acceptance), tokens) + 1
        steps_per_gap.append(steps / (output - 1))
    plain, speculating = (
        ServingConfig(VARIED, 8192, TARGETS, speculation=speculation).longest_round_trip_s
        for speculation in (None, Speculation("ngram", tokens, acceptance))
    )
    assert plain / speculating == approx(np.percentile(steps_per_gap, 99), rel=0.05)


def test_a_slow_kv_transfer_leaves_less_time_for_steps():
    quick, slow, hopeless = (
        ServingConfig(
            VARIED, 8192, TARGETS, "decode", kv_transfer_token_s=token_s
        ).longest_round_trip_s
        for token_s in (0, 2e-4, 1)
    )
    assert quick == 0.1 > slow > 0.05 > 1e-3 > hopeless


def test_a_step_that_could_hold_a_state_block_must_have_room_for_one_beside_its_decodes():
    config = ServingConfig(Workload(1000, 801), 8192)
    points = config.points()
    stalled = points[config.stalls_prefill(points, 832)]
    assert set(stalled.decodes) == {d for d in points.decodes if 832 <= 2.25 * d < 832 * 1.8}
    assert len(stalled)
    short = ServingConfig(Workload(100, 81), 8192)  # each prompt fits whole
    assert not short.stalls_prefill(short.points(), 832).any()


def test_vllm_pipelines_get_a_microbatch_for_each_stage_whatever_is_pinned():
    rule = VllmCapabilities.batching_rule
    config = ServingConfig(VARIED, 8192, limits={"microbatches": 2}, batching_rule=rule)
    points = config.points()
    suited = points[config.suits_stages(points, 11)]
    assert set(suited.microbatches[suited.decodes > 1]) == {11}


def test_a_pulled_kv_transfer_counts_against_ttft_and_not_tpot():
    def config(role, rule):
        return ServingConfig(
            Workload(4000, 50),
            8192,
            Slo(2, 0.1),
            role,
            kv_transfer_token_s=1e-4,
            batching_rule=rule,
        )

    def best_prefill_rate(rule):
        points = config("prefill", rule).points()
        trips_s = points.prefill_tokens * 1e-4
        return config("prefill", rule).rate(points, np.arange(len(points)), trips_s)[0]

    pulling = replace(NATIVE_BATCHING, pulls_kv=True)
    assert config("decode", pulling).longest_round_trip_s == 0.1
    assert config("decode", NATIVE_BATCHING).longest_round_trip_s < 0.09
    assert 0 < best_prefill_rate(pulling) < best_prefill_rate(NATIVE_BATCHING)
