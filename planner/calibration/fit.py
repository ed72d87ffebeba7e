"""Fits an engine's speed constants to measurements.

Each constant is its starting value times two factors: one that all the engines in the table share,
and one of its own engine. Both are held near 1, so a constant moves only as far as the data
insists, and engines part ways only where the data tells them apart.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import EngineProfile, SpeedConstants
from mixfleet.planner.calibration.measurements import FIGURES, Measurement
from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.estimate.closed_form import Mode, UniformLoad, timing
from mixfleet.planner.estimate.options import ResolvedEstimate, resolve
from mixfleet.planner.estimate.replica import UniformReplica

# The prior: round figures for single kernels on A100, H100, H200, L40S and RTX 4090, after the
# timings published by aiconfigurator, Vidur and LLMServingSim. The hosts' costs are guesses.
# The constants that are left out here start from their defaults.
_KERNELS = SpeedConstants(
    weight_efficiency=0.85,
    kv_efficiency=0.82,
    matmul_efficiency=0.9,
    matmul_8bit_efficiency=0.85,
    attention_efficiency=0.6,
    power_limit_s=0.35,
    roofline_sharpness=3,
    tile_tokens=64,
    query_tile_heads=56,
    activation_passes=2,
    layer_overhead_s=40e-6,
    launch_s=50e-6,
    prefill_launch_s=300e-6,
    older_card_slowdown=1.5,
    step_overhead_s=500e-6,
    sequence_overhead_s=10e-6,
    queue_steps=1,
    link_efficiency=0.8,
    all_reduce_efficiency=0.6,
    all_reduce_overhead_s=5e-6,
    pcie_contention=3.5,  # from none to 6, by machine
)
# Without CUDA graphs, the host issues every kernel of every step.
_EAGER = replace(_KERNELS, launch_s=350e-6, prefill_launch_s=100e-6)
# These two have attention kernels that use Turing's tensor cores. The slowdown is assumed.
_OWN_ATTENTION = replace(_KERNELS, fallback_attention_slowdown=2)
_BY_ENGINE = {"vllm-eager": _EAGER, "vllm-2024": _OWN_ATTENTION, "trtllm": _OWN_ATTENTION}

# How far each constant may stray, as standard deviations of its logarithm: in all engines
# together, and in each by itself.
LEEWAY = {
    "weight_efficiency": (0.03, 0.04),
    "kv_efficiency": (0.07, 0.07),
    "matmul_efficiency": (0.07, 0.03),
    "matmul_8bit_efficiency": (0.07, 0.07),
    "attention_efficiency": (0.07, 0.07),
    "power_limit_s": (0.3, 0.2),
    "roofline_sharpness": (0.1, 0.03),
    "tile_tokens": (0.3, 0.1),
    "query_tile_heads": (0.2, 0.3),
    "activation_passes": (0.3, 0.4),
    "layer_overhead_s": (0.3, 0.4),
    "launch_s": (0.1, 1.0),
    "prefill_launch_s": (0.2, 0.7),
    "older_card_slowdown": (0.15, 0.03),
    "step_overhead_s": (0.3, 0.7),
    "sequence_overhead_s": (0.2, 1.0),
    "queue_steps": (0.2, 0.4),
    "all_reduce_efficiency": (0.1, 0.15),
    "all_reduce_overhead_s": (0.3, 0.7),
    # These two are set by the machines that each engine was measured on.
    "pcie_contention": (0.1, 0.7),
    "host_copy_s": (0.1, 0.7),
    "routing_exponent": (0.02, 0.03),
    "expert_slowdown": (0.05, 0.1),
    "unpacking_slowdown": (0.03, 0.03),
    "block_fp8_slowdown": (0.05, 0.1),
    "fallback_attention_slowdown": (0.5, 0.05),
    "latent_decode_slowdown": (0.1, 0.2),
    "linear_attention_passes": (0.5, 0.1),
}
# Tuning a profile to one site's machines is meant to move it, so it gets more leeway, and the
# freedom to make everything faster or slower at once.
TUNING_LEEWAY_FACTOR = 2.0
TUNING_PACE_LEEWAY = 0.5

# The usual error in the logarithm of a figure. Beyond it, a measurement pulls less and less.
_NOISE = 0.1
_QUEUED_TTFT_NOISE = 0.3
_STEP = 1e-5  # of a logarithm, for derivatives


def from_kernels(engine: EngineProfile) -> EngineProfile:
    return replace(engine, gpu=_BY_ENGINE.get(engine.name, _KERNELS))


def pace_exponent(constant: str) -> int:
    """The power of k by which a constant changes when everything takes k times as long."""
    if constant.endswith("_efficiency"):
        return -1
    return 1 if constant.endswith(("_s", "_passes")) else 0


@dataclass(frozen=True)
class FitSample:
    """A measurement, ready to be priced with any speed constants."""

    measurement: Measurement
    engine: str
    resolved: ResolvedEstimate

    @classmethod
    def of(cls, measurement: Measurement, engine: EngineProfile) -> "FitSample":
        try:
            return cls(measurement, engine.name, resolve(measurement.options, engine))
        except InputError as error:
            raise InputError(f"{measurement.origin}: {error}") from None

    @property
    def device(self) -> str:
        return "cpu" if self.resolved.replica.card.device == "cpu" else "gpu"


def predict(sample: FitSample, engine: EngineProfile) -> dict[str, float]:
    """Predict a sample's figures. Empty if the model is predicted not to fit."""
    if not (load := sample.resolved.load):
        return {}
    figures = _figures(sample.resolved.replica, engine, sample.measurement.options.mode, load)
    return dict(zip(FIGURES, map(float, figures), strict=True))


def fit(
    samples: Sequence[FitSample],
    starts: Mapping[str, EngineProfile],
    *,
    tuning: bool,
    card: str | None = None,
) -> dict[str, EngineProfile]:
    """The profiles, with their constants for the samples' kind of device fitted.

    With `card`, the constants stay, and that card type's factors on them are fitted.
    """
    runs = _runs([sample for sample in samples if sample.resolved.load])
    if not runs:
        return dict(starts)
    device, spread = samples[0].device, _spread(list(starts), tuning)
    unknowns = spread[runs[0].engine].shape[1]
    nudges = _STEP * np.eye(1 + len(LEEWAY), len(LEEWAY), k=-1)
    weights = np.concatenate([run.weights for run in runs])

    def scaled(start: EngineProfile, factors: Any) -> EngineProfile:
        if card:
            return start.corrected(card, dict(zip(LEEWAY, factors, strict=True)))
        return _scaled(start, device, factors)

    @lru_cache(maxsize=1)
    def residuals(x_bytes: bytes) -> tuple[FloatArray, FloatArray]:
        """The residuals and their Jacobian, from all the constants' nudges priced at once."""
        x = np.frombuffer(x_bytes)
        engines = {
            name: scaled(start, np.exp(spread[name] @ x + nudges).T[:, :, None])
            for name, start in starts.items()
        }
        errors = [run.errors(engines[run.engine]) for run in runs]
        slopes = [
            (error[1:] - error[0]).T / _STEP @ spread[run.engine]
            for run, error in zip(runs, errors, strict=True)
        ]
        values = np.concatenate([*(error[0] for error in errors), x])
        return values, np.vstack([*slopes, np.eye(unknowns)])

    def loss(squares: FloatArray) -> FloatArray:
        """The loss and its derivatives: Cauchy's for measurements, and a square for priors."""
        measured, priors = squares[: len(weights)], squares[len(weights) :]
        robust = weights * np.array([np.log1p(measured), 1 / (1 + measured), 0 * measured])
        return np.hstack([robust, [priors, np.ones(unknowns), np.zeros(unknowns)]])

    best = least_squares(
        lambda x: residuals(x.tobytes())[0],
        np.zeros(unknowns),
        lambda x: residuals(x.tobytes())[1],
        loss=loss,
        x_scale=4.0,
        ftol=1e-4,
        max_nfev=60,
    ).x
    if card:
        return {
            name: scaled(start, [float(f"{by:.3g}") for by in np.exp(spread[name] @ best)])
            for name, start in starts.items()
        }
    return {
        name: _rounded(_scaled(start, device, np.exp(spread[name] @ best)), device)
        for name, start in starts.items()
    }


def _spread(engines: list[str], tuning: bool) -> dict[str, FloatArray]:
    """For each engine, the matrix that takes the unknowns to the logarithms of its factors.

    The unknowns are in standard deviations: first those that all share, then each engine's own.
    """
    leeway = np.array(list(LEEWAY.values())) * (TUNING_LEEWAY_FACTOR if tuning else 1)
    shared, own = np.diag(leeway[:, 0]), np.diag(leeway[:, 1])
    if tuning:
        own = np.column_stack([own, [TUNING_PACE_LEEWAY * pace_exponent(c) for c in LEEWAY]])
    return {
        name: np.hstack([shared, *(own * (other == name) for other in engines)]) for name in engines
    }


@dataclass(frozen=True)
class _Runs:
    """The measurements of one replica in one mode."""

    engine: str
    replica: UniformReplica
    mode: Mode
    load: UniformLoad
    places: tuple[NDArray[np.intp], ...]  # of each measured value: which figure, and which run
    logs: FloatArray
    noise: FloatArray
    weights: FloatArray

    def errors(self, engine: EngineProfile) -> FloatArray:
        """[nudge, measured value], in units of noise."""
        figures = np.stack(_figures(self.replica, engine, self.mode, self.load), axis=1)
        figure, run = self.places
        return np.asarray((np.log(figures[:, figure, run]) - self.logs) / self.noise)


def _runs(samples: Sequence[FitSample]) -> list[_Runs]:
    alike: dict[tuple[str, UniformReplica, Mode], list[FitSample]] = defaultdict(list)
    for sample in samples:
        alike[sample.engine, sample.resolved.replica, sample.measurement.options.mode].append(
            sample
        )
    runs = []
    for (engine, replica, mode), group in alike.items():
        values = [
            (FIGURES.index(figure), index, value, sample.measurement.under_load(figure))
            for index, sample in enumerate(group)
            for figure, value in sample.measurement.figures.items()
        ]
        figures, indices, measured, queued = map(np.array, zip(*values, strict=True))
        load = UniformLoad(*np.array([sample.resolved.load for sample in group], dtype=float).T)
        noise = np.where(queued, _QUEUED_TTFT_NOISE, _NOISE)
        # A sweep on one machine repeats that machine's quirks, so n values count as their root.
        repeats = Counter(figures)
        weights = np.array([repeats[figure] ** -0.5 for figure in figures])
        places = (figures, indices)
        runs.append(_Runs(engine, replica, mode, load, places, np.log(measured), noise, weights))
    return runs


def _figures(
    replica: UniformReplica, engine: EngineProfile, mode: Mode, load: UniformLoad
) -> list[Any]:
    ttft_s, itl_s, tokens_per_s = timing(replica, engine, mode, load)
    return [1e3 * ttft_s, 1e3 * itl_s, tokens_per_s]


def _scaled(engine: EngineProfile, device: str, factors: FloatArray) -> EngineProfile:
    speed = getattr(engine, device)
    constants = {name: getattr(speed, name) * by for name, by in zip(LEEWAY, factors, strict=True)}
    return replace(engine, **{device: replace(speed, **constants)})


def _rounded(engine: EngineProfile, device: str) -> EngineProfile:
    speed = getattr(engine, device)
    constants = {name: float(f"{getattr(speed, name):.3g}") for name in LEEWAY}
    return replace(engine, **{device: replace(speed, **constants)})
