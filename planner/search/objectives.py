"""The best placement for each objective: the most requests, the least latency or the least cost."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from math import inf

from mixfleet.common.errors import InputError, TargetsMissedError
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.explain.infeasible import OutOfReachError, refusal
from mixfleet.planner.explain.targets import targets_missed
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.search.throughput import Optimum, best_held
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.packing.master import Status
from mixfleet.planner.solver.quick import quick_rate
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult
from mixfleet.planner.solver.tables.shortfall import least

log = logging.getLogger(__name__)

_LATENCY_RANGE_S = (1e-3, 1e5)
_LATENCY_SLACK = 1.1  # at the very least latency a replica could run only one request at a time
_BASELINE_SLACKS = (
    1.25,
    1.6,
    2.5,
    inf,
)  # of the plan's latency, that a baseline is allowed in turn
_BUSIEST_LOAD = 0.7  # of capacity; above it, queues would undo the latency that was gained
_LIGHT_LOAD = 0.3  # at which a latency plan with no rate is shown
HEADROOM = 1.08  # of an analytic rate over one that is held, before simulation says more
_TRIES = 5
_ON_MISSED_TARGETS = 1.5  # times the rate is asked for next, where cards hold none in simulation
_CHEAPER = 0.997  # of a price: a smaller saving is within the solver's gap
_LEAST_HEADROOM = 0.93  # cards with less than this of the rate, by the solver, are not simulated


def optimize(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    """Finds the best placement for the options' objective, or raises InfeasibleError."""
    if options.fleet.pins and not options.auto_tpot:
        _check_pins(options)
    if options.objective == "cost":
        return _least_cost(options, evaluator)
    if options.objective == "latency":
        return _least_latency(options, evaluator)
    return _most_requests(Solver(options), evaluator)


def _check_pins(options: PlanOptions) -> None:
    """Raises if a pin misses a target, with the nearest targets that hold in simulation too."""
    try:
        Solver(options)
    except TargetsMissedError as error:
        raise TargetsMissedError(targets_missed(options, cause=str(error))) from None


def _most_requests(solver: Solver, evaluator: Evaluator) -> Optimum:
    if isinstance(optimum := best_held(solver, evaluator), Status):
        raise refusal(solver.options, optimum)
    return optimum


def _least_latency(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    """Caps a request's latency at about the least that serves the rate, then serves the most."""
    if options.disaggregate == "auto" and not options.pins_a_phase:  # splitting only adds latency
        options = replace(options, disaggregate="never")
    needed = (options.rate or 0) / _BUSIEST_LOAD

    def works(latency_s: float) -> bool:
        return quick_rate(options, latency_s=latency_s) > needed

    # The solver's rate is further from a replay's than from a steady run's.
    for _ in range(_TRIES if options.workload.traffic else 1):
        log.info("Searching for the least latency")
        latency_s = (least(works, *_LATENCY_RANGE_S, ratio=1.03) or inf) * _LATENCY_SLACK
        optimum = _most_requests(Solver(replace(options, latency_s=latency_s)), evaluator)
        held = evaluator.confirmed_rate(optimum.chosen)
        if not options.rate or held >= options.rate:
            optimum = replace(optimum, rate=options.rate or held * _LIGHT_LOAD)
            return _with_slower_baselines(optimum, evaluator) if options.compare else optimum
        if latency_s == inf:
            break
        solved = needed if optimum.for_steady_arrivals else optimum.chosen.rate
        needed = max(needed, solved) * HEADROOM * options.rate / held
    raise OutOfReachError(held)


def _with_slower_baselines(optimum: Optimum, evaluator: Evaluator) -> Optimum:
    """Lets a baseline that cannot hold the rate at the plan's latency take longer, until it can.

    Otherwise it would just fail to run, and the plan's gain would be unknown.
    """
    options, rate, baselines = optimum.solver.options, optimum.rate or 0, dict(optimum.baselines)
    unpinned = replace(options, fleet=replace(options.fleet, pins=()))
    for factor in _BASELINE_SLACKS if options.latency_s < inf else ():
        short = [name for name, each in baselines.items() if evaluator.held_rate(each) < rate]
        if not short:
            break
        solver = Solver(replace(unpinned, latency_s=factor * options.latency_s))
        for name in short:
            slower = solver.baseline(name)
            if slower.rate >= rate or factor == inf:
                baselines[name] = max(slower, baselines[name], key=evaluator.held_rate)
    return replace(optimum, baselines=baselines)


def _least_cost(options: PlanOptions, evaluator: Evaluator) -> Optimum:
    check_prices(options.fleet)
    return _CostSearch(options, evaluator).cheapest()


def check_prices(fleet: Fleet) -> None:
    unpriced = [card.id for card in fleet.cards.values() if card.price_per_hour is None]
    if 0 < len(unpriced) < len(fleet.cards):
        raise InputError(
            f"--objective cost needs a price on every card or on none, and {unpriced[0]} has none. "
            "Write 'price: 0' for a card that costs nothing."
        )


class _CostSearch:
    """Finds cards that hold the rate in simulation, and then cheaper ones for as long as it can."""

    def __init__(self, options: PlanOptions, evaluator: Evaluator) -> None:
        assert options.rate
        self._options, self._rate, self._evaluator = options, options.rate, evaluator
        self._solver, self._roles = Solver(options), ROLES[options.disaggregate]
        cards = options.fleet.cards.values()
        self._free = {card.id for card in cards if card.price_per_hour == 0}
        pins = options.fleet.pins
        self._pinned = {card for pin in pins for card in pin.cards}
        self._tried: dict[frozenset[str], Optimum | None] = {}

    def cheapest(self) -> Optimum:
        best = self._first_that_holds()
        for _ in range(_TRIES):
            if not (cheaper := self._cheaper_than(best)):
                break
            best = cheaper
        return replace(best, solver=self._solver)

    def _first_that_holds(self) -> Optimum:
        """Asks the solver for more until its cheapest answer holds the rate in simulation too."""
        needed = self._rate * HEADROOM
        for _ in range(_TRIES):
            if not (found := self._solver.solve(self._roles, Effort.FULL, rate=needed)):
                break
            if not (optimum := self._most_on(found)):
                needed = found.rate * _ON_MISSED_TARGETS
                continue
            if (held := self._held(optimum)) >= self._rate:
                return optimum
            solved = found.rate if optimum.for_steady_arrivals else optimum.chosen.rate
            needed = max(solved * self._rate / held, found.rate) * 1.02
        everything = _most_requests(self._solver, self._evaluator)
        if (held := self._held(everything)) < self._rate:
            raise OutOfReachError(held)
        return replace(everything, cheapest=found.status)

    def _cheaper_than(self, best: Optimum) -> Optimum | None:
        """Tries cards in proportion to what is spare, and then the most that less money serves."""
        budget = _CHEAPER * self._price(best.chosen.cards)
        needed = best.chosen.rate * self._rate / self._held(best)
        for asked in ({"rate": needed}, {"budget": budget}) if budget else ():
            found = self._solver.solve(self._roles, Effort.FULL, **asked)  # type: ignore[arg-type]
            hopeful = found.rate >= _LEAST_HEADROOM * min(needed, self._rate)
            if hopeful and self._price(found.cards) <= budget:
                optimum = self._most_on(found)
                if optimum and self._held(optimum) >= self._rate:
                    return optimum
        return None

    def _most_on(self, found: SolverResult) -> Optimum | None:
        """The best placement on these cards and the free ones: they may as well serve the most."""
        if (cards := frozenset(found.cards | self._free)) not in self._tried:
            log.info("Trying %s cards", f"{len(cards):,}")
            optimum = best_held(Solver(self._options, cards), self._evaluator)
            self._tried[cards] = None if isinstance(optimum, Status) else optimum
        return self._tried[cards]

    def _held(self, optimum: Optimum) -> float:
        return self._evaluator.confirmed_rate(optimum.chosen)

    def _price(self, cards: Iterable[str]) -> float:
        """That of the cards that are not pinned. Where cards have none, each counts as 1."""
        return self._options.fleet.cost_of([card for card in cards if card not in self._pinned])
