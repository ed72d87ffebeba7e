"""The difference between two plans, for a terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import (
    card_ranges,
    counted,
    facts_table,
    figures_table,
    format_figure,
    format_ms,
)
from mixfleet.planner.explain.purchases import format_price
from mixfleet.planner.plan.diff import Change, Move, PlanDiff

_MOST_LISTED = 12  # replicas of each kind; the JSON has the rest
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "headroom": ("Headroom", format_figure),
    "cards": ("Cards in use", "{:,.0f}".format),
    "price_per_hour": ("Price an hour", format_price),
    "requests_per_s": ("Requests/s", format_figure),
    "requests_per_s_after_loss": ("After the worst loss", format_figure),
    "output_tokens_per_s": ("Output tokens/s", format_figure),
    "tokens_per_gpu_s": ("Tokens/s a card, idle or not", format_figure),
    "mfu": ("MFU of all cards", "{:.1%}".format),
    "ttft_ms_p50": ("TTFT", format_ms),
    "ttft_ms_p99": ("TTFT p99", format_ms),
    "tpot_ms_p50": ("TPOT", format_ms),
    "tpot_ms_p99": ("TPOT p99", format_ms),
    "itl_ms_p99": ("ITL p99", format_ms),
    "input_tokens": ("Tokens in", "{:,.0f}".format),
    "output_tokens": ("Tokens out", "{:,.0f}".format),
    "max_context": ("Context", "{:,.0f}".format),
}


def diff_report(diff: PlanDiff) -> RenderableType:
    parts: list[RenderableType] = []
    for model in diff.models:
        moves = (("Keep", model.keep), ("Stop", model.stop), ("Start", model.start))
        listed = facts_table(row for verb, some in moves for row in _rows(verb, some))
        parts += [Text(model.name, "bold"), _table("Simulated", model.figures), listed, ""]
    return Group(*parts, _table("The fleet", diff.figures))


def _table(heading: str, figures: Mapping[str, Change]) -> Table:
    table = figures_table(heading, "Old", "New", "Change")
    for name, (label, form) in _FIGURES.items():
        if change := figures.get(name):
            old, new = change.old, change.new
            percent = f"{new / old - 1:+.0%}" if old and new is not None and new != old else ""
            table.add_row(
                label, *("" if each is None else form(each) for each in (old, new)), percent
            )
    return table


def _rows(verb: str, moves: Sequence[Move]) -> Iterator[tuple[str, str]]:
    for index, move in enumerate(moves[:_MOST_LISTED]):
        role = "" if move.role == "both" else f" ({move.role})"
        name = f"{move.old_name or move.name}{role} on {card_ranges(move.cards)}"
        renamed = f", as the new {move.name}" if move.old_name not in (None, move.name) else ""
        yield "" if index else verb, ("the new " if verb == "Start" else "") + name + renamed
    if more := moves[_MOST_LISTED:]:
        yield "", f"{counted(len(more), 'more replica')}: see --json"
