"""The deployment that runs today: what it holds, and how much of it a plan can keep."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from mixfleet.common.errors import InfeasibleError, InputError, TargetsMissedError
from mixfleet.hardware_profiles.fleet import Pin, PinnedStage
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import Replica, length
from mixfleet.planner.plan.schema import Transition
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.search.objectives import HEADROOM, optimize
from mixfleet.planner.search.throughput import NEARLY_AS_GOOD, SOLVED_NEARLY, Optimum, best_held
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.packing.master import Status
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult
from mixfleet.planner.workload.workload import Slo

log = logging.getLogger(__name__)

_MOST_TRIALS = 12  # each is a solve
_MOST_SIMULATED = 3


def pin_of(replica: Replica, model: Architecture) -> Pin:
    """A running replica, as a pin that gives the same workers again."""
    return Pin(
        stages=tuple(
            PinnedStage(tuple(rank.id for rank in stage.cards), length(stage.layers))
            for stage in replica.stages
        ),
        role=replica.role,
        limits=asdict(replica.limits),
        weights=None if replica.weights == model.dtype else replica.weights,
        kv=None if replica.kv == model.dtype else replica.kv,
        speculation=asdict(replica.speculation) if replica.speculation else None,
        origin=f"replica {replica.name}",
        is_running=True,
    )


def runs_as(pin: Pin, replica: Replica, model: Architecture) -> bool:
    """Whether the replica is all that the pin says, so that it need not be started again."""
    planned = pin_of(replica, model)
    weights = pin.weights or model.quantization or model.dtype
    return (
        (pin.role, weights) == (replica.role, replica.weights)
        and (pin.kv or model.kv_format or model.dtype) == replica.kv
        and [stage.cards for stage in pin.stages] == [stage.cards for stage in planned.stages]
        and all(
            a.layers in (None, b.layers) for a, b in zip(pin.stages, planned.stages, strict=True)
        )
        and all(
            planned.limits[name] == limit
            for name, limit in pin.limits.items()
            if name != "microbatches"  # which vLLM sets for itself
        )
        and bool(pin.speculation) == bool(planned.speculation)
        and dict(pin.speculation or {}).items() <= dict(planned.speculation or {}).items()
    )


def transition(pins: Sequence[Pin], replicas: Sequence[Replica], model: Architecture) -> Transition:
    """The replicas to keep, to stop and to start, on the way from those that run."""
    by_cards = {pin.cards: pin for pin in pins}
    keep, start = [], []
    for replica in replicas:
        cards = tuple(rank.id for rank in replica.ranks)
        if cards in by_cards and runs_as(by_cards[cards], replica, model):
            keep.append(replica.name)
            del by_cards[cards]
        else:
            start.append(replica.name)
    return Transition(tuple(keep), tuple(by_cards), tuple(start))


def running_placement(options: PlanOptions, pins: Sequence[Pin]) -> SolverResult:
    """These replicas alone, even if they miss the targets. Raises if they cannot run."""
    fleet, cards = replace(options.fleet, pins=tuple(pins)), {c for pin in pins for c in pin.cards}
    # With a TPOT target of our own, a pin that misses is spared the search for its nearest.
    alone = replace(options, fleet=fleet, objective="throughput", auto_tpot=True)
    try:
        solver = Solver(alone, cards)
    except TargetsMissedError:
        solver = Solver(replace(alone, targets=Slo()), cards)
    return solver.pins_alone()


def keepable(options: PlanOptions) -> list[Pin]:
    """The running replicas that the options allow, the largest first."""
    cards, formats = options.fleet.cards, options.formats
    pinned = {card for pin in options.fleet.pins for card in pin.cards}
    allowed = (
        pin
        for pin in options.running
        if all(card in cards and card not in pinned for card in pin.cards)
        and pin.role in ROLES[options.disaggregate]
        and pin.limits.get("max_context", options.max_context) == options.max_context
        and any(_holds_as(pin, each.weights, each.kv, options) for each in formats)
        and (not pin.speculation or pin.speculation["draft"] == options.speculate)
    )
    return sorted(allowed, key=lambda pin: -len(pin.cards))


def _holds_as(pin: Pin, weights: str | None, kv: str | None, options: PlanOptions) -> bool:
    own, dtype = options.format_choice(pin.weights, pin.kv), options.model.architecture.dtype
    return (own.weights or dtype, own.kv or dtype) == (weights or dtype, kv or dtype)


def sets_to_keep(
    running: Sequence[Pin], costs_little: Callable[[list[Pin]], bool]
) -> list[list[Pin]]:
    """A few sets of replicas that cost little to keep, the largest first, by halving the rest."""
    kept: list[Pin] = []
    untried = deque([list(running)] if running else [])
    for _ in range(_MOST_TRIALS):
        if not untried:
            break
        if costs_little([*kept, *(some := untried.popleft())]):
            kept += some
        elif half := len(some) // 2:
            untried += some[:half], some[half:]
    sizes = dict.fromkeys(filter(None, [len(kept), len(kept) - 1, len(kept) // 2]))
    return [kept[:size] for size in sizes if size > 0][:_MOST_SIMULATED]


def with_pins(options: PlanOptions, pins: Sequence[Pin]) -> PlanOptions:
    """The options with these pins too. One that misses a target is not asked by how much."""
    fleet = replace(options.fleet, pins=(*options.fleet.pins, *pins))
    return replace(options, fleet=fleet, compare=False, auto_tpot=True)


def restarting_least(best: Optimum, evaluator: Evaluator) -> Optimum:
    """The placement that keeps most of what runs, of those within 3% of the best."""
    options = best.solver.options
    if options.objective == "latency" or not (running := keepable(options)):
        return best
    stopped = transition(running, best.chosen.replicas, options.model.architecture).stop
    if not (others := [pin for pin in running if pin.cards in stopped]):
        return best
    log.info("Searching for replicas to keep")
    anyway = [pin for pin in running if pin not in others]
    try:
        judge = _Keeping(best, anyway, evaluator)
    except InfeasibleError:  # tuned limits can be beyond what a pin may have
        return best
    sets = sets_to_keep(others, lambda pins: judge.costs_little([*anyway, *pins]))
    if others not in sets and judge.holds_nearly_as_much(running):
        sets.insert(0, others)
    for pins in sets:
        if found := judge.nearly_as_good([*anyway, *pins]):
            best_rate = max(best.best_rate, found.chosen.rate)
            bound = max(best.bound, best_rate)
            kept = replace(best, chosen=found.chosen, best_rate=best_rate, bound=bound)
            return replace(kept, together=None, with_kept=found.solver)
    return best


class _Keeping:
    """Tells what it costs to keep some replicas, by the solver and then by simulation."""

    def __init__(self, best: Optimum, anyway: Sequence[Pin], evaluator: Evaluator) -> None:
        """`anyway` is the running replicas that the best placement has as it is."""
        self._best, self._evaluator, self._options = best, evaluator, best.solver.options
        self._for_cost = self._options.objective == "cost"
        solver = Solver(with_pins(self._options, anyway)) if anyway else best.solver
        self._solved = self._merit(self._solve(solver))
        # The plan may already have given some of the 3% away, for fewer stages.
        given_up = 1 if best.for_steady_arrivals else best.best_rate / best.chosen.rate
        self._least_held = NEARLY_AS_GOOD * evaluator.confirmed_rate(best.chosen)
        self._least_held *= min(given_up, 1 / SOLVED_NEARLY)

    def costs_little(self, pins: Sequence[Pin]) -> bool:
        with suppress(InfeasibleError, InputError):
            found = self._solve(Solver(with_pins(self._options, pins)))
            return bool(found) and self._merit(found) >= SOLVED_NEARLY * self._solved
        return False

    def holds_nearly_as_much(self, pins: Sequence[Pin]) -> bool:
        with suppress(InfeasibleError, InputError):
            held = self._evaluator.held_rate(running_placement(self._options, pins))
            return held >= (self._options.rate or 0 if self._for_cost else self._least_held)
        return False

    def nearly_as_good(self, pins: Sequence[Pin]) -> Optimum | None:
        options, evaluator = with_pins(self._options, pins), self._evaluator
        with suppress(InfeasibleError, InputError):
            if self._for_cost:
                found = optimize(options, evaluator)
                cheap = self._merit(found.chosen) >= NEARLY_AS_GOOD * self._merit(self._best.chosen)
                return found if cheap else None
            if not isinstance(held := best_held(Solver(options), evaluator), Status):
                return held if evaluator.confirmed_rate(held.chosen) >= self._least_held else None
        return None

    def _solve(self, solver: Solver) -> SolverResult:
        rate = (self._options.rate or 0) * HEADROOM if self._for_cost else None
        return solver.solve(ROLES[self._options.disaggregate], Effort.FULL, rate=rate)

    def _merit(self, placement: SolverResult) -> float:
        if not self._for_cost:
            return placement.rate
        return 1 / max(self._options.fleet.cost_of(placement.cards), 1e-9)
