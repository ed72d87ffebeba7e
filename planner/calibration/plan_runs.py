"""Corrects card types by load tests of a whole plan, which only the simulator can predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np
from scipy.optimize import least_squares

from mixfleet.hardware_profiles.engines import EngineProfile, SpeedConstants
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.calibration.evidence import planned_features
from mixfleet.planner.calibration.fit import pace_exponent
from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.arrivals import AllAtOnce, TraceReplay
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample

# A run gives three figures, so a card type has two unknowns: how much longer everything takes,
# and how much longer again its arithmetic does. These are their logarithms' standard deviations.
_LEEWAY = (0.5, 0.2)
_ARITHMETIC = ("matmul", "attention")
_NOISE = 0.05  # in the logarithm of a figure
_QUEUED_TTFT_NOISE = 0.5
_STEP = 0.2  # of a standard deviation, for derivatives: a simulation is not smooth below that
_MAX_TRIALS = 12


@dataclass(frozen=True, eq=False)
class PlanRun:
    """A load test of some of a plan's replicas, with the figures that were measured."""

    origin: str
    plan: Plan
    replicas: Sequence[Replica]
    load: AllAtOnce | TraceReplay
    figures: Mapping[str, float]  # under the simulator's names

    @property
    def engine(self) -> str:
        return self.plan.engine.name

    @property
    def card_types(self) -> dict[str, CardType]:
        cards = self.plan.fleet.cards
        ranks = (rank for replica in self.replicas for rank in replica.ranks)
        return {cards[rank.id].type.name: cards[rank.id].type for rank in ranks}

    @property
    def card(self) -> str:
        return " + ".join(sorted(self.card_types))

    @property
    def features(self) -> set[str]:
        fleet, model = self.plan.fleet, self.plan.model.architecture
        return set().union(*(planned_features(fleet, model, each) for each in self.replicas))

    def under_load(self, figure: str) -> bool:
        """Whether this is a TTFT that includes queueing."""
        alone = isinstance(self.load, AllAtOnce) and self.load.clients == 1
        return figure.startswith("ttft") and not alone

    def predict(self, engine: EngineProfile) -> dict[str, float]:
        """Simulate the run with this profile's speeds."""
        sample = FleetSample.of(replace(self.plan, engine=engine), self.replicas)
        simulation = simulate_sample(sample, self.load, 0, self.plan.targets)
        return {name: getattr(simulation, name) for name in self.figures}


def fit_runs(runs: Sequence[PlanRun], start: EngineProfile) -> EngineProfile:
    """Correct the runs' card types, so that their simulations match what was measured."""
    cards = {name: card for run in runs for name, card in run.card_types.items()}
    unknowns = len(cards) * len(_LEEWAY)

    def engine_at(x: Sequence[float]) -> EngineProfile:
        engine = start
        for card, logs in zip(cards.values(), np.reshape(x, (len(cards), -1)), strict=True):
            engine = engine.corrected(card.name, _factors(start.speed(card), logs * _LEEWAY))
        return engine

    @cache
    def errors(x: tuple[float, ...]) -> FloatArray:
        engine = engine_at(x)
        return np.array([error for run in runs for error in _errors(run, engine)])

    def slopes(x: FloatArray) -> FloatArray:
        nudged = np.array([errors(tuple(x + step)) for step in _STEP * np.eye(unknowns)])
        return np.vstack([(nudged - errors(tuple(x))).T / _STEP, np.eye(unknowns)])

    best = least_squares(
        lambda x: np.concatenate([errors(tuple(x)), x]),
        np.zeros(unknowns),
        slopes,
        ftol=1e-2,
        max_nfev=_MAX_TRIALS,
    ).x
    return engine_at(best)


def _errors(run: PlanRun, engine: EngineProfile) -> list[float]:
    return [
        np.log(predicted / run.figures[name])
        / (_QUEUED_TTFT_NOISE if run.under_load(name) else _NOISE)
        for name, predicted in run.predict(engine).items()
    ]


def _factors(speed: SpeedConstants, logs: FloatArray) -> dict[str, float]:
    """Spread a card's two slowdowns over its constants. The network is no slower for them."""
    everything, arithmetic = logs
    factors = {}
    for name in (each.name for each in fields(speed)):
        if pace_exponent(name) and getattr(speed, name) and name != "link_efficiency":
            own = everything + (arithmetic if any(word in name for word in _ARITHMETIC) else 0)
            factors[name] = float(f"{np.exp(own * pace_exponent(name)):.3g}")
    return factors
