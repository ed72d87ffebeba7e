"""The figures of a finished simulation."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from math import inf, sqrt
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mixfleet.common.errors import InputError
from mixfleet.planner.cost.stage import peaks_of
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.plan.schema import Predicted
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.events import RequestRecord
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.workload import Slo, Workload

WARM_UP_SHARE = 0.15  # of the arrivals

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Simulation(Predicted):
    """Every figure is simulated. Rates are what was served, whatever was offered."""

    offered_requests_per_s: float | None  # for load that arrives by the clock
    ttft_ms_mean: float
    tpot_ms_mean: float
    itl_ms_p50: float
    goodput_requests_per_s: float | None  # within the targets, if any were given
    targets: Slo
    targets_met: bool | None  # with stable queues; None if there are no targets
    ttft_ms_at_percentile: float  # that of the targets
    tpot_ms_at_percentile: float
    mbu: float
    prefix_hit_rate: float
    requests: int
    rejected: int  # longer than any replica holds
    preemptions: int
    stable: bool  # if not, latencies grow with the length of the run
    steady_state: bool  # else rates are over the whole run, with its ramp-up and drain
    measured_s: float
    replicas_simulated: int  # fewer than the plan's where they stood for others like them
    card_busy: dict[str, float]  # the share of the time, for each card simulated
    link_busy: dict[str, float]  # likewise, for each direction of a NIC or zone link in use


def as_predicted(run: Simulation) -> Predicted:
    """The figures of it that a plan keeps."""
    return Predicted(**{each.name: getattr(run, each.name) for each in fields(Predicted)})


@dataclass(frozen=True)
class _Window:
    """The time over which rates are taken, and the requests whose latencies count."""

    start_s: float
    end_s: float
    jobs: Sequence[RequestRecord]
    steady: bool

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s

    def cut(self, times_s: list[float]) -> list[float]:
        return times_s[bisect(times_s, self.start_s) : bisect(times_s, self.end_s)]

    def holds(self, times_s: Floats) -> NDArray[np.bool_]:
        return ((times_s > self.start_s) | (not self.steady)) & (times_s <= self.end_s)


class Latencies:
    """Of the requests in the window, each weighing as many as it stands for."""

    def __init__(self, cluster: SimulatedCluster, *, steady: bool) -> None:
        if not cluster.jobs:
            raise InputError("Every request is longer than any replica of the plan can hold.")
        self.window = window = _window(cluster, steady)
        self.weights = weights = _weights(cluster)
        self.ttft = _Spread(
            np.array([job.token_times_s[0] - job.arrival_s for job in window.jobs]),
            np.array([weights[job.route.replica] for job in window.jobs]),
        )
        self.paces_s = dict(_paces(cluster.under_way + cluster.jobs, window))
        self.tpot = _Spread(
            np.array(list(self.paces_s.values())),
            np.array([weights[job.decoder or ""] for job in self.paces_s]),
        )


def measure(
    cluster: SimulatedCluster, targets: Slo, *, steady: bool, open_loop: bool
) -> Simulation:
    latencies = Latencies(cluster, steady=steady)
    window, weights = latencies.window, latencies.weights
    ttft, tpot = latencies.ttft, latencies.tpot
    scale = 1 / cluster.layout.share_of(cluster.replicas.values())
    per_s = scale / window.length_s
    tokens, itl = _tokens(cluster, window, weights)
    # Counted in tokens, because requests end in waves.
    requests_per_s = tokens * per_s / fmean(job.output_tokens for job in window.jobs)

    stable = not (open_loop and _any_queue_grew(cluster.jobs, window))
    ttft_s, tpot_s = float(ttft.at(targets.percentile)), float(tpot.at(targets.percentile))
    kept = ttft_s <= (targets.ttft_s or inf) and tpot_s <= (targets.tpot_s or inf)
    met = _share_within(targets, window, latencies.paces_s, weights)
    span_s = cluster.jobs[-1].arrival_s if open_loop else 0.0
    requests = len(cluster.jobs) + cluster.rejected

    use = _Use(cluster, window)
    peaks = peaks_of(cluster.layout.fleet, cluster.layout.replicas)
    return Simulation(
        requests_per_s=requests_per_s,
        offered_requests_per_s=requests * scale / span_s if span_s else None,
        output_tokens_per_s=tokens * per_s,
        ttft_ms_p50=ttft.ms_at(50),
        ttft_ms_p99=ttft.ms_at(99),
        ttft_ms_mean=ttft.mean_ms,
        tpot_ms_p50=tpot.ms_at(50),
        tpot_ms_p99=tpot.ms_at(99),
        tpot_ms_mean=tpot.mean_ms,
        itl_ms_p50=itl.ms_at(50),
        itl_ms_p99=itl.ms_at(99),
        goodput_requests_per_s=requests_per_s * met if targets.given else None,
        targets=targets,
        targets_met=stable and kept if targets.given else None,
        ttft_ms_at_percentile=1e3 * ttft_s,
        tpot_ms_at_percentile=1e3 * tpot_s,
        mfu=min(1.0, use.flops * per_s / peaks.flops),
        mbu=min(1.0, use.bytes_read * per_s / peaks.bandwidth_bytes_s),
        tokens_per_gpu_s=tokens * per_s / peaks.cards,
        prefix_hit_rate=sum(job.cached_tokens for job in window.jobs)
        / sum(job.input_tokens for job in window.jobs),
        requests=requests,
        rejected=cluster.rejected,
        preemptions=sum(pipeline.scheduler.preemptions for pipeline in cluster.pipelines.values()),
        stable=stable,
        steady_state=window.steady,
        measured_s=window.length_s,
        replicas_simulated=len(cluster.replicas),
        card_busy={card: min(1.0, s / window.length_s) for card, s in use.card_s.items()},
        link_busy={link: min(1.0, s / window.length_s) for link, s in use.link_s.items()},
    )


def served_rate(cluster: SimulatedCluster, workload: Workload) -> float:
    """The steady requests a second of a cluster of one replica.

    Prompts prefilled and tokens decoded each give a rate. A short run's mix of the two is not quite
    the workload's, so each rate weighs as much as the time that its steps took.
    """
    window = _window(cluster, steady=True)
    (pipeline,) = cluster.pipelines.values()
    steps = _batches(pipeline.steps, window)
    wasted = _batches(pipeline.wasted, window)
    hits = sum(job.cached_tokens for job in window.jobs) / sum(j.input_tokens for j in window.jobs)
    prefill_tokens = steps.prefill_tokens.sum() - wasted.prefill_tokens.sum()
    prefilled = prefill_tokens / (workload.input_tokens * (1 - hits))
    decoded = _tokens(cluster, window, _weights(cluster))[0] / workload.output_tokens
    steps_s = sum(pipeline.kind.cost.stages_s(steps))
    prefill_share = np.average(steps.prefill_tokens / steps.tokens, weights=steps_s)
    return float(prefill_share * prefilled + (1 - prefill_share) * decoded) / window.length_s


def pooled_rate(cluster: SimulatedCluster, workload: Workload) -> float:
    """The whole fleet's steady requests a second."""
    window = _window(cluster, steady=True)
    tokens, _ = _tokens(cluster, window, _weights(cluster))
    part = cluster.layout.share_of(cluster.replicas.values())
    return tokens / workload.output_tokens / window.length_s / part


def _window(cluster: SimulatedCluster, steady: bool) -> _Window:
    """From the end of the warm-up until load begins to fall, or else the whole run."""
    jobs = cluster.jobs
    warm_s = jobs[int(WARM_UP_SHARE * len(jobs))].arrival_s
    if steady and (measured := [job for job in jobs if job.arrival_s > warm_s]):
        # Overloaded replicas stay full after the last arrival, until one's queue runs out.
        emptied_s = {job.route.replica: job.token_times_s[0] for job in jobs}
        end_s = max(jobs[-1].arrival_s, min(emptied_s.values()))
        return _Window(WARM_UP_SHARE * end_s, end_s, measured, True)
    return _Window(0.0, max(job.token_times_s[-1] for job in jobs), jobs, False)


def _weights(cluster: SimulatedCluster) -> dict[str, float]:
    """How many replicas each simulated one stands for."""
    kinds = {name: cluster.layout.kind_of[name] for name in cluster.replicas}
    simulated = Counter(kinds.values())
    return {name: len(kind.replicas) / simulated[kind] for name, kind in kinds.items()}


def _tokens(
    cluster: SimulatedCluster, window: _Window, weights: dict[str, float]
) -> tuple[float, "_Spread"]:
    """How many tokens fell in the window, with those decoded elsewhere; the gaps before them."""
    jobs = [job for job in cluster.under_way + cluster.jobs if job.token_times_s]
    counts = np.array([len(job.token_times_s) for job in jobs])
    times_s = np.fromiter(chain.from_iterable(job.token_times_s for job in jobs), np.float64)
    inside = window.holds(times_s)
    follows = inside.copy()
    follows[np.cumsum(counts) - counts] = False
    decoders = [job.decoder or job.route.replica for job in jobs]
    gap_weights = np.repeat([weights[name] for name in decoders], counts)[follows]
    elsewhere = np.repeat([1 / cluster.kept[name] - 1 for name in decoders], counts)[follows]
    gaps = _Spread(np.diff(times_s, prepend=0)[follows], gap_weights)
    return float(inside.sum() + elsewhere.sum()), gaps


def _tpot_s(times_s: Sequence[float]) -> float:
    return (times_s[-1] - times_s[0]) / max(1, len(times_s) - 1)


def _pace_s(job: RequestRecord, seen_s: Sequence[float]) -> float:
    """The first gap may hold a hand-off, so it is spread over the whole answer, seen or not."""
    if job.produced or len(seen_s) < 3 or seen_s[0] != job.token_times_s[0]:
        return _tpot_s(seen_s)
    later_s = _tpot_s(seen_s[1:]) * (job.output_tokens - 2)
    return (seen_s[1] - seen_s[0] + later_s) / (job.output_tokens - 1)


def _paces(jobs: Sequence[RequestRecord], window: _Window) -> list[tuple[RequestRecord, float]]:
    """The TPOT, within the window, of each request that has most of its tokens there.

    To count only whole requests would favour short ones. A very short run counts what it has.
    """
    inside = [(job, window.cut(job.token_times_s)) for job in jobs]
    for least_share in (0.5, 0):
        if paces := [
            (job, _pace_s(job, times_s))
            for job, times_s in inside
            if len(times_s) > max(1, least_share * job.output_tokens)
        ]:
            return paces
    return [(job, _tpot_s(job.token_times_s)) for job in jobs if len(job.token_times_s) > 1]


def _share_within(
    targets: Slo, window: _Window, paces_s: dict[RequestRecord, float], weights: dict[str, float]
) -> float:
    """Of the requests whose TPOT is known, or that have a single token."""
    jobs = [job for job in window.jobs if job in paces_s or job.output_tokens == 1] or window.jobs
    met = [
        job.token_times_s[0] - job.arrival_s <= (targets.ttft_s or inf)
        and paces_s.get(job, _tpot_s(job.token_times_s)) <= (targets.tpot_s or inf)
        for job in jobs
    ]
    return float(np.average(met, weights=[weights[job.route.replica] for job in jobs]))


def _any_queue_grew(jobs: Sequence[RequestRecord], window: _Window) -> bool:
    """The fleet's, or that of one replica, which may be the only one for long requests."""
    by_replica = defaultdict(list)
    for job in jobs:
        by_replica[job.route.replica].append(job)
    start_s, end_s = window.jobs[0].arrival_s, jobs[-1].arrival_s
    return any(_queue_grew(some, start_s, end_s) for some in (jobs, *by_replica.values()))


def _queue_grew(jobs: Sequence[RequestRecord], start_s: float, end_s: float) -> bool:
    """By more than chance allows: at exactly full load it would wander by about the root."""

    def queued(at_s: float) -> int:
        return sum(job.arrival_s < at_s < job.token_times_s[0] for job in jobs)

    return queued(end_s) - queued(start_s) > 2 * sqrt(len(jobs))


@dataclass(frozen=True)
class _Spread:
    seconds: Floats
    weights: Floats

    def at(self, percentiles: float | Floats) -> Floats:
        if not len(self.seconds):
            return np.zeros_like(percentiles, dtype=np.float64)
        if np.ptp(self.weights) == 0:  # needs no sorting
            return np.asarray(np.percentile(self.seconds, percentiles, method="inverted_cdf"))
        return np.asarray(
            np.percentile(self.seconds, percentiles, weights=self.weights, method="inverted_cdf")
        )

    def ms_at(self, percentile: float) -> float:
        return 1e3 * float(self.at(percentile))

    @property
    def mean_ms(self) -> float:
        return 1e3 * float(self.seconds @ self.weights / (self.weights.sum() or 1))


class _Use:
    """Totals over the steps issued in the window, priced a replica at a time as arrays."""

    def __init__(self, cluster: SimulatedCluster, window: _Window) -> None:
        self.flops = self.bytes_read = 0.0
        self.card_s = {r.id: 0.0 for replica in cluster.replicas.values() for r in replica.ranks}
        self.link_s: dict[str, float] = defaultdict(float)
        for pipeline in cluster.pipelines.values():
            steps, wasted = _batches(pipeline.steps, window), _batches(pipeline.wasted, window)
            cost, replica = pipeline.kind.cost, pipeline.replica
            times = 1 / cluster.kept[replica.name] if replica.role == "decode" else 1
            depth = replica.speculation.tokens if replica.speculation and steps.drafts.any() else 0
            stages_s = cost.stages_s(steps, depth)
            for stage, priced, step_s in zip(replica.stages, cost.stages, stages_s, strict=True):
                useful = np.sum(priced.flops(steps)) - np.sum(priced.flops(wasted))
                self.flops += times * float(useful)
                self.bytes_read += times * float(np.sum(priced.bytes_read(steps)))
                self.card_s |= {rank.id: float(np.sum(step_s)) for rank in stage.cards}
            for route, hop in zip(pipeline.routes, cost.hops, strict=True):
                wire_bytes = float(steps.tokens.sum()) * hop.wire_bytes_per_token
                for channel in route.channels:
                    crowded_bytes = wire_bytes * cluster.wires[channel].crowding
                    self.link_s[_name(channel)] += crowded_bytes / channel.bandwidth_bytes_s
        for channel, wire in cluster.wires.items():
            if wire.caches:
                sent_s, busy_s = np.array(wire.caches).T
                self.link_s[_name(channel)] += float(busy_s[window.holds(sent_s)].sum())


def _batches(log: Sequence[Sequence[float]], window: _Window) -> StepSize:
    table = np.array(log, dtype=np.float64).reshape(-1, 1 + len(StepSize._fields))
    return StepSize(*table[window.holds(table[:, 0]), 1:].T)


def _name(channel: NetworkChannel) -> str:
    match channel.source, channel.target:
        case ("host", host), _:
            return f"{host} out"
        case _, ("host", host):
            return f"{host} in"
        case (_, source), (_, target):
            return f"{source} to {target}"
    raise AssertionError(channel)
