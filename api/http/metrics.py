"""What /metrics shows. Requests are timed as they pass; the rest is read at each scrape."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.history import History, MetricsReading, MetricsSpan, read
from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.common.threads import unblocked
from mixfleet.executor.types import Backend, ReplicaStatus
from mixfleet.planner.cost.stage import Peaks, peaks_of

WINDOW_S = 30


@dataclass(frozen=True)
class MetricsSample:
    at_s: float
    output_tokens: int
    replicas: Sequence[ReplicaStatus]


@dataclass(frozen=True)
class Recent:
    """Rates and ratios over a window. A replica is left out of those it did nothing to measure."""

    mfu: float
    mbu: float
    tokens_per_gpu_s: float
    card_busy: Mapping[str, float]
    draft_acceptance: Mapping[str, float]
    hand_off_s: Mapping[str, float]
    step_time_ratio: Mapping[str, float]  # measured over predicted


class Window:
    """The samples of the last half minute, for readers who have no Prometheus to take rates."""

    def __init__(self, peaks: Peaks, first: MetricsSample) -> None:
        self._peaks = peaks
        self._samples = deque([first])

    def add(self, sample: MetricsSample) -> None:
        self._samples.append(sample)
        while self._samples[1].at_s <= sample.at_s - WINDOW_S:
            self._samples.popleft()

    def until(self, now: MetricsSample) -> Recent:
        then, peaks = self._samples[0], self._peaks
        length_s = max(now.at_s - then.at_s, 1e-9)
        # During a change of plan replicas come and go, and a name can pass to another.
        earlier = {old.name: old for old in then.replicas}
        pairs = [
            (old, new)
            for new in now.replicas
            if (old := earlier.get(new.name))
            and old.steps <= new.steps
            and old.busy_s.keys() == new.busy_s.keys()
        ]

        def gains(total: str) -> dict[str, float]:
            return {new.name: getattr(new, total) - getattr(old, total) for old, new in pairs}

        def ratios(over: str, under: str) -> dict[str, float]:
            tops = gains(over)
            return {name: tops[name] / gain for name, gain in gains(under).items() if gain}

        return Recent(
            mfu=min(1.0, sum(gains("useful_flops").values()) / length_s / peaks.flops),
            mbu=min(1.0, sum(gains("bytes_read").values()) / length_s / peaks.bandwidth_bytes_s),
            tokens_per_gpu_s=(now.output_tokens - then.output_tokens) / length_s / peaks.cards,
            # Workers report about once a second, so a window can gain more than its length.
            card_busy={
                card: min(1.0, (busy_s - old.busy_s[card]) / length_s)
                for old, new in pairs
                for card, busy_s in new.busy_s.items()
            },
            draft_acceptance=ratios("accepted_tokens", "drafted_tokens"),
            hand_off_s=ratios("hand_off_s", "hand_offs"),
            step_time_ratio=ratios("measured_step_s", "predicted_step_s"),
        )


CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "mixfleet:"  # before suffixes that are vLLM's, where it has the metric
SAMPLE_EVERY_S = 2

Values = float | Mapping[str, float]  # one figure, or one for each value of a label
Kind = type[GaugeMetricFamily | CounterMetricFamily]

# From 1 ms to 700 s, close enough together for `histogram_quantile` to be of use.
_BUCKETS_S = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)
]
_OUTCOMES = ("stop", "length", "abort", "error")

# Each has its field of `ReplicaStatus`, and its help.
_REPLICA_GAUGES = {
    "num_requests_running": ("running", "Requests in the batch."),
    "num_requests_waiting": ("waiting", "Requests in the queue."),
    "replica_speed": ("speed", "What the router multiplies its share by."),
}
_REPLICA_COUNTERS = {
    "replica_restarts": ("restarts", "Tries to start it again after a failure."),
    "num_preemptions": ("preemptions", "Requests that gave up their pages, to be computed again."),
    "spec_decode_num_draft_tokens": ("drafted_tokens", "Draft tokens that the model checked."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that it accepted."),
    "host_hit_tokens": ("host_hit_tokens", "Cached tokens that were loaded from host memory."),
    "hand_offs": ("hand_offs", "KV caches that this prefill replica handed over."),
    "hand_off_seconds": ("hand_off_s", "From their first tokens until decoding could go on."),
    "hand_off_failures": ("hand_off_failures", "Hand-offs whose prompt was computed again."),
    "steps": ("steps", "Steps of the model."),
    "measured_step_seconds": ("measured_step_s", "The time of those steps, over all stages."),
    "predicted_step_seconds": ("predicted_step_s", "The cost model's time for the same steps."),
    "useful_flops": ("useful_flops", "Model FLOPs, without recomputation or rejected drafts."),
    "read_bytes": ("bytes_read", "Weights and KV read."),
}


class Metrics(Collector):
    """Collects the server's Prometheus metrics. It belongs to the event loop's thread."""

    def __init__(self, backend: Backend, queue: AdmissionQueue, model_name: str) -> None:
        self._backend, self._queue, self._model_name = backend, queue, model_name
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0
        self._ended = dict.fromkeys(_OUTCOMES, 0)
        self._start_window()
        self._histograms = CollectorRegistry()
        self._ttft = self._histogram("time_to_first_token_seconds", "With the wait in the queue.")
        self._itl = self._histogram("inter_token_latency_seconds", "Each gap between two tokens.")
        self._tpot = self._histogram(
            "request_time_per_output_token_seconds", "A finished request's mean gap."
        )
        self._latency = self._histogram("e2e_request_latency_seconds", "Of finished requests.")
        self.history = History(self._read_requests())

    async def keep_sampling(self) -> None:
        """Sample regularly, or the window would reach back to the last scrape, however long ago."""
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            self.take_sample()

    def take_sample(self) -> None:
        self._follow_plan()
        self._window.add(self._sample())
        self.history.add(self._read_requests())

    def span(self) -> MetricsSpan:
        """The figures of requests, half a minute ago and now."""
        return self.history.until(self._read_requests())

    def recent(self) -> Recent:
        self._follow_plan()
        return self._window.until(self._sample())

    async def timed(
        self, pieces: ChoiceDeltas, prompt_tokens: int, arrived_s: float
    ) -> ChoiceDeltas:
        """Pass on one choice's pieces. `arrived_s` is on the clock of `perf_counter`."""
        tokens, cached_tokens, first_s, last_s, outcome = 0, 0, 0.0, 0.0, "abort"
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    now_s = perf_counter()
                    if tokens:
                        self._itl.observe(now_s - last_s)
                    else:
                        first_s = now_s
                        self._ttft.observe(now_s - arrived_s)
                        self._prompt_tokens += prompt_tokens
                    if piece.cached_tokens and not cached_tokens:  # vLLM tells only at the end
                        cached_tokens = piece.cached_tokens
                        self._cached_tokens += cached_tokens
                    for _ in piece.token_ids[1:]:  # accepted drafts come together
                        self._itl.observe(0.0)
                    tokens, last_s = tokens + len(piece.token_ids), now_s
                    self._output_tokens += len(piece.token_ids)
                    if piece.finish_reason:
                        outcome = piece.finish_reason
                        self._latency.observe(now_s - arrived_s)
                        if tokens > 1:
                            self._tpot.observe((now_s - first_s) / (tokens - 1))
                    yield piece
        except Exception:
            outcome = "error"
            raise
        finally:
            self._ended[outcome] += 1

    def collect(self) -> Iterator[Metric]:
        self._follow_plan()
        sample = self._sample()
        yield from self._of_requests()
        yield from self._of_replicas(sample)
        yield from self._of_window(sample)

    def _read_requests(self) -> MetricsReading:
        return read(self._of_requests(), perf_counter())

    def _start_window(self) -> None:
        self._plan = self._backend.plan
        self._peaks = peaks_of(self._plan.fleet, self._plan.replicas)
        self._window = Window(self._peaks, self._sample())

    def _follow_plan(self) -> None:
        if self._backend.plan is not self._plan:
            self._start_window()

    def _of_requests(self) -> Iterator[Metric]:
        counter = self._counter
        yield counter("prompt_tokens", "Of requests that got a token.", self._prompt_tokens)
        yield counter("prompt_tokens_cached", "Those in the prefix cache.", self._cached_tokens)
        yield counter("generation_tokens", "Output tokens.", self._output_tokens)
        yield counter("request_success", "Requests that ended.", self._ended, "finished_reason")
        yield counter("requests_refused", "With a 503, for any cause.", self._queue.refused)
        yield self._gauge("queue_length", "Requests with no token yet.", self._queue.waiting)
        yield self._gauge("num_requests_held", "Accepted, and on no replica.", self._backend.held)
        yield from self._histograms.collect()

    def _of_replicas(self, sample: MetricsSample) -> Iterator[Metric]:
        replicas = {replica.name: replica for replica in sample.replicas}
        for family, table in ((self._gauge, _REPLICA_GAUGES), (self._counter, _REPLICA_COUNTERS)):
            for metric, (field, text) in table.items():
                yield family(
                    metric, text, {name: getattr(r, field) for name, r in replicas.items()}
                )
        up = {name: float(replica.state == "ready") for name, replica in replicas.items()}
        yield self._gauge("replica_up", "1 while the replica is ready.", up)
        usage = {name: r.kv_tokens_in_use / r.kv_tokens for name, r in replicas.items()}
        yield self._gauge("kv_cache_usage_perc", "The share of KV pages in use, up to 1.", usage)
        busy_s = {card: s for replica in replicas.values() for card, s in replica.busy_s.items()}
        yield self._counter("card_busy_seconds", "Time in steps.", busy_s, "card")
        peaks = self._peaks
        yield self._gauge("cards", "In the fleet, idle ones included.", peaks.cards)
        yield self._gauge("peak_flops_per_second", "Of those cards.", peaks.flops)
        yield self._gauge("peak_read_bytes_per_second", "Of those cards.", peaks.bandwidth_bytes_s)

    def _of_window(self, sample: MetricsSample) -> Iterator[Metric]:
        recent, over = self._window.until(sample), f", over the last {WINDOW_S} s."
        for name, text, values in (
            ("mfu", "Useful FLOP/s as a share of the peak", recent.mfu),
            ("mbu", "Bytes read a second as a share of the peak", recent.mbu),
            ("tokens_per_gpu_second", "Output over all cards", recent.tokens_per_gpu_s),
            ("draft_acceptance", "The share of drafts accepted", recent.draft_acceptance),
            ("mean_hand_off_seconds", "The time of a hand-off", recent.hand_off_s),
            ("step_time_ratio", "Measured over predicted step time", recent.step_time_ratio),
        ):
            yield self._gauge(name, text + over, values)
        yield self._gauge("card_busy_share", "Time in steps" + over, recent.card_busy, "card")

    def _sample(self) -> MetricsSample:
        return MetricsSample(perf_counter(), self._output_tokens, self._backend.status())

    def _histogram(self, name: str, text: str) -> Histogram:
        labels, registry = ["model_name"], self._histograms
        family = Histogram(PREFIX + name, text, labels, registry=registry, buckets=_BUCKETS_S)
        return family.labels(self._model_name)

    def _gauge(self, name: str, text: str, values: Values, label: str = "replica") -> Metric:
        return self._family(GaugeMetricFamily, name, text, values, label)

    def _counter(self, name: str, text: str, values: Values, label: str = "replica") -> Metric:
        return self._family(CounterMetricFamily, name, text, values, label)

    def _family(self, kind: Kind, name: str, text: str, values: Values, label: str) -> Metric:
        family = kind(PREFIX + name, text, labels=["model_name", label])
        if isinstance(values, Mapping):
            for key, value in values.items():
                family.add_metric([self._model_name, key], value)
        else:
            family.add_metric([self._model_name], values)
        return family


class _Joined(Collector):
    """Several models' metrics, as they were when this was made.

    A family must be listed once, with the samples of them all.
    """

    def __init__(self, models: Sequence[Metrics]) -> None:
        self._families = [list(each.collect()) for each in models]

    def collect(self) -> Iterator[Metric]:
        for family, *others in zip(*self._families, strict=True):
            family.samples += (sample for other in others for sample in other.samples)
            yield family


async def exposition(*models: Metrics) -> bytes:
    """The text of /metrics. Writing it takes most of the time, and is done in a thread."""
    return await unblocked(partial(generate_latest, _Joined(models)))
