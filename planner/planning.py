"""From a fleet to a checked plan: solve, simulate the finalists, and explain the winner."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from mixfleet.common.errors import InfeasibleError, MixfleetError, TargetsMissedError
from mixfleet.common.threads import rare_collections
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.calibration.evidence import likely_range
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.bottlenecks import bottlenecks, describe, idle_cards
from mixfleet.planner.explain.infeasible import (
    CannotServeError,
    OutOfReachError,
    cannot_run,
    fits,
    out_of_reach,
)
from mixfleet.planner.explain.notes import plan_notes, unused_speculation
from mixfleet.planner.explain.reuse import reuse_of
from mixfleet.planner.explain.spare import worst_loss
from mixfleet.planner.explain.targets import with_slower_tpot
from mixfleet.planner.explain.what_if import advise
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.schema import (
    CANNOT_BE_SERVED,
    Baseline,
    Plan,
    Predicted,
    Price,
    SolverSummary,
)
from mixfleet.planner.plan.verify import faults
from mixfleet.planner.search.bursts import bursts_of, with_replay_rate
from mixfleet.planner.search.curve import curve
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.search.objectives import optimize
from mixfleet.planner.search.running import restarting_least, running_placement, transition
from mixfleet.planner.search.throughput import Optimum, best_held
from mixfleet.planner.servable import (
    engine_refusal,
    on_other_engines,
    with_own_float_kv,
    with_servers_at_hand,
)
from mixfleet.planner.solver.baselines import CANNOT_RUN
from mixfleet.planner.solver.packing.master import Status
from mixfleet.planner.solver.solver import Solver, SolverResult

log = logging.getLogger(__name__)


@rare_collections()
def plan_for(options: PlanOptions, *, curves: bool = False) -> Plan:
    """Makes and verifies a plan that its engine can serve.

    If no engine was named and only another than the default can serve the model on these cards,
    the plan is for that one. With `curves`, baselines are also simulated at lighter loads.
    """
    options = with_own_float_kv(options)
    if options.engine_named:
        return _plan_on_engine(options, curves)
    other = None
    if cause := engine_refusal(options):
        other = next((e for e in on_other_engines(options) if not engine_refusal(e)), None)
    if not other:
        try:
            return _plan_on_engine(options, curves)
        except CannotServeError as error:
            if not (other := next(filter(fits, on_other_engines(options)), None)):
                raise
            cause = error.cause
    try:
        return _plan_on_engine(_in_place_of_default(other, cause), curves)
    except CannotServeError as error:
        why = f"Only {capabilities_of(other.engine).title} could serve it, as {cause}."
        raise CannotServeError(f"{error}\n{why}", error.cause) from None


def on_able_engine(options: PlanOptions) -> PlanOptions:
    """The options as they are planned for: on the default engine, unless only another can serve."""
    options = with_own_float_kv(options)
    if not (options.engine_named or fits(options)):
        cause = engine_refusal(options) or f"it does not fit with the {options.engine.name} engine"
        if other := next(filter(fits, on_other_engines(options)), None):
            options = _in_place_of_default(other, cause)
    return with_servers_at_hand(options)


def _in_place_of_default(options: PlanOptions, cause: str | None) -> PlanOptions:
    title = capabilities_of(options.engine).title
    note = f"This plan is for {title}, as no engine was named and {cause}."
    return replace(options, notes=(note, *options.notes))


def _plan_on_engine(options: PlanOptions, curves: bool) -> Plan:
    started = time.perf_counter()
    if reason := engine_refusal(options):
        raise cannot_run(options, reason)
    options = with_servers_at_hand(options)
    try:
        with _solved(options) as (optimum, evaluator):
            made = _plan_of(restarting_least(optimum, evaluator), evaluator, curves)
        if options.rate_given and (held := made.predicted.requests_per_s) < (options.rate or 0):
            raise OutOfReachError(held)
    except OutOfReachError as error:
        if not options.compare:
            raise
        raise out_of_reach(options, error.held, most_held) from None
    made = with_advice(made, options)
    return replace(made, solver=replace(made.solver, seconds=time.perf_counter() - started))


def plan_if_any(options: PlanOptions) -> Plan | None:
    """The plan for the most requests. None if there is none, with no search for the reason."""
    with Evaluator(paced := with_replay_rate(options)) as evaluator:
        try:
            optimum = best_held(Solver(paced), evaluator)
        except InfeasibleError:  # a pin
            return None
        return None if isinstance(optimum, Status) else _plan_of(optimum, evaluator, curves=False)


def with_advice(made: Plan, options: PlanOptions) -> Plan:
    if not options.advise:
        return made
    present = made.predicted.requests_per_s if options.objective == "throughput" else None
    return replace(made, advice=advise(options, most_held, present))


@contextmanager
def _solved(options: PlanOptions) -> Iterator[tuple[Optimum, Evaluator]]:
    """Finds the best placement. A TPOT target of our own gives way until one meets it."""
    for attempt in chain([options], with_slower_tpot(options)):
        with Evaluator(paced := with_replay_rate(attempt)) as evaluator:
            try:
                optimum = optimize(paced, evaluator)
            except TargetsMissedError:
                if attempt.auto_tpot:
                    continue
                raise
            yield optimum, evaluator
            return


def most_held(options: PlanOptions) -> float:
    """The requests a second of the plan for these options, or 0 if there is none."""
    try:
        with _solved(options) as (optimum, evaluator):
            return evaluator.confirmed_rate(optimum.chosen)
    except InfeasibleError:
        return 0.0


def _plan_of(optimum: Optimum, evaluator: Evaluator, curves: bool) -> Plan:
    options, chosen = optimum.solver.options, optimum.chosen
    prediction = evaluator.prediction(chosen, optimum.rate)
    placed_by = optimum.with_kept or optimum.solver
    made = Plan(
        name=options.name or None,
        model=options.model,
        draft_model=options.draft,
        engine=options.engine,
        fleet=options.fleet,
        workload=options.workload,
        objective=options.objective,
        rate=None if options.objective == "throughput" else options.rate,
        survive=options.survive,
        targets=options.targets,
        max_weight_share=options.max_weight_share,
        replicas=prediction.replicas,
        idle=idle_cards(placed_by, chosen, simplified=chosen.rate < optimum.best_rate),
        predicted=prediction.predicted,
        bursts=bursts_of(optimum, evaluator),
        worst_loss=worst_loss(optimum, evaluator, prediction.replicas),
        baselines=_baselines(optimum, evaluator, prediction.predicted),
        price=_price(options.fleet, chosen, prediction.predicted),
        bottlenecks=bottlenecks(chosen),
        notes=tuple(plan_notes(optimum, evaluator)),
        solver=SolverSummary(chosen.rate, optimum.bound, 0.0, optimum.family, optimum.best_rate),
    )
    if found := faults(made):
        raise MixfleetError(f"The solver made a plan that fails its own check: {found[0]}.")
    made = replace(made, reuse=reuse_of(made, prediction.simulation))
    if options.objective == "latency":
        made = replace(made, max_requests_per_s=evaluator.confirmed_rate(chosen))
    else:
        made = replace(made, likely_range=likely_range(made))
    if curves:
        log.info("Simulating the baselines at lighter loads")
        made = _with_curves(made, optimum, evaluator)
    if options.fleet.current:
        made = with_current(made, options, curves=curves)
    if note := unused_speculation(made, options):
        made = replace(made, notes=(note, *made.notes))
    if reason := capabilities_of(made.engine).plan_refusal(made):
        if made.engine.server != "none":
            raise MixfleetError(f"The solver made a plan that cannot be served: {reason}.")
        made = replace(made, notes=(f"{CANNOT_BE_SERVED}: {reason}.", *made.notes))
    return made


def _baselines(optimum: Optimum, evaluator: Evaluator, predicted: Predicted) -> dict[str, Baseline]:
    targets = optimum.solver.options.targets
    within = " within the targets" if targets.given else ""
    output_tokens = round(predicted.output_tokens_per_s / predicted.requests_per_s, 6)
    baselines = {}
    for name, placement in optimum.baselines.items():
        if placement.status is Status.NODE_LIMIT:
            baselines[name] = Baseline(0.0, 0.0, reason=f"the solver {placement.status.value}")
        elif not placement:
            baselines[name] = Baseline(0.0, 0.0, reason=CANNOT_RUN[name] + within)
        elif rate := evaluator.held_rate(placement):
            if placement.layout == optimum.chosen.layout:  # it has had the plan's full run
                rate = evaluator.confirmed_rate(placement)
            same = _at_same_rate(optimum.solver.options, evaluator, placement, predicted)
            tokens_per_s = rate * output_tokens
            baselines[name] = Baseline(tokens_per_s, rate, describe(placement), at_same_rate=same)
        else:
            reason = "in simulation it misses the targets at any rate"
            baselines[name] = Baseline(0.0, 0.0, describe(placement), reason)
    return baselines


def _at_same_rate(
    options: PlanOptions, evaluator: Evaluator, placement: SolverResult, plans: Predicted
) -> Predicted | None:
    """A baseline's figures at the rate of a plan for latency, if it holds that."""
    if options.objective != "latency" or evaluator.held_rate(placement) < plans.requests_per_s:
        return None
    return evaluator.prediction(placement, plans.requests_per_s).predicted


def with_current(made: Plan, options: PlanOptions, *, curves: bool = False) -> Plan:
    """Adds the baseline of what runs today, and the way from there."""
    log.info("Simulating what runs today")
    options = replace(options, fleet=replace(options.fleet, taken=frozenset()))
    pins, model = options.fleet.current, options.model.architecture
    price = options.fleet.price_of(card for pin in pins for card in pin.cards)
    try:
        placement = running_placement(options, pins)
    except InfeasibleError as error:
        baseline = Baseline(0.0, 0.0, reason=str(error).rstrip("."))
    else:
        evaluator = Evaluator(options)
        rate = evaluator.confirmed_rate(placement) if placement else 0.0
        reason = "in simulation it misses the targets at any rate"
        if options.survive and not placement:
            reason = "it does not survive such a loss"
        tokens = made.predicted.output_tokens_per_s / made.predicted.requests_per_s
        baseline = Baseline(rate * tokens, rate, describe(placement), None if rate else reason)
        same = _at_same_rate(options, evaluator, placement, made.predicted)
        baseline = replace(baseline, at_same_rate=same)
        if curves and rate:
            baseline = _with_curve(baseline, made, placement, evaluator)
    baselines = {"current": replace(baseline, price_per_hour=price), **made.baselines}
    return replace(made, baselines=baselines, transition=transition(pins, made.replicas, model))


def _with_curves(made: Plan, optimum: Optimum, evaluator: Evaluator) -> Plan:
    baselines = dict(made.baselines)
    for name, placement in optimum.baselines.items():
        if baselines[name].requests_per_s:
            baselines[name] = _with_curve(baselines[name], made, placement, evaluator)
    return replace(made, baselines=baselines)


def _with_curve(
    baseline: Baseline, made: Plan, placement: SolverResult, evaluator: Evaluator
) -> Baseline:
    held = evaluator.prediction(placement, baseline.requests_per_s)
    return replace(baseline, curve=curve(made, held.replicas, held.predicted))


def _price(fleet: Fleet, chosen: SolverResult, predicted: Predicted) -> Price | None:
    if (per_hour := fleet.price_of(chosen.cards)) is None:
        return None
    per_s = per_hour / 3600
    return Price(
        per_hour,
        1e6 * per_s / predicted.output_tokens_per_s,
        1e3 * per_s / predicted.requests_per_s,
    )
