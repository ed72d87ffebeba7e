"""A plan for the hosts that are left, which keeps every replica that has lost nothing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count

from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import Replica, cards_of, replica_name
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.planning import plan_for
from mixfleet.planner.search.running import pin_of
from mixfleet.planner.workload.workload import Slo


def replan(plan: Plan, gone: Collection[str]) -> Plan:
    """Plans without the `gone` hosts. Raises InfeasibleError if the others cannot hold the model.

    Its latency targets are dropped if nothing can meet them.
    """
    fleet = plan.fleet
    kept = [r for r in plan.replicas if not any(fleet.cards[c].host in gone for c in cards_of(r))]
    if all(host.name in gone for host in fleet.hosts):
        raise InfeasibleError("No host is left.")
    survivors = fleet.only({id for id, card in fleet.cards.items() if card.host not in gone})
    for options in _options_to_try(plan, survivors, kept):
        try:
            new = _keeping(plan_for(options), kept, taken={r.name for r in plan.replicas})
            dropped = plan.targets if new.targets != plan.targets else plan.dropped_targets
            return replace(new, rate=plan.rate if plan.name else None, dropped_targets=dropped)
        except (InfeasibleError, InputError) as error:
            refusal = error
    raise InfeasibleError(str(refusal))


def options_of(plan: Plan, fleet: Fleet) -> PlanOptions:
    """Options that ask for the most of the plan's model, under its targets, on a fleet.

    Only formats and drafts that the plan already uses are chosen from, so that answers stay of the
    same quality.
    """
    own = plan.model.architecture
    drafting = next((r.speculation for r in plan.replicas if r.speculation), None)
    return PlanOptions(
        fleet=fleet,
        name=plan.name or "",
        model=plan.model,
        engine=plan.engine,
        workload=plan.workload,
        max_context=max(replica.limits.max_context for replica in plan.replicas),
        targets=plan.targets,
        weights=tuple(dict.fromkeys(_format(r.weights, own.dtype) for r in plan.replicas)),
        kv=tuple(dict.fromkeys(_format(r.kv, own.dtype) for r in plan.replicas)),
        speculate=drafting.draft if drafting else None,
        acceptance=drafting.acceptance if drafting else None,
        draft=plan.draft_model,
        disaggregate="auto" if any(r.hands_off_to for r in plan.replicas) else "never",
        max_weight_share=plan.max_weight_share,
        compare=False,
    )


def _options_to_try(plan: Plan, survivors: Fleet, kept: Sequence[Replica]) -> Iterator[PlanOptions]:
    """The options to plan with, from the most faithful to the most lenient."""
    pins = tuple(pin_of(replica, plan.model.architecture) for replica in kept)
    yield (options := options_of(plan, replace(survivors, pins=pins)))
    if plan.targets.given:
        yield replace(options, targets=Slo(), notes=("The latency targets cannot be met.",))


def _format(name: str, own: str) -> str | None:
    """A format as a flag names it. The checkpoint's own is None, so a card may use another."""
    return None if name == own else name


def _keeping(plan: Plan, kept: Sequence[Replica], taken: Collection[str]) -> Plan:
    """Puts the kept replicas back under their old names, since a pin cannot fix the shards."""
    originals = {cards_of(replica): replica for replica in kept}
    fresh = (name for number in count() if (name := replica_name(plan.name, number)) not in taken)
    chosen = {
        new.name: originals.get(cards_of(new)) or replace(new, name=next(fresh))
        for new in plan.replicas
    }

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(chosen[name].name for name in names)

    return replace(
        plan,
        replicas=tuple(
            replace(chosen[new.name], share=new.share, hands_off_to=renamed(new.hands_off_to))
            for new in plan.replicas
        ),
        bottlenecks=tuple(replace(b, replicas=renamed(b.replicas)) for b in plan.bottlenecks),
    )
