"""About how many requests a replica runs in steady state.

A simulation starts with that many under way. From an empty replica it would take many request
lifetimes to get there. The estimate sets only the start, which the measurement leaves out.
"""

from collections.abc import Sequence

import numpy as np

from mixfleet.planner.cost.pipeline import round_trip_s
from mixfleet.planner.cost.queueing import littles_law_rate
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.simulator.sampling import ReplicaClass
from mixfleet.planner.workload.traffic import Traffic
from mixfleet.planner.workload.workload import Workload


def servable(workload: Workload, *replicas: Replica) -> Workload | None:
    """The part of a workload that is short enough for one of these replicas."""
    return workload.between(0, max(longest_request(replica.limits) for replica in replicas))


def served_share(traffic: Traffic, replicas: Sequence[Replica]) -> float:
    """The share of its requests that one of these replicas has room for."""
    longest = max(longest_request(replica.limits) for replica in replicas)
    return float(np.mean(np.add(traffic.input_tokens, traffic.output_tokens) <= longest))


def decode_steps(workload: Workload, replica: Replica) -> float:
    """The steps that a mean request decodes in."""
    gain = replica.speculation.tokens_per_step if replica.speculation else 1
    return workload.output_tokens / gain


def most_running(workload: Workload, kind: ReplicaClass) -> int:
    """The most requests that can run: the least that sequences, pages and step tokens allow."""
    replica, context = kind.replicas[0], workload.context_in_flight
    limits, steps = replica.limits, decode_steps(workload, replica)
    shared = workload.common_tokens
    held = context - shared + 1.5 * PAGE_TOKENS  # rounding, and the spare page
    fitting = (limits.kv_tokens - shared) / held
    if kind.pool:
        fitting = kind.pool.most_sequences(context, shared, workload.generated_in_flight)
    prefill = 0 if replica.role == "decode" else _prefill_tokens(workload)
    tokens = steps * (1 + _drafts(replica)) + prefill
    fed = limits.microbatches * limits.max_batch_tokens * steps / tokens
    return max(1, int(min(limits.max_sequences, fitting, fed)))


def running_at(rate: float, kind: ReplicaClass, workload: Workload) -> float:
    """The requests that run at this rate, if each step carries a whole prefill chunk or none."""
    replica = kind.replicas[0]
    limits, steps, depth = replica.limits, decode_steps(workload, replica), _drafts(replica)
    running = np.arange(1.0, most_running(workload, kind) + 1)
    in_flight = np.minimum(running, limits.microbatches)
    decodes = running / in_flight
    context, tokens = decodes * workload.context_in_flight, decodes * (1 + depth)
    chunk = np.clip(limits.max_batch_tokens - tokens, 1, _prefill_tokens(workload))
    chunks_a_request = _prefill_tokens(workload) / chunk
    with_chunk = np.minimum(1, chunks_a_request * decodes / steps) if replica.role == "both" else 0
    plain = StepSize(decodes, context, 0, 0, tokens, decodes * depth)
    mixed = plain._replace(
        prefill_tokens=chunk, prefill_pairs=workload.prefill_pairs / chunks_a_request
    )
    plain_s = np.array(kind.cost.stages_s(plain, depth))
    chunk_s = np.array(kind.cost.stages_s(mixed, depth)) - plain_s
    # Steps cannot overtake, so one chunk in a round holds up the whole round.
    held_up = 1 - (1 - with_chunk) ** in_flight
    through_s = (plain_s + held_up * chunk_s).sum(axis=0) + kind.cost.return_s
    slowest_stage_s, slowest_hop_s = (plain_s + with_chunk * chunk_s).max(axis=0), 0.0
    for hop in kind.cost.hops:
        through_s += hop.route.latency_s + hop.wire_s(tokens + held_up * chunk)
        slowest_hop_s = np.maximum(slowest_hop_s, hop.wire_s(tokens + with_chunk * chunk))
    trip_s = round_trip_s(through_s, slowest_stage_s, slowest_hop_s, in_flight)
    rates = np.maximum.accumulate(littles_law_rate(in_flight, trip_s, decodes, steps))
    return float(np.interp(rate, [0, *rates], [0, *running]))


def _prefill_tokens(workload: Workload) -> float:
    """Those of a mean request, if no session is evicted."""
    if workload.sessions:
        return workload.input_tokens * (1 - workload.best_hit_rate)
    return workload.prefill_tokens


def _drafts(replica: Replica) -> int:
    return replica.speculation.tokens if replica.speculation else 0
