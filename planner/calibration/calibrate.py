"""Fits engine profiles to measurements, and scores them on held-out rows."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import read_text
from mixfleet.hardware_profiles.engines import (
    EngineProfile,
    ErrorSpread,
    Evidence,
    engine_names,
    load_engine,
)
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.calibration.evidence import uniform_features
from mixfleet.planner.calibration.fit import FitSample, fit, from_kernels, predict
from mixfleet.planner.calibration.measurements import Measurement, read_measurements
from mixfleet.planner.calibration.plan_runs import PlanRun, fit_runs
from mixfleet.planner.calibration.results import Served, is_result, read_results

_ROW_FOLDS = 5
# About twice the errors of the built-in profiles on published measurements.
_POOR_IN_SAMPLE = ErrorSpread(median=0.15, p90=0.5)
_POOR_HELD_OUT = ErrorSpread(median=0.2, p90=0.65)
_PEAK_SHARES = ("weight_efficiency", "kv_efficiency", "matmul_efficiency")
_MOST_OF_PEAK = 1.1  # cards do boost beyond their rated clocks


@dataclass(frozen=True)
class Comparison:
    """One predicted figure beside its measurement."""

    measurement: Measurement | PlanRun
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


def compare(
    measurement: Measurement | PlanRun, predicted: Mapping[str, float | None]
) -> list[Comparison]:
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
    all_cards: bool = True  # fit the constants that all cards share, and not each type's factors
    runs: Sequence[PlanRun] = ()

    def fitted(
        self, samples: Sequence[FitSample], runs: Sequence[PlanRun] = ()
    ) -> dict[str, EngineProfile]:
        if self.all_cards:
            return fit(samples, self.starts, tuning=not self.fresh)
        engines = dict(self.starts)
        for card in dict.fromkeys(sample.measurement.card for sample in samples):
            own = [s for s in samples if s.measurement.card == card and s.resolved.load]
            starts = {sample.engine: engines[sample.engine] for sample in own}
            engines |= fit(own, starts, tuning=True, card=card)
        for name in dict.fromkeys(run.engine for run in runs):
            engines[name] = fit_runs([run for run in runs if run.engine == name], engines[name])
        return engines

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
    cards: Sequence[CardType]  # one of each type that was measured
    all_cards: bool  # else each type was corrected by itself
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
            speeds = [engine.speed(card) for card in self.cards if card.device != "cpu"]
            shares = [(getattr(speed, each), each) for speed in speeds for each in _PEAK_SHARES]
            share, constant = max(shares, default=(0, ""))
            if share > _MOST_OF_PEAK:
                warnings.append(
                    f"{name}'s {constant} came out at {share:.2g}, beyond a card's peak. {check}."
                )
        runs = [each.measurement for each in self.in_sample]
        alone = {run.card for run in runs}
        if together := [card.name for card in self.cards if card.name not in alone]:
            warnings.append(
                f"no run is of {' or '.join(together)} alone, so the correction is shared with the "
                "cards beside it. To tell them apart, measure one replica and give --replica."
            )
        return warnings


def read_study(
    paths: str | Path | Sequence[Path],
    engine: EngineProfile | None = None,
    *,
    fresh: bool = False,
    all_cards: bool = False,
    served: Served | None = None,
) -> Study:
    """Read tables of measurements, and results of load tests that `served` says more about.

    Rows that name no engine are of `engine`, or else native.
    """
    paths = [Path(paths)] if isinstance(paths, str | Path) else paths
    default = engine or load_engine("native")
    starts: dict[str, EngineProfile] = {}
    samples, runs = [], []
    for each in _read_files(paths, served or Served(), engine):
        if isinstance(each, PlanRun):
            start = _start_of(each, engine, starts)
            runs.append(replace(each, plan=replace(each.plan, engine=start)))
            continue
        named = _engine_of(each, default)
        if fresh:
            named = replace(from_kernels(named), corrections={})
        samples.append(FitSample.of(each, starts.setdefault(named.name, named)))
    if engine and engine.name not in starts:
        raise InputError(f"{paths[0]}: no row is of {engine.name}, only of {', '.join(starts)}.")
    if runs and (fresh or all_cards):
        flag = "--fresh" if fresh else "--all-cards"
        raise InputError(f"{runs[0].origin}: a plan's run corrects only its cards. Drop {flag}.")
    if samples:
        _check_rows(samples, paths[0], fresh)
    return Study(samples, starts, fresh, fresh or all_cards, runs)


def _read_files(
    paths: Sequence[Path], served: Served, engine: EngineProfile | None
) -> Iterator[Measurement | PlanRun]:
    texts = {path: read_text(path) for path in paths}
    if served != Served() and not any(starmap(is_result, texts.items())):
        raise InputError(
            f"{paths[0]} is a table, whose columns say what served each row. "
            "--plan, --card and the like are for the results of load tests."
        )
    for path, text in texts.items():
        if is_result(path, text):
            yield from read_results(path, text, served, engine.name if engine else None)
        else:
            yield from read_measurements(path, text)


def _start_of(
    run: PlanRun, named: EngineProfile | None, starts: dict[str, EngineProfile]
) -> EngineProfile:
    """Choose the profile for a plan's run: the one that the user named, or else the plan's."""
    own = run.plan.engine
    if named and named.server != own.server:
        raise InputError(f"{run.origin}: {own.name} served this run, and not {named.name}.")
    start = named or own
    return starts.setdefault(start.name, start)


def _check_rows(samples: Sequence[FitSample], path: Path, fresh: bool) -> None:
    if len({sample.device for sample in samples}) > 1:
        raise InputError(f"{path}: CPUs and accelerators are fitted apart. Give each its own file.")
    if fresh and samples[0].device == "cpu":
        raise InputError(f"{path} measures CPUs, and --fresh starts from GPU kernels. Drop it.")
    misfits = [sample.measurement.origin for sample in samples if not sample.resolved.load]
    advice = "Check the card, tp, pp and the formats. A table may give a memory_utilization too."
    if len(misfits) == len(samples):
        raise InputError(f"{misfits[0]}: no row's model is predicted to fit its cards. {advice}")
    if misfits:
        logging.getLogger(__name__).warning(
            f"{misfits[0]}: the model is predicted not to fit in {len(misfits):,} of the rows, "
            f"which count as 100% off. {advice}"
        )


def calibrate(study: Study, source: str, engine: str | None = None) -> Calibration:
    """Fit and cross-validate on the rows of every engine. `source` names them in the profile."""
    samples, runs = study.samples, study.runs
    fitted = study.fitted(samples, runs)
    cards = {sample.measurement.card: sample.measurement.options.card for sample in samples}
    for run in runs:
        cards |= run.card_types
    by_card = study.all_cards and len(cards) > 1
    if by_card:
        folds = study.folds(lambda sample: sample.measurement.card)
        held_out = [each for fold, engines in folds for each in _compared(fold, (), engines)]
    else:
        held_out = list(_rows_left_out(study))
    calibration = Calibration(
        rows=len(samples) + len(runs),
        cards=tuple(cards.values()),
        all_cards=study.all_cards,
        starts=study.starts,
        profiles={},
        before=_compared(samples, runs, study.starts),
        in_sample=_compared(samples, runs, fitted),
        held_out=held_out,
        held_out_by="card" if by_card else "row",
    )
    cited = _with_shared_evidence if study.all_cards else _with_each_cards_evidence
    names = [engine] if engine else list(fitted)
    profiles = {name: cited(fitted[name], study, calibration, source) for name in names}
    return replace(calibration, profiles=profiles)


def _rows_left_out(study: Study) -> Iterator[Comparison]:
    """Predict each fifth of the measurements by a fit to the rest."""
    everything: list[FitSample | PlanRun] = [*study.samples, *study.runs]
    if len(everything) == 1:
        return
    for fold in range(min(_ROW_FOLDS, len(everything))):
        rest = [each for index, each in enumerate(everything) if index % _ROW_FOLDS != fold]
        yield from _compared(*_by_kind(everything[fold::_ROW_FOLDS]), study.fitted(*_by_kind(rest)))


def _by_kind(mixed: Sequence[FitSample | PlanRun]) -> tuple[list[FitSample], list[PlanRun]]:
    samples = [each for each in mixed if isinstance(each, FitSample)]
    return samples, [each for each in mixed if isinstance(each, PlanRun)]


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
    samples: Iterable[FitSample], runs: Iterable[PlanRun], engines: Mapping[str, EngineProfile]
) -> list[Comparison]:
    comparisons = []
    for sample in samples:
        comparisons += compare(sample.measurement, predict(sample, engines[sample.engine]))
    for run in runs:
        comparisons += compare(run, run.predict(engines[run.engine]))
    return comparisons


def shared_evidence(engine: str, samples: Sequence[FitSample], source: str) -> Evidence:
    """Say which measurements an engine's shared constants were fitted to."""
    own = [sample.measurement.card for sample in samples if sample.engine == engine]
    others = [sample.measurement.card for sample in samples if sample.engine != engine]
    rows = _measurements(len(own), engine)
    if others:
        rows += f" and {len(others):,} of other engines"
    return Evidence(
        provenance=f"{samples[0].device.upper()} speeds are fitted to {rows}, from {source}.",
        cards=tuple(sorted(set(own))),
        related_cards=tuple(sorted(set(others) - set(own))),
        features=_features(samples, ()),
    )


def _with_shared_evidence(
    engine: EngineProfile, study: Study, fit: Calibration, source: str
) -> EngineProfile:
    evidence = replace(
        shared_evidence(engine.name, study.samples, source),
        in_sample=score(fit.in_sample).speed,
        held_out=score(fit.held_out).speed,
        held_out_by=fit.held_out_by,
    )
    change: dict[str, Any] = {f"{study.samples[0].device}_evidence": evidence}
    return replace(engine, **change)


def _with_each_cards_evidence(
    engine: EngineProfile, study: Study, fit: Calibration, source: str
) -> EngineProfile:
    corrections = dict(engine.corrections)
    for card, correction in engine.corrections.items():
        samples = [
            s for s in study.samples if (s.engine, s.measurement.card) == (engine.name, card)
        ]
        runs = [run for run in study.runs if run.engine == engine.name and card in run.card_types]
        if own := {id(each) for each in (*(sample.measurement for sample in samples), *runs)}:
            rows = _measurements(len(own), engine.name)
            evidence = Evidence(
                provenance=f"Speeds on {card} are fitted to {rows}, from {source}.",
                cards=(card,),
                features=_features(samples, runs),
                in_sample=score(c for c in fit.in_sample if id(c.measurement) in own).speed,
                held_out=score(c for c in fit.held_out if id(c.measurement) in own).speed,
            )
            corrections[card] = replace(correction, evidence=evidence)
    return replace(engine, corrections=corrections)


def _measurements(count: int, engine: str) -> str:
    return f"{count:,} measurement{'s' if count > 1 else ''} of {engine}"


def _features(samples: Iterable[FitSample], runs: Iterable[PlanRun]) -> tuple[str, ...]:
    replicas = {sample.resolved.replica for sample in samples}
    sets = [*map(uniform_features, replicas), *(run.features for run in runs)]
    return tuple(sorted(set().union(*sets)))
