"""A calibration's errors and constants, for a terminal or as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import counted, figures_table
from mixfleet.hardware_profiles.engines import ErrorSpread, engine_to_document
from mixfleet.planner.calibration.calibrate import Calibration, Comparison, Score, score, scores_by
from mixfleet.planner.calibration.fit import LEEWAY

WORST_ROWS = 3
_SUSPECT_ERROR = 0.5


def calibration_document(calibration: Calibration) -> dict[str, Any]:
    def errors(comparisons: Sequence[Comparison]) -> dict[str, Any] | None:
        by_card = {card: asdict(each) for card, each in _by_card(comparisons).items()}
        return asdict(score(comparisons)) | {"by_card": by_card} if comparisons else None

    return {
        "rows": calibration.rows,
        "before": errors(calibration.before),
        "in_sample": errors(calibration.in_sample),
        "held_out": errors(calibration.held_out),
        "held_out_by": calibration.held_out_by,
        "warnings": calibration.warnings,
        "profiles": {name: engine_to_document(p) for name, p in calibration.profiles.items()},
    }


def calibration_report(calibration: Calibration) -> Group:
    names, rows = ", ".join(calibration.profiles), counted(calibration.rows, "measured row")
    title = Text.assemble(("Calibrated", "bold"), f"  {names}, on {rows}")
    worst = sorted(calibration.in_sample, key=lambda each: -each.error)[:WORST_ROWS]
    suspects = [
        f"Far off: {each.measurement.origin} has {each.figure} {each.measured:,.1f}, "
        f"predicted {each.predicted:,.1f}."
        for each in worst
        if each.error > _SUSPECT_ERROR
    ]
    return Group(title, "", _errors(calibration), *suspects, "", _constants(calibration))


def format_error(error: ErrorSpread | None) -> str:
    return f"{100 * error.median:.1f} / {error.p90:.1%}" if error else "-"


def _by_card(comparisons: Sequence[Comparison]) -> dict[str, Score]:
    return scores_by(lambda each: each.measurement.card, comparisons)


def _errors(calibration: Calibration) -> Table:
    held_out = "Card left out" if calibration.held_out_by == "card" else "Rows left out"
    table = figures_table("Error, median / p90", "Before", "In sample", held_out)
    stages = (calibration.before, calibration.in_sample, calibration.held_out)
    scores = [score(stage) for stage in stages]
    table.add_row("Throughput, ITL, idle TTFT", *(format_error(each.speed) for each in scores))
    by_card = [_by_card(stage) for stage in stages]
    if len(by_card[0]) > 1:
        for card in by_card[0]:
            table.add_row(f"  {card}", *(format_error(each[card].speed) for each in by_card))
    if scores[0].ttft_under_load:
        table.add_row("TTFT under load", *(format_error(each.ttft_under_load) for each in scores))
    return table


def _constants(calibration: Calibration) -> Table:
    """The fitted constants of each engine, and of each card type that has its own."""
    cards = calibration.cards[:1] if calibration.all_cards else calibration.cards
    speeds = {}
    for name, engine in calibration.profiles.items():
        if len(calibration.profiles) == 1:
            speeds["Before"] = calibration.starts[name].speed(cards[0])
        for card in cards:
            label = [name] if len(calibration.profiles) > 1 else []
            if not calibration.all_cards:
                label.append(card.name)
            speeds[" on ".join(label) or "Fitted"] = engine.speed(card)
    table = figures_table("Constant", *speeds)
    for constant in LEEWAY:
        if any(values := [getattr(speed, constant) for speed in speeds.values()]):
            table.add_row(constant, *(f"{value:.3g}" for value in values))
    return table
