"""The templates, and the words and numbers that they share. Everything is escaped."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import cycle
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mixfleet.api.reports.formatting import card_ranges, counted, format_figure, span_of
from mixfleet.common.units import format_bandwidth, format_bytes, format_duration
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.explain.purchases import format_price

_COLOURS = 8  # in base.css


def colours_of(*fleets: Fleet) -> dict[str, str]:
    """A CSS class for each type of card."""
    types = dict.fromkeys(card.type.name for fleet in fleets for card in fleet.cards.values())
    return dict(zip(types, cycle(f"colour-{index}" for index in range(_COLOURS))))


def _figure(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if value >= max(size, 1e5):
            return f"{float(f'{value / size:.3g}'):,g}{unit}"
    if value < 0.01:
        value = round(value, 4)  # or it would get an exponent
    return format_figure(value)


def _duration(seconds: float) -> str:
    return format_duration(seconds).replace(" us", " µs")


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def _few_cards(ids: Sequence[str]) -> str:
    hosts = list(dict.fromkeys(card.rpartition("/")[0] for card in ids))
    shown = hosts if len(hosts) <= 2 else hosts[:1]
    named = card_ranges([card for card in ids if card.rpartition("/")[0] in shown])
    return named if shown is hosts else f"{named} +{len(hosts) - 1:,} hosts"


def _few(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "figure": _figure,
    "ms": lambda milliseconds: _duration(milliseconds / 1000),
    "percent": _percent,
    "counted": counted,
    "cards": _few_cards,
    "price": format_price,
    "few": _few,
    "span": span_of,
    "bytes": format_bytes,
    "duration": _duration,
    "bytes_s": format_bandwidth,
    "bits_s": partial(format_bandwidth, bits=True),
    "utc": lambda unix_s: datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="seconds"),
    "width": lambda share: f"{min(max(share, 0), 1):.2%}",  # for CSS
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
