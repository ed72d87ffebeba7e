"""The reuse-distance curve, against the real scheduler, and the order of sessions' turns."""

from collections import defaultdict
from itertools import islice, pairwise
from random import Random
from statistics import fmean

import pytest

from mixfleet.planner.plan.placement import Limits
from mixfleet.planner.scheduling.request import Request
from mixfleet.planner.scheduling.scheduler import Scheduler
from mixfleet.planner.simulator.arrivals import SyntheticPrompts, draw_turns
from mixfleet.planner.workload.from_trace import traffic_of, workload_of
from mixfleet.planner.workload.reuse import CachedWorkload, curve_of_sessions, curve_of_traffic
from mixfleet.planner.workload.sessions import Sessions, interleaved_turns
from mixfleet.planner.workload.traces import Trace, TraceRequest


def trace_of(*prompts):
    """Requests of whole blocks, each named by a letter, with answers of 16 tokens."""
    rows = (TraceRequest(512 * len(each), 16, at, tuple(each)) for at, each in enumerate(prompts))
    return Trace("trace", tuple(rows), timed=True)


def scheduler_hits(requests, kv_tokens):
    """The tokens that the real scheduler finds cached, with one request at a time."""
    scheduler, prompts = Scheduler(Limits(1, 8192, 8192, kv_tokens, 1)), SyntheticPrompts(0)
    hits = []
    for index, each in enumerate(requests):
        scheduler.add(request := Request(index, prompts.of(each), each.output_tokens))
        while step := scheduler.next_step():
            scheduler.finish_step(step, [(0,)] * len(step.sampled))
        hits.append(request.cached_tokens)
    return hits


def test_a_prefix_hits_just_if_the_cache_holds_all_that_was_used_since():
    curve = curve_of_traffic(traffic_of(trace_of("ab", "cd", "ef", "gh", "abi")))
    used = 3 * (1024 + 16) + 1024
    assert list(curve.cached(used)) == [0, 0, 0, 0, 1024]
    assert list(curve.cached(used - 100)) == [0, 0, 0, 0, 924]
    assert curve.hit_rate(used - 1024) == 0
    assert curve.size_for(0.1) == curve.size_for(1) == used


def test_a_system_prompt_is_in_every_cache_and_held_once():
    trace = trace_of("sa", "sb", "sc", "sad", "se")
    curve = curve_of_traffic(traffic_of(trace))
    least, most = (CachedWorkload.of(workload_of(trace), curve, size) for size in (0, 10**6))
    assert least.common_tokens == most.common_tokens == pytest.approx(4 * 512 / 5)
    assert list(least.prefills) == [1024, 512, 512, 1024, 512]
    assert list(most.prefills) == [1024, 512, 512, 512, 512]
    assert most.prefill_tokens == pytest.approx(fmean(most.prefills))
    assert most.prefill_pairs == pytest.approx(512**2 / 2 * (4 + 3 + 3 + 5 + 3) / 5)


@pytest.mark.parametrize("seed", range(3))
def test_the_curve_of_a_trace_is_the_real_schedulers_hit_rate(seed):
    rng, contexts, prompts = Random(seed), defaultdict(list), []
    for step in range(150):
        context = contexts[rng.randrange(12)]
        context[:] = [*(context if len(context) < 5 else ()), step]
        prompts.append(tuple(context))
    trace = trace_of(*prompts)
    curve, total = curve_of_traffic(traffic_of(trace)), 512 * sum(map(len, prompts))
    real = {
        size: sum(scheduler_hits(trace.requests, size)) / total for size in (8192, 24000, 2**18)
    }
    assert real[8192] + 0.15 < real[24000] < real[2**18]
    assert {size: curve.hit_rate(size) for size in real} == pytest.approx(real, abs=0.01)


@pytest.mark.parametrize("kv_tokens", [16_000, 48_000, 160_000])
def test_the_curve_of_sessions_is_the_real_schedulers_hit_rate(kv_tokens):
    sessions = Sessions(turns=4, think_time_s=30, input_tokens=400, output_tokens=16)
    past, coming = draw_turns(sessions, 1.0, 0, kv_tokens, Random(0))
    turns = list(islice(coming, 400))
    hits = scheduler_hits(past + turns, kv_tokens)[len(past) :]
    real = sum(hits) / sum(turn.input_tokens for turn in turns)
    assert curve_of_sessions(sessions, 1.0, 0).hit_rate(kv_tokens) == pytest.approx(real, abs=0.05)


def test_turns_come_in_order_after_their_answer_and_a_think_time():
    places = defaultdict(list)
    for place, turn in enumerate(islice(interleaved_turns(5, 10, 40, Random(0)), 10_000)):
        places[turn.session].append((place, turn.number))
    steps = [pair for session in places.values() for pair in pairwise(session)]
    assert {later[1] - earlier[1] for earlier, later in steps} == {1}
    between = [later[0] - earlier[0] - 1 for earlier, later in steps]
    assert min(between) == 10
    assert fmean(between) == pytest.approx(10 + 40, rel=0.03)
