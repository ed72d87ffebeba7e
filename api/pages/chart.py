"""Latency against throughput, as shares of a plot's width and height."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from mixfleet.planner.plan.schema import Predicted

_MOST_INTERVALS = 5
_WIDEST_LINEAR = 30  # from the least latency to the greatest


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]
    logarithmic: bool = False

    def place(self, value: float) -> float:
        """Where a value lies on the axis, from 0 to 1."""
        low, high = self.ticks[0], self.ticks[-1]
        return log10(value / low) / log10(high / low) if self.logarithmic else value / high


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: Mapping[str, Sequence[tuple[float, float]]]  # tokens a second, and milliseconds
    chosen: tuple[float, float]
    target_ms: float | None


def chart(
    title: str,
    field: str,
    curves: Mapping[str, Sequence[Predicted]],
    chosen: Predicted,
    target_s: float | None,
) -> Chart:
    """A chart of one latency, the `field` of Predicted, against throughput."""

    def point(predicted: Predicted) -> tuple[float, float]:
        return predicted.output_tokens_per_s, getattr(predicted, field)

    lines = {name: [*map(point, curve)] for name, curve in curves.items()}
    rates, latencies = zip(*(each for line in lines.values() for each in line), strict=True)
    target_ms = target_s * 1000 if target_s else None
    y = _latency_axis([*latencies, *filter(None, [target_ms])])
    return Chart(title, linear_axis(rates), y, lines, point(chosen), target_ms)


def linear_axis(values: Iterable[float]) -> Axis:
    """An axis from zero to a little past the greatest value, in round steps."""
    most = max(values) * 1.03 or 1
    power = 10.0 ** floor(log10(most / _MOST_INTERVALS))
    step = next(n * power for n in (1, 2, 2.5, 5, 10, 20) if most <= n * power * _MOST_INTERVALS)
    return Axis([index * step for index in range(ceil(most / step) + 1)])


def _latency_axis(values: Sequence[float]) -> Axis:
    if not 0 < min(values) * _WIDEST_LINEAR < max(values):
        return linear_axis(values)
    powers = range(floor(log10(min(values))), ceil(log10(max(values))) + 1)
    return Axis([10.0**power for power in powers], logarithmic=True)
