"""Fits one card's constants to steps that were timed on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from mixfleet.hardware_profiles.engines import load_engine, quantized_constants
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK
from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

_NOISE = 0.05  # in the logarithm of a step's time
_OVERHEADS = ("layer_overhead_s", "step_overhead_s", "sequence_overhead_s")
# Each unknown's leeway, as a standard deviation of its logarithm. The steps are too small to fill
# an accelerator, so they show only its overheads. On a CPU they show everything.
_ACCELERATOR_LEEWAY = dict.fromkeys((*_OVERHEADS, "launch_s", "prefill_launch_s"), 1.5)
_CPU_LEEWAY = dict.fromkeys(_OVERHEADS, 1.5) | {
    "kv_efficiency": 1.5,
    "attention_efficiency": 1.5,
    "roofline_sharpness": 0.7,
    "tile_tokens": 1.0,
    "activation_passes": 1.0,
}
_FIGURE_LEEWAY = 3.0
_STARTS = {"tile_tokens": 2.0, "activation_passes": 2.0}  # where a profile has none to scale
_QUANTIZED_START = 0.5
_BOUNDS = {"roofline_sharpness": (1.0, 8.0)}


@dataclass(frozen=True)
class TimedStep:
    """One measured step through a whole model on one card, as far as its sampled tokens."""

    architecture: Architecture
    formats: Formats
    batch: StepSize
    seconds: float


def fit_card(card: CardType, steps: Sequence[TimedStep]) -> tuple[CardType, FloatArray]:
    """The card with constants of its own, and each step's predicted time over its measured."""
    speed = load_engine("native").speed(card)
    leeway = _CPU_LEEWAY if card.device == "cpu" else _ACCELERATOR_LEEWAY
    starts = {name: getattr(speed, name) or _STARTS.get(name) for name in leeway}
    if card.device == "cpu":
        formats = dict.fromkeys(step.formats for step in steps)
        figures = ["bandwidth_bytes_s", *(f"{each.dtype}_flops" for each in formats)]
        starts |= {name: getattr(card, name) for name in figures}
        for weights in (each.weights for each in formats if each.weights != each.dtype):
            starts |= dict.fromkeys(quantized_constants(weights), _QUANTIZED_START)
    unknowns = {name: start for name, start in starts.items() if start}
    names = list(unknowns)
    start = np.log(list(unknowns.values()))
    deviations = np.array([leeway.get(name, _FIGURE_LEEWAY) for name in names])
    low, high = np.log([_BOUNDS.get(name, (1e-30, 1e30)) for name in names]).T
    measured_s = np.array([step.seconds for step in steps])

    def card_at(logs: FloatArray) -> CardType:
        return _changed(card, dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: FloatArray) -> FloatArray:
        errors = np.log(predict_steps(card_at(logs), steps) / measured_s) / _NOISE
        return np.concatenate([errors, (logs - start) / deviations])

    # The loss grows only linearly with a large error, so one disturbed step moves little.
    best = least_squares(residuals, start.clip(low, high), bounds=(low, high), loss="soft_l1").x
    rounded = [float(f"{value:.3g}") for value in np.exp(best)]
    fitted = _changed(card, dict(zip(names, rounded, strict=True)))
    return fitted, predict_steps(fitted, steps) / measured_s


def predict_steps(card: CardType, steps: Sequence[TimedStep]) -> FloatArray:
    engine, costs, seconds = load_engine("native"), {}, []
    for step in steps:
        model, formats = step.architecture, step.formats
        if (key := (id(model), formats)) not in costs:
            whole = split_stage(model, [1])
            costs[key] = StageCost(model, engine, [card], whole, formats, DEFAULT_NETWORK)
        counts = costs[key].layer_counts((0, len(model.layers)))
        layers_s = sum(count * costs[key].layer_s(kind, step.batch) for kind, count in counts)
        seconds.append(layers_s + costs[key].fixed_s(step.batch, last=True))
    return np.array(seconds)


def _changed(card: CardType, values: Mapping[str, float]) -> CardType:
    figures: dict[str, Any] = {name: value for name, value in values.items() if hasattr(card, name)}
    constants = {name: value for name, value in values.items() if name not in figures}
    native_speed = tuple(sorted((dict(card.native_speed) | constants).items()))
    return replace(card, native_speed=native_speed, **figures)
