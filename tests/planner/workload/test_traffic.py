import json
from itertools import accumulate, combinations
from random import Random

import pytest

from mixfleet.common.errors import InputError
from mixfleet.planner.simulator.arrivals import Poisson, TraceReplay, load_at, replayed
from mixfleet.planner.workload.from_trace import trace_of, traffic_of
from mixfleet.planner.workload.traces import Trace, TraceRequest, read_trace
from mixfleet.planner.workload.traffic import MAX_KEPT_REQUESTS
from mixfleet.planner.workload.workload import Workload


def trace_with(gaps_s, prompts=None):
    times_s = list(accumulate(gaps_s, initial=0.0))
    prompts = prompts or [100] * len(times_s)
    return Trace("t", tuple(map(TraceRequest, prompts, [10] * len(times_s), times_s)), timed=True)


def in_common(one, other):
    return max(count for count in range(len(one) + 1) if one[:count] == other[:count])


def test_a_short_trace_is_replayed_as_its_file_is():
    rng = Random(0)
    trace = trace_with([rng.expovariate(1) for _ in range(500)])
    workload = Workload(trace="t", traffic=traffic_of(trace))
    assert load_at(workload, 7.0) == TraceReplay(trace, 7.0)
    whole, first = (replayed(load_at(workload, 7.0, count), rng) for count in (None, 50))
    assert [r.arrival_s for r in first] == pytest.approx([r.arrival_s for r in whole[:50]])


def test_without_distinct_time_stamps_arrivals_are_poisson():
    workload = Workload(traffic=traffic_of(trace_with([0, 0])))
    assert load_at(workload, 2.0) == Poisson(workload, 2.0)


@pytest.mark.parametrize("seed", range(5))
def test_kept_prompts_share_the_same_prefixes(seed):
    rng = Random(seed)
    prompts = [tuple(rng.choices("ab", k=rng.randrange(7))) for _ in range(40)]
    requests = tuple(TraceRequest(4000, 1, at, blocks) for at, blocks in enumerate(prompts))
    kept = [r.blocks for r in trace_of(traffic_of(Trace("t", requests, True)), "t").requests]
    assert list(map(len, kept)) == list(map(len, prompts))
    for ours, theirs in zip(combinations(kept, 2), combinations(prompts, 2), strict=True):
        assert in_common(*ours) == in_common(*theirs)


@pytest.mark.parametrize("rows", [MAX_KEPT_REQUESTS + 1, 20_000])
@pytest.mark.parametrize("place", [0, 0.4, 1])
def test_a_long_trace_keeps_its_burst_at_its_own_pace(rows, place):
    gaps_s, prompts = [1.0] * (rows - 1), [100] * rows
    first = round(place * (rows - 60))
    gaps_s[first : first + 59], prompts[first : first + 60] = [0.01] * 59, [101] * 60
    traffic = traffic_of(trace_with(gaps_s, prompts))
    assert MAX_KEPT_REQUESTS - 500 <= len(traffic) <= MAX_KEPT_REQUESTS
    twice = load_at(Workload(traffic=traffic), 2 * rows / sum(gaps_s))
    burst = [r.arrival_s for r in replayed(twice, Random(0)) if r.input_tokens == 101]
    assert len(burst) == 60
    assert burst[-1] - burst[0] == pytest.approx(0.59 / 2)


def test_a_stretch_of_long_prompts_is_busy_too():
    prompts = [100] * 9000 + [5000] * 40 + [100] * 9000
    assert (
        traffic_of(trace_with([1.0] * (len(prompts) - 1), prompts)).input_tokens.count(5000) == 40
    )


@pytest.mark.parametrize("block", [16, 64, 512])
def test_ids_of_smaller_blocks_give_the_same_reuse(tmp_path, block):
    def row(at, time="timestamp_s"):
        ids = [*range(1024 // block), *(1000 * (at + 1) + n for n in range(3072 // block))]
        return json.dumps({time: at, "input_length": 4096, "output_length": 9, "hash_ids": ids})

    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(row, range(50))))
    assert traffic_of(read_trace(path)).shared_blocks == (0, *[2] * 49)
    if block < 512:
        path.write_text("\n".join(row(at, "timestamp") for at in range(50)))
        with pytest.raises(InputError, match="timestamp_s or timestamp_ms"):
            read_trace(path)


def test_ids_of_no_one_size_of_block_are_refused(tmp_path):
    row = {"input_tokens": 4000, "output_tokens": 9, "hash_ids": list(range(40))}
    (path := tmp_path / "trace.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match="more hash_ids than blocks"):
        read_trace(path)
