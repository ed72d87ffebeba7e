"""The tables, figures and short names that reports and pages are made of."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.table import Column, Table
from rich.text import Text

from mixfleet.common.units import format_duration
from mixfleet.hardware_profiles.fleet import Fleet


def facts_table(facts: Iterable[tuple[str, str | Text]]) -> Table:
    """A label and its value on each row."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        table.add_row(label, value)
    return table


def figures_table(first: str, *figures: str) -> Table:
    """An empty table with these headings: one of names, then columns of numbers."""
    columns = (Column(heading, justify="right") for heading in figures)
    return Table(first, *columns, box=None, pad_edge=False, header_style="dim")


def format_figure(value: float) -> str:
    """Three significant figures, or a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_ms(milliseconds: float) -> str:
    return format_duration(milliseconds / 1000)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 card" or "1,024 cards"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def span_of(names: Sequence[str]) -> str:
    """A short name for replicas in a row: "r0", or "r0-r5 (6)"."""
    last = names[-1].rpartition(".")[2]  # without its model's name again
    return names[0] if len(names) == 1 else f"{names[0]}-{last} ({len(names):,})"


def card_counts(fleet: Fleet, ids: Iterable[str]) -> str:
    """How many of each type these cards are, such as "4 L40S, 2 A10"."""
    types = Counter(fleet.cards[card].type.name for card in ids)
    return ", ".join(f"{count:,} {name}" for name, count in types.items())


def card_ranges(ids: Sequence[str]) -> str:
    """A short name for many cards, such as "a100/0-3 l4/0,2"."""
    return " ".join(ranges_by_host(ids))


def ranges_by_host(ids: Sequence[str]) -> list[str]:
    by_host: dict[str, list[int]] = {}
    for card in ids:
        host, _, index = card.rpartition("/")
        by_host.setdefault(host, []).append(int(index))
    return [f"{host}/{_runs(sorted(indices))}" for host, indices in by_host.items()]


def _runs(numbers: Sequence[int]) -> str:
    runs = (list(run) for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)


def shell_path(path: str) -> str:
    """A path as one argument of a command, which no shell or parser of flags reads otherwise."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
