"""Per-card figures for the cards in use. The plan's file and /metrics count idle cards too."""

from dataclasses import dataclass

from mixfleet.planner.cost.stage import peaks_of
from mixfleet.planner.plan.schema import Plan


@dataclass(frozen=True)
class Efficiency:
    mfu: float
    tokens_per_gpu_s: float


def of_cards_in_use(plan: Plan, mfu: float, tokens_per_gpu_s: float) -> Efficiency:
    """Restate figures of the whole fleet for the cards that the plan uses."""
    whole = peaks_of(plan.fleet, plan.replicas)
    used = peaks_of(plan.fleet.only(plan.cards_in_use), plan.replicas)
    return Efficiency(
        min(mfu * whole.flops / used.flops, 1.0), tokens_per_gpu_s * whole.cards / used.cards
    )


def predicted_efficiency(plan: Plan) -> Efficiency:
    return of_cards_in_use(plan, plan.predicted.mfu, plan.predicted.tokens_per_gpu_s)
