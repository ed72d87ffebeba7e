"""Compares two plans: the change in each figure, and the replicas to keep, stop and start."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.placement import Replica, workers_of
from mixfleet.planner.plan.schema import AnyPlan, JointPlan, Plan


@dataclass(frozen=True)
class Change:
    """One figure in both plans. It is None in a plan that lacks it."""

    old: float | None
    new: float | None


@dataclass(frozen=True)
class Move:
    """A replica that is kept, stopped or started. One that is kept has its new name and share."""

    name: str
    role: str
    share: float
    cards: tuple[str, ...]
    old_name: str | None = None  # of one that is kept


@dataclass(frozen=True)
class ModelDiff:
    """What changes for one model, which may be in only one of the plans."""

    name: str
    figures: Mapping[str, Change]
    keep: tuple[Move, ...]
    stop: tuple[Move, ...]
    start: tuple[Move, ...]


@dataclass(frozen=True)
class PlanDiff:
    """What changes from one plan to another."""

    figures: Mapping[str, Change]  # of the whole fleet
    models: tuple[ModelDiff, ...]


def diff(old: AnyPlan | str | Path, new: AnyPlan | str | Path) -> PlanDiff:
    """Compare two plans or plan files. Their models are paired by name, or else by source."""
    before, after = (
        load_plan(each) if isinstance(each, str | Path) else each for each in (old, new)
    )
    unpaired = {plan.served_name: plan for plan in before.models}
    partners = {plan.served_name: unpaired.pop(plan.served_name, None) for plan in after.models}
    models = []
    for plan in after.models:
        if not (partner := partners[plan.served_name]):
            only = len(before.models) == len(after.models) == 1
            alike = (
                n for n, each in unpaired.items() if only or each.model.source == plan.model.source
            )
            partner = unpaired.pop(next(alike, ""), None)
        models.append(_model_diff(plan.served_name, partner, plan))
    models += (_model_diff(name, plan, None) for name, plan in unpaired.items())
    return PlanDiff(_changes(_fleet_figures(before), _fleet_figures(after)), tuple(models))


def _model_diff(name: str, old: Plan | None, new: Plan | None) -> ModelDiff:
    def by_workers(plan: Plan | None) -> dict[object, Replica]:
        if not plan:
            return {}
        loaded = plan.model.source, plan.model.revision, plan.engine.server
        return {(loaded, workers_of(replica)): replica for replica in plan.replicas}

    before, after = by_workers(old), by_workers(new)
    return ModelDiff(
        name,
        _changes(_model_figures(old), _model_figures(new)),
        keep=tuple(
            _move(replica, before[key].name) for key, replica in after.items() if key in before
        ),
        stop=tuple(_move(replica) for key, replica in before.items() if key not in after),
        start=tuple(_move(replica) for key, replica in after.items() if key not in before),
    )


def _move(replica: Replica, old_name: str | None = None) -> Move:
    return Move(
        replica.name, replica.role, replica.share, tuple(r.id for r in replica.ranks), old_name
    )


def _fleet_figures(plan: AnyPlan) -> dict[str, float | None]:
    return {
        "headroom": plan.headroom if isinstance(plan, JointPlan) else None,
        "cards": len(plan.cards_in_use),
        "price_per_hour": plan.fleet.price_of(plan.cards_in_use),
    }


def _model_figures(plan: Plan | None) -> dict[str, float | None]:
    if not plan:
        return {}
    return {
        **asdict(plan.predicted),
        "requests_per_s_after_loss": plan.worst_loss.requests_per_s if plan.worst_loss else None,
        "input_tokens": plan.workload.input_tokens,
        "output_tokens": plan.workload.output_tokens,
        "max_context": max(replica.limits.max_context for replica in plan.replicas),
    }


def _changes(old: Mapping[str, float | None], new: Mapping[str, float | None]) -> dict[str, Change]:
    changes = {name: Change(old.get(name), new.get(name)) for name in {**old, **new}}
    return {name: each for name, each in changes.items() if each != Change(None, None)}
