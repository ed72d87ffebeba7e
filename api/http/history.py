"""The recent history of the metrics, from which rates are taken as Prometheus would take them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from prometheus_client.core import Metric

_SPAN_S = 30  # the least that percentiles and rates look back over, once there is that much
_KEPT_S = 180
_SMOOTHING_S = 10  # of each point of the trend

# Output tokens a second, each at its place from 0 to 1 in the time that is kept.
Trend = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class MetricsReading:
    """The samples of some metrics at one moment."""

    at_s: float
    metrics: Mapping[str, Mapping[str, float]]  # by name, then by its own label's value or ""

    def of(self, name: str) -> Mapping[str, float]:
        return self.metrics.get(name, {})

    def total(self, name: str) -> float:
        return sum(self.of(name).values())


def read(families: Iterable[Metric], at_s: float) -> MetricsReading:
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for family in families:
        for sample in family.samples:
            label = "".join(value for key, value in sample.labels.items() if key != "model_name")
            metrics[sample.name.partition(":")[2]][label] = sample.value
    return MetricsReading(at_s, dict(metrics))


@dataclass(frozen=True)
class MetricsSpan:
    """Two readings, between which rates and percentiles are taken."""

    then: MetricsReading
    now: MetricsReading

    @property
    def length_s(self) -> float:
        return max(self.now.at_s - self.then.at_s, 1e-9)

    def gain(self, counter: str) -> float:
        return self.now.total(counter) - self.then.total(counter)

    def rate(self, counter: str) -> float:
        return self.gain(counter) / self.length_s

    def percentile_ms(self, histogram: str, percentile: float) -> float | None:
        """A percentile, interpolated as by `histogram_quantile`. None with no samples."""
        then, now = (reading.of(f"{histogram}_bucket") for reading in (self.then, self.now))
        if not (rank := self.gain(f"{histogram}_count") * percentile / 100):
            return None
        low_s = below = 0.0
        for high_s, within in sorted((float(le), n - then.get(le, 0)) for le, n in now.items()):
            if high_s == inf:
                break
            if within >= rank:
                return 1000 * (low_s + (high_s - low_s) * (rank - below) / (within - below))
            low_s, below = high_s, within
        return 1000 * low_s


class History:
    """The readings of the last few minutes, which the server takes whether or not anyone looks."""

    def __init__(self, first: MetricsReading) -> None:
        self._readings = deque([first])

    def add(self, now: MetricsReading) -> None:
        self._readings.append(now)
        while self._readings[1].at_s < now.at_s - _KEPT_S - _SMOOTHING_S:
            self._readings.popleft()

    def until(self, now: MetricsReading) -> MetricsSpan:
        """The last half minute, or all the time that there has been."""
        return self._span(now, _SPAN_S)

    def trend(self) -> Trend:
        start_s = self._readings[-1].at_s - _KEPT_S
        spans = (self._span(each, _SMOOTHING_S) for each in self._readings if each.at_s >= start_s)
        return [
            ((span.now.at_s - start_s) / _KEPT_S, span.rate("generation_tokens_total"))
            for span in spans
        ]

    def _span(self, now: MetricsReading, length_s: float) -> MetricsSpan:
        older = (each for each in reversed(self._readings) if each.at_s <= now.at_s - length_s)
        return MetricsSpan(next(older, self._readings[0]), now)
