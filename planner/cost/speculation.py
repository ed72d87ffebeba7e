"""Whether speculative decoding would pay at a given acceptance rate, by the cost model."""

from dataclasses import replace
from math import inf

from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Replica, Speculation
from mixfleet.planner.plan.schema import Plan

WORTHWHILE_SPEEDUP = 1.05  # a smaller gain is within the cost model's error


def best_speedup(
    plan: Plan, speculation: Speculation, draft: Architecture | None, most_tokens: float = inf
) -> float | None:
    """The best speedup of decoding, over replicas, draft lengths, and a lone or a full batch.

    None if no replica can hold the draft. No step is taken to gain over `most_tokens`.
    """
    context = plan.workload.input_tokens + plan.workload.output_tokens / 2
    speedups = []
    for replica in (each for each in plan.replicas if each.role != "prefill"):
        cost = _cost(plan, replace(replica, speculation=speculation), draft)
        if cost.draft and not cost.draft.runs:
            continue
        if _draft_bytes(cost, replica) > _spare_bytes(plan, replica):
            continue
        full = max(replica.limits.max_sequences // replica.limits.microbatches, 1)
        speedups += [
            min(replace(speculation, tokens=tokens).tokens_per_step, most_tokens)
            * float(cost.decode_s(decodes, 0, context) / cost.decode_s(decodes, tokens, context))
            for decodes in (1, full)
            for tokens in range(1, speculation.tokens + 1)
        ]
    return max(speedups, default=None)


def _cost(plan: Plan, replica: Replica, draft: Architecture | None) -> ReplicaCost:
    return ReplicaCost(plan.fleet, plan.model.architecture, plan.engine, replica, draft)


def _draft_bytes(cost: ReplicaCost, replica: Replica) -> float:
    if not (draft := cost.draft):
        return 0
    return sum(
        draft.weights_bytes(rank, first=len(replica.stages) == 1)
        + draft.kv_bytes_per_token(rank) * replica.limits.max_context
        for rank in range(len(draft.parts))
    )


def _spare_bytes(plan: Plan, replica: Replica) -> float:
    """The free memory of all its cards, were it to hold one longest request and no draft."""
    kept = min(replica.limits.max_context / replica.limits.kv_tokens, 1)
    memories = (rank.memory for rank in replica.ranks)
    spare = sum(m.usable_bytes - m.used_bytes + (1 - kept) * m.kv_bytes for m in memories)
    own = plan.draft_model.architecture if plan.draft_model else None
    return max(spare, 0) + _draft_bytes(_cost(plan, replica, own), replica)
