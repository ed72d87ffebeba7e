"""What a plan keeps of a trace: a sample of its lengths, and its traffic to replay."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, count, islice
from pathlib import Path
from random import Random
from statistics import fmean

from mixfleet.common.errors import InputError
from mixfleet.planner.workload.traces import Trace, TraceRequest, read_trace
from mixfleet.planner.workload.traffic import MAX_KEPT_REQUESTS, Traffic, busiest_rows
from mixfleet.planner.workload.workload import Workload

SAMPLED_LENGTHS = 2000


def workload_from_trace(path: str | Path) -> Workload:
    return workload_of(read_trace(path))


def workload_of(trace: Trace) -> Workload:
    """Summarise a trace as its true mean lengths, and an even sample that keeps the longest."""
    pairs = [(request.input_tokens, request.output_tokens) for request in trace.requests]
    sample = sorted(pairs, key=lambda pair: (sum(pair), pair))
    if len(sample) > SAMPLED_LENGTHS:
        stride = len(sample) / SAMPLED_LENGTHS
        middles = (int((stratum + 0.5) * stride) for stratum in range(SAMPLED_LENGTHS - 1))
        sample = [*(sample[index] for index in middles), sample[-1]]
    return Workload(
        input_tokens=fmean(prompt for prompt, _ in pairs),
        output_tokens=fmean(output for _, output in pairs),
        trace=trace.name,
        lengths=tuple(sample),
    )


def with_arrivals(workload: Workload, trace: Trace, arrivals: str | None) -> Workload:
    """Add the trace's traffic, as `--arrivals` asks: by default at its own times, if it has any."""
    if arrivals != "poisson" and (traffic := traffic_of(trace)):
        return replace(workload, traffic=traffic)
    if arrivals == "trace":
        raise InputError(
            f"--arrivals trace needs time stamps that differ, and {trace.name} has none. "
            "Add a timestamp column, or use --arrivals poisson."
        )
    if arrivals is None and trace.timed and len(trace.requests) > 1:
        logging.getLogger(__name__).warning(
            f"{trace.name}: its time stamps are all equal, so arrivals are taken to be Poisson."
        )
    first = enumerate(trace.requests[:MAX_KEPT_REQUESTS])
    in_order = replace(trace, requests=tuple(replace(r, arrival_s=at) for at, r in first))
    return with_poisson_arrivals(replace(workload, traffic=traffic_of(in_order)))


def with_poisson_arrivals(workload: Workload) -> Workload:
    """The workload without its bursts. If its prompts share prefixes, they keep their order."""
    if not (traffic := workload.traffic) or not any(traffic.shared_blocks):
        return replace(workload, traffic=None)
    rng = Random(0)
    gaps_s = (rng.expovariate(1) for _ in range(len(traffic) - 1))
    times_s = tuple(round(at_s, 6) for at_s in accumulate(gaps_s, initial=0.0))
    rate = len(traffic) / times_s[-1]
    drawn = replace(traffic, arrivals_s=times_s, recorded_requests_per_s=rate, poisson=True)
    return replace(workload, traffic=drawn)


def traffic_of(trace: Trace) -> Traffic | None:
    """Keep a bounded part of a trace to replay. None if its requests do not differ in time."""
    if not (span_s := trace.requests[-1].arrival_s):
        return None
    times_s = [request.arrival_s for request in trace.requests]
    inputs = [request.input_tokens for request in trace.requests]
    outputs = [request.output_tokens for request in trace.requests]
    rows, rate = busiest_rows(times_s, inputs, outputs), len(times_s) / span_s
    if len(rows) < len(times_s):  # each request keeps the gap before it
        gaps_s = (times_s[row] - times_s[row - 1] for row in rows[1:])
        times_s = [round(at_s, 9) for at_s in accumulate(gaps_s, initial=0.0)]
        times_s[-1] = times_s[-1] or 1 / rate
    blocks, shared_blocks, shared_with = _shared_prefixes([trace.requests[row] for row in rows])
    return Traffic(
        len(trace.requests),
        rate,
        tuple(times_s),
        tuple(inputs[row] for row in rows),
        tuple(outputs[row] for row in rows),
        blocks,
        shared_blocks,
        shared_with,
    )


def trace_of(traffic: Traffic, name: str) -> Trace:
    """The requests that `traffic_of` kept. Their blocks have new ids, and the same prefixes."""
    new_ids = count()
    prompts: list[tuple[int, ...]] = []
    for blocks, shared, earlier in zip(
        traffic.blocks, traffic.shared_blocks, traffic.shared_with, strict=True
    ):
        prefix = prompts[earlier][:shared] if shared else ()
        prompts.append((*prefix, *islice(new_ids, blocks - shared)))
    columns = traffic.input_tokens, traffic.output_tokens, traffic.arrivals_s
    requests = map(TraceRequest, *columns, prompts or [()] * len(traffic))
    return Trace(name, tuple(requests), timed=True)


def _shared_prefixes(requests: Sequence[TraceRequest]) -> list[tuple[int, ...]]:
    """The columns `blocks`, `shared_blocks` and `shared_with`, if any request names its blocks."""
    if not any(request.blocks for request in requests):
        return [(), (), ()]
    # A prefix tree. A node is named by the first request to reach it, and by its depth.
    children: dict[tuple[int, int, Hashable], int] = {}
    rows = []
    for index, request in enumerate(requests):
        node = shared = earlier = 0
        blocks = request.blocks[: request.input_tokens]
        for depth, block in enumerate(blocks):
            if (node := children.setdefault((node, depth, block), index)) != index:
                shared, earlier = depth + 1, node
        rows.append((len(blocks), shared, earlier))
    return list(zip(*rows, strict=True))
