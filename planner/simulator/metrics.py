"""The figures of a finished simulation."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from math import inf, sqrt
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mixfleet.common.errors import InputError
from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.stage import peaks_of
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.plan.schema import Predicted
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.events import RequestRecord
from mixfleet.planner.simulator.replica import SimulatedReplica
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.workload import Slo, Workload

WARM_UP_SHARE = 0.15  # of the arrivals


@dataclass(frozen=True, kw_only=True)
class Simulation(Predicted):
    """The result of a simulation. Rates are what was served, whatever was offered."""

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
    host_hit_rate: float  # the part of it that was loaded from host memory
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
    """The figures of a simulation that a plan keeps."""
    return Predicted(**{each.name: getattr(run, each.name) for each in fields(Predicted)})


@dataclass(frozen=True)
class _Window:
    """The time over which rates are taken, and the requests whose latencies count."""

    start_s: float
    end_s: float
    records: Sequence[RequestRecord]
    steady: bool

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def prefix_hit_rate(self) -> float:
        cached = sum(record.cached_tokens for record in self.records)
        return cached / sum(record.input_tokens for record in self.records)

    @property
    def host_hit_rate(self) -> float:
        loaded = sum(record.loaded_tokens for record in self.records)
        return loaded / sum(record.input_tokens for record in self.records)

    def cut(self, times_s: list[float]) -> list[float]:
        return times_s[bisect(times_s, self.start_s) : bisect(times_s, self.end_s)]

    def holds(self, times_s: FloatArray) -> NDArray[np.bool_]:
        return ((times_s > self.start_s) | (not self.steady)) & (times_s <= self.end_s)

    def sizes(self, log: Sequence[Sequence[float]]) -> StepSize:
        """The logged steps that were issued in the window, as a StepSize of arrays."""
        table = np.array(log, dtype=np.float64).reshape(-1, 1 + len(StepSize._fields))
        return StepSize(*table[self.holds(table[:, 0]), 1:].T)

    def steps(self, replica: SimulatedReplica) -> tuple[StepSize, FloatArray]:
        """A replica's steps in the window, and how often each ran: skipped ones ran many times."""
        run = self.sizes(replica.steps)
        skipped = np.array(replica.skipped, dtype=np.float64).reshape(-1, 3 + len(run))
        start_s, end_s, rounds, *sizes = skipped.T
        inside_s = np.minimum(end_s, self.end_s) - np.maximum(start_s, self.start_s)
        repeats = rounds * np.maximum(inside_s, 0) / np.maximum(end_s - start_s, 1e-12)
        steps = StepSize(*map(np.append, run, sizes))
        return steps, np.append(np.ones(len(run.decodes)), repeats)


@dataclass(frozen=True)
class _Distribution:
    """Weighted samples of a latency."""

    seconds: FloatArray
    weights: FloatArray

    def at(self, percentiles: float | FloatArray) -> FloatArray:
        if not len(self.seconds):
            return np.zeros_like(percentiles, dtype=np.float64)
        weights = self.weights if np.ptp(self.weights) else None  # equal ones need no sorting
        found = np.percentile(self.seconds, percentiles, weights=weights, method="inverted_cdf")
        return np.asarray(found)

    def ms_at(self, percentile: float) -> float:
        return 1e3 * float(self.at(percentile))

    @property
    def mean_ms(self) -> float:
        return 1e3 * float(self.seconds @ self.weights / (self.weights.sum() or 1))


class Latencies:
    """The TTFT and TPOT of the requests measured, each weighing as many as it stands for."""

    def __init__(self, cluster: SimulatedCluster, *, steady: bool) -> None:
        if not cluster.records:
            raise InputError("Every request is longer than any replica of the plan can hold.")
        self.window = window = _window(cluster, steady)
        self.ttft = _Distribution(
            np.array([record.token_times_s[0] - record.arrival_s for record in window.records]),
            np.array([cluster.weights[record.route.replica] for record in window.records]),
        )
        self.tpots_s = _tpots(cluster.under_way + cluster.records, window)
        self.tpot = _Distribution(
            np.array(list(self.tpots_s.values())),
            np.array([cluster.weights[record.decoder or ""] for record in self.tpots_s]),
        )


def measure(
    cluster: SimulatedCluster, targets: Slo, *, steady: bool, open_loop: bool
) -> Simulation:
    """The figures of a finished run. With `steady`, its warm-up and drain are left out."""
    latencies = Latencies(cluster, steady=steady)
    window, ttft, tpot = latencies.window, latencies.ttft, latencies.tpot
    scale = 1 / cluster.share
    per_s = scale / window.length_s
    tokens, itl = _tokens(cluster, window)
    # Counted in tokens, because requests end in waves.
    requests_per_s = tokens * per_s / fmean(record.output_tokens for record in window.records)

    stable = not (open_loop and _any_queue_grew(cluster.records, window))
    ttft_s, tpot_s = float(ttft.at(targets.percentile)), float(tpot.at(targets.percentile))
    kept = ttft_s <= (targets.ttft_s or inf) and tpot_s <= (targets.tpot_s or inf)
    met = _share_within(targets, window, latencies.tpots_s, cluster.weights)
    span_s = cluster.records[-1].arrival_s if open_loop else 0.0
    requests = len(cluster.records) + cluster.rejected

    used = _Utilization(cluster, window)
    peaks = peaks_of(cluster.sample.fleet, cluster.sample.replicas)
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
        mfu=min(1.0, used.flops * per_s / peaks.flops),
        mbu=min(1.0, used.bytes_read * per_s / peaks.bandwidth_bytes_s),
        tokens_per_gpu_s=tokens * per_s / peaks.cards,
        prefix_hit_rate=window.prefix_hit_rate,
        host_hit_rate=window.host_hit_rate,
        requests=requests,
        rejected=cluster.rejected,
        preemptions=sum(each.scheduler.preemptions for each in cluster.simulated.values()),
        stable=stable,
        steady_state=window.steady,
        measured_s=window.length_s,
        replicas_simulated=len(cluster.replicas),
        card_busy={card: min(1.0, s / window.length_s) for card, s in used.card_s.items()},
        link_busy={link: min(1.0, s / window.length_s) for link, s in used.link_s.items()},
    )


def served_rate(cluster: SimulatedCluster, workload: Workload) -> float:
    """The steady requests a second of a cluster of one replica.

    Prompts prefilled and tokens decoded each give a rate. A short run's mix of the two is not quite
    the workload's, so each rate weighs as much as the time that its steps took.
    """
    window = _window(cluster, steady=True)
    (simulated,) = cluster.simulated.values()
    (steps, repeats), wasted = window.steps(simulated), window.sizes(simulated.wasted)
    prefill_tokens = steps.prefill_tokens @ repeats - wasted.prefill_tokens.sum()
    prefilled = prefill_tokens / (workload.input_tokens * (1 - window.prefix_hit_rate))
    decoded = _tokens(cluster, window)[0] / workload.output_tokens
    steps_s = sum(simulated.replica_class.cost.stages_s(steps)) * repeats
    prefill_share = np.average(steps.prefill_tokens / steps.tokens, weights=steps_s)
    return float(prefill_share * prefilled + (1 - prefill_share) * decoded) / window.length_s


def pooled_rate(cluster: SimulatedCluster, workload: Workload) -> float:
    """The whole fleet's steady requests a second."""
    window = _window(cluster, steady=True)
    tokens, _ = _tokens(cluster, window)
    return tokens / workload.output_tokens / window.length_s / cluster.share


def _window(cluster: SimulatedCluster, steady: bool) -> _Window:
    """The time to measure: from the end of the warm-up until load falls, or else the whole run."""
    records = cluster.records
    warm_s = records[int(WARM_UP_SHARE * len(records))].arrival_s
    if steady and (measured := [record for record in records if record.arrival_s > warm_s]):
        # Overloaded replicas stay full after the last arrival, until one's queue runs out.
        emptied_s = {record.route.replica: record.token_times_s[0] for record in records}
        end_s = max(records[-1].arrival_s, min(emptied_s.values()))
        return _Window(WARM_UP_SHARE * end_s, end_s, measured, True)
    return _Window(0.0, max(record.token_times_s[-1] for record in records), records, False)


def _tokens(cluster: SimulatedCluster, window: _Window) -> tuple[float, _Distribution]:
    """How many tokens fell in the window, with those decoded elsewhere, and their ITL."""
    records = [record for record in cluster.under_way + cluster.records if record.token_times_s]
    counts = np.array([len(record.token_times_s) for record in records])
    times_s = np.fromiter(chain.from_iterable(r.token_times_s for r in records), np.float64)
    inside = window.holds(times_s)
    follows = inside.copy()
    follows[np.cumsum(counts) - counts] = False
    decoders = [record.decoder or record.route.replica for record in records]
    gap_weights = np.repeat([cluster.weights[name] for name in decoders], counts)[follows]
    elsewhere = np.repeat([1 / cluster.kept[name] - 1 for name in decoders], counts)[follows]
    gaps = _Distribution(np.diff(times_s, prepend=0)[follows], gap_weights)
    return float(inside.sum() + elsewhere.sum()), gaps


def _tpot_s(times_s: Sequence[float]) -> float:
    return (times_s[-1] - times_s[0]) / max(1, len(times_s) - 1)


def _seen_tpot_s(record: RequestRecord, seen_s: Sequence[float]) -> float:
    """A request's TPOT, from those of its tokens that were seen.

    The first gap may hold a KV transfer, so it is spread over the whole answer, seen or not.
    """
    if record.produced or len(seen_s) < 3 or seen_s[0] != record.token_times_s[0]:
        return _tpot_s(seen_s)
    later_s = _tpot_s(seen_s[1:]) * (record.output_tokens - 2)
    return (seen_s[1] - seen_s[0] + later_s) / (record.output_tokens - 1)


def _tpots(records: Sequence[RequestRecord], window: _Window) -> dict[RequestRecord, float]:
    """The TPOT, within the window, of each request that has most of its tokens there.

    To count only whole requests would favour short ones. A very short run counts what it has.
    """
    inside = [(record, window.cut(record.token_times_s)) for record in records]
    for least_share in (0.5, 0):
        if tpots := {
            record: _seen_tpot_s(record, times_s)
            for record, times_s in inside
            if len(times_s) > max(1, least_share * record.output_tokens)
        }:
            return tpots
    return {r: _tpot_s(r.token_times_s) for r in records if len(r.token_times_s) > 1}


def _share_within(
    targets: Slo, window: _Window, tpots_s: dict[RequestRecord, float], weights: dict[str, float]
) -> float:
    """The share that met the targets, of the requests with a known TPOT or a single token."""
    records = [r for r in window.records if r in tpots_s or r.output_tokens == 1] or window.records
    met = [
        record.token_times_s[0] - record.arrival_s <= (targets.ttft_s or inf)
        and tpots_s.get(record, _tpot_s(record.token_times_s)) <= (targets.tpot_s or inf)
        for record in records
    ]
    return float(np.average(met, weights=[weights[record.route.replica] for record in records]))


def _any_queue_grew(records: Sequence[RequestRecord], window: _Window) -> bool:
    """Whether the fleet's queue grew, or one replica's, which may take all the long requests."""
    by_replica = defaultdict(list)
    for record in records:
        by_replica[record.route.replica].append(record)
    start_s, end_s = window.records[0].arrival_s, records[-1].arrival_s
    return any(_queue_grew(some, start_s, end_s) for some in (records, *by_replica.values()))


def _queue_grew(records: Sequence[RequestRecord], start_s: float, end_s: float) -> bool:
    """Whether it grew by more than chance: at full load it wanders by about the count's root."""

    def queued(at_s: float) -> int:
        return sum(record.arrival_s < at_s < record.token_times_s[0] for record in records)

    return queued(end_s) - queued(start_s) > 2 * sqrt(len(records))


class _Utilization:
    """FLOPs, bytes read and busy time of the window's steps, priced as one array a replica."""

    def __init__(self, cluster: SimulatedCluster, window: _Window) -> None:
        self.flops = self.bytes_read = 0.0
        self.card_s = {r.id: 0.0 for replica in cluster.replicas.values() for r in replica.ranks}
        self.link_s: dict[str, float] = defaultdict(float)
        for simulated in cluster.simulated.values():
            (steps, repeats), wasted = window.steps(simulated), window.sizes(simulated.wasted)
            cost, replica = simulated.replica_class.cost, simulated.replica
            times = 1 / cluster.kept[replica.name] if replica.role == "decode" else 1
            depth = replica.speculation.tokens if replica.speculation and steps.drafts.any() else 0
            stages_s = cost.stages_s(steps, depth)
            for stage, priced, step_s in zip(replica.stages, cost.stages, stages_s, strict=True):
                useful = np.sum(priced.flops(steps) * repeats) - np.sum(priced.flops(wasted))
                self.flops += times * float(useful)
                self.bytes_read += times * float(np.sum(priced.bytes_read(steps) * repeats))
                self.card_s |= {rank.id: float(np.sum(step_s * repeats)) for rank in stage.cards}
            for route, hop in zip(simulated.routes, cost.hops, strict=True):
                wire_bytes = float(steps.tokens @ repeats) * hop.wire_bytes_per_token
                for channel in route.channels:
                    crowded_bytes = wire_bytes * cluster.wires[channel].crowding
                    self.link_s[_link_name(channel)] += crowded_bytes / channel.bandwidth_bytes_s
        for channel, wire in cluster.wires.items():
            if wire.kv_sends:
                sent_s, busy_s = np.array(wire.kv_sends).T
                self.link_s[_link_name(channel)] += float(busy_s[window.holds(sent_s)].sum())


def _link_name(channel: NetworkChannel) -> str:
    (source_sort, source), (target_sort, target) = channel.source, channel.target
    if source_sort == "host":
        return f"{source} out"
    return f"{target} in" if target_sort == "host" else f"{source} to {target}"
