"""From a fleet and several models to a checked plan, with its baselines and its bound."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mixfleet.common.errors import InfeasibleError, InputError, MixfleetError
from mixfleet.common.processes import in_parallel
from mixfleet.common.threads import rare_collections
from mixfleet.hardware_profiles.fleet import Fleet, Pin
from mixfleet.planner.explain.purchases import Shortfall, purchase_words, purchases
from mixfleet.planner.explain.targets import with_slower_tpot
from mixfleet.planner.joint.options import JointOptions, naming
from mixfleet.planner.joint.search import DivisionSearch, Outcome
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.schema import (
    IdleCard,
    JointBaseline,
    JointPlan,
    Plan,
    Purchase,
    SolverSummary,
)
from mixfleet.planner.plan.verify import joint_faults
from mixfleet.planner.planning import on_able_engine, plan_for, with_advice, with_current
from mixfleet.planner.search.objectives import check_prices
from mixfleet.planner.search.running import keepable, sets_to_keep, transition
from mixfleet.planner.search.throughput import NEARLY_AS_GOOD, SOLVED_NEARLY
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.quick import quick_rate

log = logging.getLogger(__name__)

_EASINGS = (1, 1.5, 2.25)  # of a TPOT target that the user did not set
_SURE_HEADROOM = 1.1  # by the solver
_FAMILY = (
    "All divisions of the cards among the models, each of whose replicas serves any of its model's "
    "requests. It bounds the headroom by the solver's rates, and not a simulated one."
)


@rare_collections()
def joint_plan_for(options: JointOptions) -> JointPlan:
    """Makes and verifies a plan for several models. Its headroom may be below 1."""
    started = time.perf_counter()
    if options.objective == "cost":
        check_prices(options.fleet)
    options = options.each(_servable)
    search = DivisionSearch(options)
    bound, best = search.bound(), search.best()
    if not (best and best.headroom >= 1) and (eased := _with_eased_tpot(options, search)):
        other = DivisionSearch(eased, search.shares_held)
        if (found := other.best()) and (not best or found.headroom >= 1):
            options, search, bound, best = eased, other, other.bound(), found
    by_hosts = _by_hosts(options, search) if options.compare or not best else None
    if not options.fleet.pins:
        best = max(best, by_hosts, key=search.merit)
    if not best:
        raise _do_not_fit(options)
    chosen = _restarting_least(options, search, best)

    plans = _finished(options, chosen)
    solved = min(plan.solver.objective / (plan.rate or 1) for plan in plans)
    baselines = {"by_host": _host_baseline(options.fleet, by_hosts)} if options.compare else {}
    if options.fleet.current:
        baselines = {"current": _current_baseline(options.fleet, plans), **baselines}
    made = JointPlan(
        fleet=options.fleet,
        objective=options.objective,
        models=plans,
        idle=tuple(_idle(options, plans)),
        solver=SolverSummary(solved, max(bound, solved), 0.0, _FAMILY),
        baselines=baselines,
        purchases=_purchases(options, chosen.headroom) if options.compare else (),
        notes=tuple(_notes(options, chosen, kept=chosen is not best)),
    )
    if faults := joint_faults(made):
        raise MixfleetError(f"The solver made a plan that fails its own check: {faults[0]}.")
    return replace(made, solver=replace(made.solver, seconds=time.perf_counter() - started))


def _servable(options: PlanOptions) -> PlanOptions:
    """Settles a model's engine and TPOT target on the whole fleet, or raises if it has none."""
    with naming(options.name):
        options = on_able_engine(options)
        if quick_rate(options):
            return options
        if options.auto_tpot and (
            slower := next(filter(quick_rate, with_slower_tpot(options)), None)
        ):
            return slower
        alone = plan_for(replace(options, running=(), advise=False))  # which says why, or finds one
        return replace(options, targets=alone.targets)


def _with_eased_tpot(options: JointOptions, search: DivisionSearch) -> JointOptions | None:
    """The options with slower default TPOT targets, if the solver expects the rates to hold then.

    Each model goes back to the fastest target that it can have.
    """
    most = replace(options, objective="throughput")

    def eased(steps: Mapping[str, int]) -> JointOptions:
        def slower(own: PlanOptions) -> PlanOptions:
            if not (own.targets.tpot_s and (step := steps.get(own.name))):
                return own
            tpot_s = round(own.targets.tpot_s * _EASINGS[step], 3)
            return replace(own, targets=replace(own.targets, tpot_s=tpot_s))

        return most.each(slower)

    def holds(steps: Mapping[str, int]) -> bool:
        return DivisionSearch(eased(steps), search.shares_held).solved_merit() >= _SURE_HEADROOM

    steps = {name: len(_EASINGS) - 1 for name, own in options.models.items() if own.auto_tpot}
    if not (steps and holds(steps)):
        return None
    log.info("Searching for slower TPOT targets")
    for name, slowest in list(steps.items()):
        steps[name] = next((n for n in range(slowest) if holds(steps | {name: n})), slowest)
    return replace(eased(steps), objective=options.objective) if any(steps.values()) else None


def _by_hosts(options: JointOptions, search: DivisionSearch) -> Outcome | None:
    """The best division of whole hosts. As other baselines do, it places pinned cards as any."""
    if options.fleet.pins:
        search = DivisionSearch(options.on(replace(options.fleet, pins=())), search.shares_held)
    return search.best(whole_hosts=True)


def _restarting_least(options: JointOptions, search: DivisionSearch, best: Outcome) -> Outcome:
    """The outcome that keeps most of what runs, of those within 3% of the best."""
    running = [
        replace(p, model=name) for name, own in options.models.items() for p in keepable(own)
    ]
    pinned = {card for pin in options.fleet.pins for card in pin.cards}
    running = sorted(
        (p for p in running if pinned.isdisjoint(p.cards)), key=lambda p: -len(p.cards)
    )
    stopped = {
        cards
        for name, own in options.models.items()
        for cards in transition(own.running, best.plans[name].replicas, own.model.architecture).stop
    }
    if not (others := [pin for pin in running if pin.cards in stopped]):
        return best
    log.info("Searching for replicas to keep")
    anyway = [pin for pin in running if pin not in others]

    def search_with(pins: Sequence[Pin]) -> DivisionSearch:
        fleet = replace(options.fleet, pins=(*options.fleet.pins, *anyway, *pins))
        return DivisionSearch(options.on(fleet), search.shares_held)

    def solved_with(pins: Sequence[Pin]) -> float:
        with suppress(InfeasibleError, InputError):
            return search_with(pins).solved_merit()
        return 0.0

    least, (holds, merit) = SOLVED_NEARLY * solved_with([]), search.merit(best)
    for pins in sets_to_keep(others, lambda some: solved_with(some) >= least > 0):
        found = search_with(pins).best()
        if found and search.merit(found) >= (holds, NEARLY_AS_GOOD * merit):
            return found
    return best


def _finished(options: JointOptions, outcome: Outcome) -> tuple[Plan, ...]:
    """Each model's plan, with its user's pins alone, its advice, and the way from what runs."""

    def finished(name: str) -> Plan:
        own, plan = options.models[name], outcome.plans[name]
        plan = replace(plan, fleet=replace(plan.fleet, pins=own.fleet.pins), baselines={})
        if own.fleet.current:
            with naming(name):
                plan = with_current(plan, own)
        elif options.fleet.current:
            plan = replace(plan, transition=transition((), plan.replicas, own.model.architecture))
        return with_advice(plan, outcome.options[name])

    return tuple(in_parallel([partial(finished, name) for name in options.models]))


def _host_baseline(fleet: Fleet, outcome: Outcome | None) -> JointBaseline:
    if not outcome:
        return JointBaseline(0.0, reason="no division of whole hosts serves every model")
    hosts = (f"{name}: {len(plan.fleet.hosts):,}" for name, plan in outcome.plans.items())
    in_use = (card for plan in outcome.plans.values() for card in plan.cards_in_use)
    return JointBaseline(outcome.headroom, fleet.price_of(in_use), f"hosts of {', '.join(hosts)}")


def _current_baseline(fleet: Fleet, plans: Sequence[Plan]) -> JointBaseline:
    price = fleet.price_of(card for pin in fleet.current for card in pin.cards)
    for plan in plans:
        if not (today := plan.baselines.get("current")):
            return JointBaseline(0.0, price, reason=f"it has no replica of {plan.name}")
        if today.reason:
            return JointBaseline(0.0, price, reason=f"for {plan.name}, {today.reason}")
    headroom = min(plan.baselines["current"].requests_per_s / (plan.rate or 1) for plan in plans)
    return JointBaseline(headroom, price)


def _idle(options: JointOptions, plans: Sequence[Plan]) -> Iterator[IdleCard]:
    reasons = {card.id: f"for {plan.name}, {card.reason}" for plan in plans for card in plan.idle}
    in_use = {card for plan in plans for card in plan.cards_in_use}
    usual = "no model would serve more with it"
    if options.objective == "cost":
        usual = "the other cards hold the rates for less"
    for card in options.fleet.cards:
        if card not in in_use:
            yield IdleCard(card, reasons.get(card, usual))


def _notes(options: JointOptions, outcome: Outcome, *, kept: bool) -> Iterator[str]:
    if kept:
        yield "It keeps replicas that run today, as no other plan was found to be 3% better."
    ours = [name for name, own in options.models.items() if own.auto_tpot]
    if ours and outcome.headroom < 1:
        yield f"The TPOT target is a default for {', '.join(ours)}. A slower one may hold more."
    hosts = [host.name for plan in outcome.plans.values() for host in plan.fleet.hosts]
    if len(set(hosts)) < len(hosts) and len(options.fleet.hosts) > 1:
        yield "Where models share a host, each is planned on its own part of that host's NIC."


def _purchases(options: JointOptions, headroom: float) -> tuple[Purchase, ...]:
    if headroom >= 1:
        return ()
    most = replace(options, objective="throughput")

    def solve(fleet: Fleet) -> float:
        return DivisionSearch(most.on(fleet)).solved_merit(Effort.QUICK)

    def plan(fleet: Fleet) -> float:
        outcome = DivisionSearch(most.on(fleet)).best()
        return outcome.headroom if outcome else 0.0

    return purchases(Shortfall(options.fleet, 1.0, headroom, solve, plan))


def _do_not_fit(options: JointOptions) -> InfeasibleError:
    names = ", ".join(options.models)
    lines = [f"Each of {names} has a plan on {options.fleet.name} by itself, but not all at once."]
    if options.compare and (found := _purchases(options, 0.0)):
        lines.append("Any one of these would hold their rates, in simulation:")
        lines += (f"  {purchase_words(each)}: a headroom of {each.holds:.3g}" for each in found)
    return InfeasibleError("\n".join(lines))
