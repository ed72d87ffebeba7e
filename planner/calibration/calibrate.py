"""Fits engine profiles to a table of measurements, and scores them on held-out rows."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mixfleet.common.errors import InputError, suggestion
from mixfleet.hardware_profiles.engines import (
    EngineProfile,
    ErrorSpread,
    Evidence,
    engine_names,
    load_engine,
)
from mixfleet.planner.calibration.fit import FitSample, fit, from_kernels, predict
from mixfleet.planner.calibration.measurements import Measurement, read_measurements

_ROW_FOLDS = 5
# About twice the errors of the built-in profiles on published measurements.
_POOR_IN_SAMPLE = ErrorSpread(median=0.15, p90=0.5)
_POOR_HELD_OUT = ErrorSpread(median=0.2, p90=0.65)
_PEAK_SHARES = ("weight_efficiency", "kv_efficiency", "matmul_efficiency")
_MOST_OF_PEAK = 1.1  # cards do boost beyond their rated clocks


@dataclass(frozen=True)
class Comparison:
    """One predicted figure beside its measurement."""

    measurement: Measurement
    figure: str
    predicted: float  # 0 where the model is predicted not to fit, which counts as 100% off

    @property
    def measured(self) -> float:
        return self.measurement.figures[self.figure]

    @property
    def error(self) -> float:
        return abs(self.predicted / self.measured - 1)


@dataclass(frozen=True)
class Score:
    values: int
    speed: ErrorSpread | None  # of throughput, ITL, and TTFT without queueing
    ttft_under_load: ErrorSpread | None


def compare(measurement: Measurement, predicted: Mapping[str, float | None]) -> list[Comparison]:
    return [Comparison(measurement, name, predicted.get(name) or 0) for name in measurement.figures]


def score(comparisons: Iterable[Comparison]) -> Score:
    speed: list[float] = []
    queued: list[float] = []
    for each in comparisons:
        (queued if each.measurement.under_load(each.figure) else speed).append(each.error)
    return Score(len(speed) + len(queued), _spread(speed), _spread(queued))


def scores_by(
    key: Callable[[Comparison], str], comparisons: Iterable[Comparison]
) -> dict[str, Score]:
    groups = defaultdict(list)
    for each in comparisons:
        groups[key(each)].append(each)
    return {name: score(groups[name]) for name in sorted(groups)}


def _spread(errors: list[float]) -> ErrorSpread | None:
    return ErrorSpread(*np.percentile(errors, [50, 90]).round(3).tolist()) if errors else None


@dataclass(frozen=True)
class Study:
    """Measurements, with the profiles that a fit to them starts from."""

    samples: Sequence[FitSample]
    starts: Mapping[str, EngineProfile]  # by name
    fresh: bool  # the starts are kernel timings, and not the engines' fitted constants

    def fitted(self, samples: Sequence[FitSample]) -> dict[str, EngineProfile]:
        return fit(samples, self.starts, tuning=not self.fresh)

    def folds(
        self, key: Callable[[FitSample], Hashable]
    ) -> Iterator[tuple[list[FitSample], dict[str, EngineProfile]]]:
        """For each key, its samples, and profiles fitted to all the others."""
        for left_out in dict.fromkeys(map(key, self.samples)):
            rest = [sample for sample in self.samples if key(sample) != left_out]
            yield [sample for sample in self.samples if key(sample) == left_out], self.fitted(rest)


@dataclass(frozen=True)
class Calibration:
    """Fitted profiles, with their errors before the fit, in sample and held out."""

    rows: int
    starts: Mapping[str, EngineProfile]
    profiles: Mapping[str, EngineProfile]  # the one asked for, or else every engine in the table
    before: Sequence[Comparison]
    in_sample: Sequence[Comparison]
    held_out: Sequence[Comparison]  # empty if there is only one row
    held_out_by: Literal["card", "row"]

    @property
    def warnings(self) -> list[str]:
        """Reasons not to trust the fitted profiles."""
        check = "Check the rows' units, cards and modes"
        warnings = []
        if errors := _beyond(self.in_sample, _POOR_IN_SAMPLE):
            warnings.append(f"the fit is poor, with {errors}. {check} before you plan with it.")
        elif errors := _beyond(self.held_out, _POOR_HELD_OUT):
            warnings.append(
                f"the fit predicts {self.held_out_by}s that it did not see poorly, with {errors}. "
                "Trust it only near the rows that it was given, or measure more."
            )
        for name, engine in self.profiles.items():
            share, constant = max((getattr(engine.gpu, each), each) for each in _PEAK_SHARES)
            if share > _MOST_OF_PEAK:
                warnings.append(
                    f"{name}'s {constant} came out at {share:.2g}, beyond a card's peak. {check}."
                )
        return warnings


def read_study(
    path: str | Path, engine: EngineProfile | None = None, *, fresh: bool = False
) -> Study:
    """Read a table of measurements. Rows that name no engine are of `engine`, or else native."""
    measurements = read_measurements(path)
    default = engine or load_engine("native")
    starts: dict[str, EngineProfile] = {}
    samples = []
    for measurement in measurements:
        named = _engine_of(measurement, default)
        start = starts.setdefault(named.name, from_kernels(named) if fresh else named)
        samples.append(FitSample.of(measurement, start))
    if engine and engine.name not in starts:
        raise InputError(f"{path}: no row is of {engine.name}, only of {', '.join(starts)}.")
    if len({sample.device for sample in samples}) > 1:
        raise InputError(f"{path}: CPUs and accelerators are fitted apart. Give each its own file.")
    if fresh and samples[0].device == "cpu":
        raise InputError(f"{path} measures CPUs, and --fresh starts from GPU kernels. Drop it.")
    misfits = [sample.measurement.origin for sample in samples if not sample.resolved.load]
    advice = "Check tp, pp and the formats, or add a memory_utilization column."
    if len(misfits) == len(samples):
        raise InputError(f"{misfits[0]}: no row's model is predicted to fit its cards. {advice}")
    if misfits:
        logging.getLogger(__name__).warning(
            f"{misfits[0]}: the model is predicted not to fit in {len(misfits):,} of the rows, "
            f"which count as 100% off. {advice}"
        )
    return Study(samples, starts, fresh)


def calibrate(study: Study, source: str, engine: str | None = None) -> Calibration:
    """Fit and cross-validate on the rows of every engine. `source` names them in the profile."""
    samples = study.samples
    fitted = study.fitted(samples)
    by_card = len({sample.measurement.card for sample in samples}) > 1
    fold_of = {
        id(sample): sample.measurement.card if by_card else index % _ROW_FOLDS
        for index, sample in enumerate(samples)
    }
    folds = study.folds(lambda sample: fold_of[id(sample)]) if len(samples) > 1 else iter(())
    calibration = Calibration(
        rows=len(samples),
        starts=study.starts,
        profiles={},
        before=_compared(samples, study.starts),
        in_sample=_compared(samples, fitted),
        held_out=[each for fold in folds for each in _compared(*fold)],
        held_out_by="card" if by_card else "row",
    )
    profiles = {}
    for name in [engine] if engine else fitted:
        evidence: dict[str, Any] = {
            f"{samples[0].device}_evidence": _evidence(name, samples, calibration, source)
        }
        profiles[name] = replace(fitted[name], **evidence)
    return replace(calibration, profiles=profiles)


def _beyond(comparisons: Sequence[Comparison], most: ErrorSpread) -> str | None:
    """Describe the errors if they exceed `most`."""
    scored = score(comparisons)
    error = scored.speed or scored.ttft_under_load
    if error and (error.median > most.median or error.p90 > most.p90):
        return f"a median error of {error.median:.0%} and a p90 of {error.p90:.0%}"
    return None


def _engine_of(measurement: Measurement, default: EngineProfile) -> EngineProfile:
    name = (measurement.engine or default.name).casefold().replace("_", "-")
    if name == default.name.casefold().replace("_", "-"):
        return default
    if name not in engine_names():
        hint = suggestion(name, engine_names())
        raise InputError(f"{measurement.origin}: unknown engine '{measurement.engine}'. {hint}")
    return load_engine(name)


def _compared(
    samples: Iterable[FitSample], engines: Mapping[str, EngineProfile]
) -> list[Comparison]:
    return [
        comparison
        for sample in samples
        for comparison in compare(sample.measurement, predict(sample, engines[sample.engine]))
    ]


def _evidence(name: str, samples: Sequence[FitSample], fit: Calibration, source: str) -> Evidence:
    own = [sample.measurement.card for sample in samples if sample.engine == name]
    others = [sample.measurement.card for sample in samples if sample.engine != name]
    rows = f"{len(own):,} measurement{'s' if len(own) > 1 else ''} of {name}"
    if others:
        rows += f" and {len(others):,} of other engines"
    return Evidence(
        provenance=f"{samples[0].device.upper()} speeds are fitted to {rows}, from {source}.",
        cards=tuple(sorted(set(own))),
        related_cards=tuple(sorted(set(others) - set(own))),
        in_sample=score(fit.in_sample).speed,
        held_out=score(fit.held_out).speed,
        held_out_by=fit.held_out_by,
    )
