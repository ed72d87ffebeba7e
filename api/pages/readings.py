"""The dashboard's figures, read from /metrics as a Prometheus server would read them."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

from prometheus_client.parser import text_string_to_metric_families

_SPAN_S = 30  # the least that percentiles and rates look back over, once there is that much
_KEPT_S = 180

# Output tokens a second, each at its place from 0 to 1 in the time that is kept.
# There is a line for each stretch in which someone looked.
Trend = Sequence[Sequence[tuple[float, float]]]


@dataclass(frozen=True)
class MetricsReading:
    """The samples of /metrics at one moment."""

    at_s: float
    metrics: Mapping[str, Mapping[str, float]]  # by name, then by its own label's value or ""

    def of(self, name: str) -> Mapping[str, float]:
        return self.metrics.get(name, {})

    def total(self, name: str) -> float:
        return sum(self.of(name).values())

    @property
    def output_tokens_per_s(self) -> float:
        return self.total("tokens_per_gpu_second") * self.total("cards")


def read(exposition: str, at_s: float) -> MetricsReading:
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(exposition):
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
    """The recent readings. They are taken only while someone looks, so a span can be long."""

    def __init__(self, started_s: float) -> None:
        self._readings = deque([MetricsReading(started_s, {})])

    def add(self, now: MetricsReading) -> MetricsSpan:
        readings = self._readings
        if now.at_s >= readings[-1].at_s + 1:  # however many look at once
            readings.append(now)
        while len(readings) > 1 and readings[1].at_s < now.at_s - _KEPT_S:
            readings.popleft()
        older = (each for each in reversed(readings) if each.at_s <= now.at_s - _SPAN_S)
        return MetricsSpan(next(older, readings[0]), now)

    def trend(self) -> Trend:
        start_s = self._readings[-1].at_s - _KEPT_S
        lines: list[list[tuple[float, float]]] = []
        last_s = -inf
        for each in self._readings:
            if each.metrics and each.at_s >= start_s:
                if each.at_s - last_s > _SPAN_S:
                    lines.append([])
                lines[-1].append(((each.at_s - start_s) / _KEPT_S, each.output_tokens_per_s))
                last_s = each.at_s
        return lines
