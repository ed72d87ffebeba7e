"""Finds the rate that replicas hold in simulation, and the figures that a plan prints for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf, log
from random import Random

import numpy as np

from mixfleet.common.errors import InfeasibleError
from mixfleet.planner.cost.queueing import kingman_load
from mixfleet.planner.plan.placement import Limits, Replica
from mixfleet.planner.plan.schema import Predicted
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.search.replay import highest_rate, target_ratios
from mixfleet.planner.simulator.arrivals import ClosedLoop, Poisson, load_at
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.metrics import (
    Latencies,
    Simulation,
    as_predicted,
    pooled_rate,
    served_rate,
)
from mixfleet.planner.simulator.occupancy import most_running, servable, served_share
from mixfleet.planner.simulator.sampling import FleetSample, ReplicaClass
from mixfleet.planner.simulator.simulate import (
    run_steady,
    run_until_settled,
    running_under,
    sample_for,
    simulate_sample,
)
from mixfleet.planner.workload.traffic import FEWEST_REPLAYED
from mixfleet.planner.workload.workload import Slo, Workload

# A percentile of a short run hangs on a few requests. So the tail is read at these multiples of
# the share that may miss, and averaged: a little further out, since short runs read it low.
_TAIL = np.geomspace(0.35, 2, 16)
_WORST = 4.0  # times the target; those that miss by more say nothing further
_FALLS = (0.87, 0.8, 0.7, 0.5, 0.3, 0.2)  # of the rate, after each probe that misses
_NARROW = 1.3  # rates this near each other can be interpolated between
_MIN_ROUND_TRIPS = 100
_FEWEST_POOLED = 300  # requests, where replicas run together
_SESSION_RUNS, _SESSION_SEEDS = 3, 3
_OVERLOAD = 1.15  # of a guessed rate
LOAD_FACTOR = 0.93  # of the most that could be held: headroom, so that another seed agrees
_PROBE_EFFORT = 0.5  # of a default run's
_WELL_CLEAR = 0.7  # of a target
_PROBE_SEED = 2**32  # none that a user is likely to check the plan with
_STEPS_DOWN = (0.97, 0.94, 0.88, 0.8, 0.7, 0.5)  # of the rate, after each full run that misses
_SLOW_TO_SHOW = 0.8  # of capacity: below this load, a short run sees the queues for itself
_WAITING_SHARE = 0.7  # of the TTFT target, to queue in; with more, small fleets miss on some seeds
_BURST_DISCOUNT = 2.0  # about the saturated rate, over that at which bursts meet a TTFT target
_MOST_HITS, _FEW_HITS = 0.99, 0.02  # of the prompt tokens


def slo_ratio(cluster: SimulatedCluster, targets: Slo) -> float:
    """How near a run comes to its targets: the greater of each tail latency over its target."""
    latencies = Latencies(cluster, steady=True)
    percentiles = np.clip(100 - (100 - targets.percentile) * _TAIL, 0, 100)
    return max(
        float(np.clip(spread.at(percentiles) / target_s, 1e-6, _WORST).mean())
        for spread, target_s in ((latencies.ttft, targets.ttft_s), (latencies.tpot, targets.tpot_s))
        if target_s
    )


def rate_at_slo(slo_ratio_at: Callable[[float], float], ceiling: float) -> float:
    """The rate, up to `ceiling`, at which the SLO ratio is 1; zero if it is always over 1.

    Probes are slow, so it starts from the top: most placements need only that one.
    """
    high, high_ratio = ceiling, slo_ratio_at(ceiling)
    if high_ratio <= 1:
        return ceiling
    for fall in _FALLS:
        low = high * fall
        if (low_ratio := slo_ratio_at(low)) <= 1:
            break
        high, high_ratio = low, low_ratio
    else:
        return 0.0
    while high > _NARROW * low:
        middle = (low * high) ** 0.5
        if (middle_ratio := slo_ratio_at(middle)) <= 1:
            low, low_ratio = middle, middle_ratio
        else:
            high, high_ratio = middle, middle_ratio
    return low + (high - low) * log(low_ratio) / log(low_ratio / high_ratio)


def saturate(
    layout: FleetSample, workload: Workload, guess: float
) -> tuple[float, dict[str, float]]:
    """The rate served when there is always a queue, and shares that fill replicas together."""
    if workload.sessions:
        return _session_rate(layout, workload, guess), layout.shares
    if layout.is_split:
        return _split_rate(layout, workload, guess), layout.shares
    rates = saturated_rates(layout, workload)
    total = sum(rates.values())
    limits = list(_long_request_limits(layout, workload))
    if limits:  # the given shares know which requests each replica is for
        return min(total, *limits), layout.shares
    return total, {name: rate / total for name, rate in rates.items()}


def saturated_rates(layout: FleetSample, workload: Workload, seed: int = 0) -> dict[str, float]:
    """Each replica's rate with a queue. One of each kind runs, with its share of the links."""
    rates = {kind: _saturated_rate(layout, kind, workload, Random(seed)) for kind in layout.classes}
    return {replica.name: rates[layout.class_of[replica.name]] for replica in layout.replicas}


def _long_request_limits(layout: FleetSample, workload: Workload) -> Iterator[float]:
    """For each context limit, the fleet's rate at which longer requests fill their replicas."""
    for limit in sorted({longest_request(replica.limits) for replica in layout.replicas}):
        if longer := workload.between(limit, inf):
            rates = saturated_rates(layout, longer)
            yield sum(rates.values()) * len(workload.requests) / len(longer.requests)


def _saturated_rate(layout: FleetSample, kind: ReplicaClass, whole: Workload, rng: Random) -> float:
    replica = kind.replicas[0]
    if not (workload := servable(whole, replica)):
        return 0.0
    running = most_running(workload, kind)
    clients = min(replica.limits.max_sequences, 2 * running)
    clients += 2 * _prefilling(workload, replica.limits) + 4
    load = ClosedLoop(workload, clients, _requests(workload, running))
    return served_rate(run_steady(layout, [replica], {replica.name: running}, load, rng), workload)


def _split_rate(layout: FleetSample, workload: Workload, guess: float) -> float:
    """The saturated rate of split phases. They hold each other up, so they run together."""
    offered = Poisson(workload, guess * _OVERLOAD)
    sample, running = sample_for(layout, offered), running_under(layout, offered)
    under_way = round(sum(running[replica.name] for replica in sample))
    queued = sum(2 * _prefilling(workload, r.limits) + 4 for r in sample if r.role != "decode")
    clients = round(_OVERLOAD * under_way) + queued
    requests = max(_FEWEST_POOLED, under_way) / min(layout.kept(sample).values())
    load = ClosedLoop(workload, clients, round(requests))
    return pooled_rate(run_steady(layout, sample, running, load, Random(0)), workload)


def _session_rate(layout: FleetSample, workload: Workload, guess: float) -> float:
    """The saturated rate of sessions. They stay on their replicas, so all those run together.

    At a higher rate more sessions are open, and fewer stay cached. A rate is held if the full
    replicas serve that much with its sessions open.
    """
    sample = sample_for(layout, Poisson(workload, guess))
    running = dict.fromkeys((replica.name for replica in sample), 0.0)
    for replica in sample:
        if replica.role != "prefill" and (fitting := servable(workload, replica)):
            running[replica.name] = most_running(fitting, layout.class_of[replica.name])
    under_way = round(sum(running.values()))
    queued = sum(_prefilling(workload, r.limits) + 2 for r in sample if r.role != "decode")
    requests = round(max(_FEWEST_POOLED, 2 * under_way) / min(layout.kept(sample).values()))
    held, assumed = 0.0, guess * _OVERLOAD
    for _ in range(_SESSION_RUNS):
        load = ClosedLoop(workload, under_way + queued, requests, assumed * layout.share_of(sample))
        served = pooled_rate(run_steady(layout, sample, running, load, Random(0)), workload)
        held = max(held, min(served, assumed))
        if served <= assumed <= served * _NARROW:
            break
        assumed = served * _OVERLOAD if served > assumed else (served * assumed) ** 0.5
    return held


def _prefilling(workload: Workload, limits: Limits) -> int:
    prompts = limits.microbatches * limits.max_batch_tokens / workload.prefill_tokens
    return min(limits.max_sequences, ceil(prompts))


def _requests(workload: Workload, running: int) -> int:
    """How many requests to simulate. Those of one length are alike; varied ones need more."""
    round_trips = round(_MIN_ROUND_TRIPS * running / workload.output_tokens)
    return max(round_trips, max(120, running) if workload.lengths else 8)


@dataclass(frozen=True)
class Prediction:
    predicted: Predicted
    replicas: tuple[Replica, ...]  # with the shares that were simulated
    simulation: Simulation  # the run at `predicted.requests_per_s`


class CapacitySearch:
    """Finds the rate that a layout holds, leaving out requests that no replica has room for.

    `guess` is a rate that it may hold. With `keep_shares`, the replicas' shares stay as given.
    """

    def __init__(
        self,
        layout: FleetSample,
        workload: Workload,
        targets: Slo,
        guess: float,
        *,
        keep_shares: bool = False,
    ) -> None:
        if not (fitting := servable(workload, *layout.replicas)):
            raise InfeasibleError("Every request is longer than any replica can hold.")
        self._given, self._workload, self._targets, self._guess = layout, fitting, targets, guess
        # Under targets the given shares stay: they know which replicas must be spared.
        self._keep_shares = keep_shares or targets.given
        self._worst_ratio = 0.0

    @cached_property
    def _saturation(self) -> tuple[float, dict[str, float]]:
        return saturate(self._given, self._workload, self._guess)

    @property
    def capacity(self) -> float:
        """The rate that it serves when there is always a queue."""
        return self._saturation[0]

    @cached_property
    def layout(self) -> FleetSample:
        return self._given if self._keep_shares else self._given.with_shares(self._saturation[1])

    @cached_property
    def estimate(self) -> float:
        """The requests a second that it holds, from short runs; 0 if no rate meets the targets."""
        if not self._targets.given:
            return LOAD_FACTOR * self.capacity
        return LOAD_FACTOR * rate_at_slo(self._slo_ratio, self._ceiling())

    def confirmed(self, rate: float) -> Prediction | None:
        """A full run at this rate, or as far below as it must be to be stable and on target."""
        for fall in _STEPS_DOWN if rate else ():
            prediction = self.at(rate)
            run = prediction.simulation
            if run.stable and run.targets_met is not False and self._other_seeds_agree(run, rate):
                return prediction
            rate *= fall
            if not run.stable:
                rate = min(rate, LOAD_FACTOR * run.requests_per_s)
        return None

    def at(self, rate: float, run: Simulation | None = None) -> Prediction:
        """The figures at this rate, from a full run: the one given, if it was already made."""
        layout, run = self.layout, run or self._run(rate)
        tokens_per_s = rate * self._served_share * self._workload.output_tokens
        # With stable queues, what is offered is served. The run's own count has sampling noise.
        predicted = replace(
            as_predicted(run),
            requests_per_s=rate,
            output_tokens_per_s=tokens_per_s,
            tokens_per_gpu_s=tokens_per_s / len(layout.fleet.cards),
        )
        replicas = tuple(replace(r, share=layout.shares.get(r.name, 0.0)) for r in layout.given)
        return Prediction(predicted, replicas, run)

    def passes_at(self, rate: float) -> bool:
        """Whether one run at this rate is stable and on target, with no headroom."""
        return max(target_ratios(self._run(rate))) <= 1

    def may_hold(self, rate: float) -> bool:
        """Whether its estimate could reach this rate, by one run on a seed of its own."""
        if not (self.may_serve(rate) and self._targets.given):
            return self.may_serve(rate)
        return self._slo_ratio(rate / LOAD_FACTOR, _PROBE_SEED + 1) <= 1

    def may_serve(self, rate: float) -> bool:
        """Whether its estimate could reach this rate, if the targets did not hold it back."""
        return LOAD_FACTOR * self._ceiling() >= rate

    @property
    def far_within_targets(self) -> bool:
        """Whether every run so far has kept well clear of the targets."""
        return self._worst_ratio < _WELL_CLEAR

    @property
    def _served_share(self) -> float:
        """The part of the rate that some replica has room for."""
        return 1.0

    def _run(self, rate: float) -> Simulation:
        return simulate_sample(self.layout, load_at(self._workload, rate), 0, self._targets)

    def _other_seeds_agree(self, run: Simulation, rate: float) -> bool:
        """Whether TTFT has room to spare on other seeds too, where it differs much among them.

        It does with sessions. Their number wanders slowly, so one run sees few of its peaks.
        """
        if not (self._workload.sessions and self._targets.ttft_s):
            return True
        load, ttfts = load_at(self._workload, rate), [target_ratios(run)[0]]
        for seed in range(_PROBE_SEED, _PROBE_SEED + _SESSION_SEEDS):
            if not _WELL_CLEAR < max(ttfts) <= LOAD_FACTOR:
                break
            ttfts.append(target_ratios(simulate_sample(self.layout, load, seed, self._targets))[0])
        return max(ttfts) <= LOAD_FACTOR

    def _ceiling(self) -> float:
        """The highest rate to try, from queueing theory with the simulated replicas as one server.

        Near capacity, a queue builds more slowly than a short run shows.
        """
        if (ttft_s := self._targets.ttft_s) is None:
            return self.capacity
        sample = sample_for(self.layout, Poisson(self._workload, self._guess))
        served = self.capacity * self.layout.share_of(sample) * ttft_s * _WAITING_SHARE
        work = np.sum(self._workload.requests, axis=1)
        variability = 1 + float(work.var() / work.mean() ** 2)
        load: float = kingman_load(served, variability, self._targets.percentile)
        return self.capacity * max(load, _SLOW_TO_SHOW)

    def _slo_ratio(self, rate: float, seed: int = _PROBE_SEED) -> float:
        load = Poisson(self._workload, rate)
        run = run_until_settled(self.layout, load, Random(seed), _PROBE_EFFORT)
        self._worst_ratio = max(self._worst_ratio, ratio := slo_ratio(run, self._targets))
        return ratio


class ReplaySearch(CapacitySearch):
    """Finds the mean rate at which a layout holds a replay of the workload's own traffic.

    As in `simulate --trace`, the rate counts every request, even one that is too long to serve.
    """

    def __init__(
        self,
        layout: FleetSample,
        workload: Workload,
        targets: Slo,
        guess: float,
        *,
        keep_shares: bool = False,
    ) -> None:
        assert workload.traffic
        self._traffic = workload.traffic
        # A replay ends before a slight overload shows, so the saturated rate is its ceiling. That
        # is first taken with every shared prefix cached, until a replay finds out how many are.
        hopeful = _with_common_prefix(workload, workload.best_hit_rate)
        steady_guess = guess * _BURST_DISCOUNT if targets.ttft_s else guess
        # The solver's shares know how much each replica can cache.
        keep_shares = keep_shares or workload.reuses_prefixes
        super().__init__(layout, hopeful, targets, steady_guess, keep_shares=keep_shares)
        self._replayed = workload
        self._first_probe, self._worst_ratio = guess, inf  # a replay is run up to its targets
        self._runs: dict[float, Simulation] = {}

    @cached_property
    def estimate(self) -> float:
        few = len(self._traffic) < FEWEST_REPLAYED
        most = super().estimate / LOAD_FACTOR if few else self.capacity
        if not most:
            return 0.0
        peak = self._served_share * max(self._traffic.intensity, 1)  # over the mean rate
        first = next(iter(self._runs), self._first_probe)
        rate = highest_rate(lambda at: target_ratios(self._run(at)), first, most / peak)
        hit_rate = self._runs[min(self._runs, key=lambda at: abs(at - rate))].prefix_hit_rate
        if rate and hit_rate < self._workload.prefix_hit_rate - _FEW_HITS:
            achieved = _with_common_prefix(self._workload, hit_rate)
            rate = min(rate, saturate(self.layout, achieved, rate * peak)[0] / peak)
        return LOAD_FACTOR * rate

    def may_hold(self, rate: float) -> bool:
        return self.passes_at(rate / LOAD_FACTOR)

    def _run(self, rate: float) -> Simulation:
        if rate not in self._runs:
            load = load_at(self._replayed, rate)
            self._runs[rate] = simulate_sample(self.layout, load, 0, self._targets)
        return self._runs[rate]

    @cached_property
    def _served_share(self) -> float:
        return served_share(self._traffic, self.layout.replicas)


def _with_common_prefix(workload: Workload, hit_rate: float) -> Workload:
    """The workload's lengths, with one prefix in place of those that its traffic shares."""
    return replace(workload, traffic=None, prefix_hit_rate=min(hit_rate, _MOST_HITS))
