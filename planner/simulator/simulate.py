"""Running a load against a plan, or against any replicas."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from math import inf, sqrt
from pathlib import Path
from random import Random
from statistics import median

from mixfleet.common.errors import InfeasibleError, InputError, suggestion
from mixfleet.common.threads import rare_collections
from mixfleet.common.units import parse_duration
from mixfleet.common.yaml import YamlNode
from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.losses import survivors
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.plan.schema import AnyPlan, model_plan
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.simulator.arrivals import (
    AllAtOnce,
    ClosedLoop,
    Load,
    Poisson,
    TraceReplay,
    arriving_at,
    draw_requests,
    draw_turns,
    draw_under_way,
    in_laps,
    load_at,
    page_tokens_for,
    poisson_times,
    replayed,
)
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.limits import LoadFlags, check_drawn, check_replayed
from mixfleet.planner.simulator.metrics import Simulation, measure
from mixfleet.planner.simulator.occupancy import decode_steps, most_running, running_at, servable
from mixfleet.planner.simulator.sampling import MAX_REPLICAS, FleetSample
from mixfleet.planner.workload.from_trace import trace_of, workload_from_trace, workload_of
from mixfleet.planner.workload.traces import TraceRequest
from mixfleet.planner.workload.workload import Slo, Workload

MAX_RUNNING = 1000  # requests, in the sample of a large fleet
# What a run of default length may cost, in units of one simulated token.
EFFORT = 1_000_000
_STEP_EFFORT, _STAGE_EFFORT, _DRAFT_EFFORT = 25, 3, 4
_MOST_EFFORTS, _FEWEST_TURNOVERS = 2, 0.65
_MAX_RUNS = 3
_FEWEST_REQUESTS, _MOST_REQUESTS = 200, 3000


def simulate(
    plan: AnyPlan | str | Path,
    *,
    model: str | None = None,
    without: Collection[str] | str = (),
    trace: str | Path | None = None,
    rate: float | None = None,
    clients: int | None = None,
    concurrency: int | None = None,
    requests: int | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    turns: int | None = None,
    think_time: float | str | None = None,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    seed: int = 0,
) -> Simulation:
    """Run load through a plan or a plan file: by default its own workload, at its own rate.

    A `trace` is replayed at its time stamps, rescaled if `rate` is given. With `clients`, or
    its other name `concurrency`, the load is closed-loop, and a trace gives only the lengths.
    `ttft` and `tpot` replace the plan's targets. Durations are seconds, or text with a unit.
    `model` names one of a plan's several, and the replicas on the hosts in `without` are down.
    """
    if clients is not None and concurrency is not None:
        raise InputError("Give clients or concurrency, not both: they are one setting.")
    clients = concurrency if clients is None else clients
    ttft_s, tpot_s = _seconds("--ttft", ttft), _seconds("--tpot", tpot)
    flags = LoadFlags(
        trace, rate, clients, requests, input_tokens, output_tokens, seed, turns, think_time
    )
    whole = load_plan(plan) if isinstance(plan, str | Path) else plan
    plan, lost = model_plan(whole, model), [without] if isinstance(without, str) else without
    for host in lost:
        if host not in (known := whole.fleet.hosts_by_name):
            raise InputError(f"The plan has no host '{host}'. {suggestion(host, known)}")
    if not (replicas := survivors(plan.replicas, lost)):
        raise InfeasibleError(
            f"No replica of {plan.served_name} is left without {', '.join(lost)}."
        )
    workload = flags.with_lengths(plan.workload)

    load: Poisson | ClosedLoop | TraceReplay
    if clients:
        if trace:
            workload = replace(workload_from_trace(trace), prefix_hit_rate=workload.prefix_hit_rate)
        load = ClosedLoop(workload, clients, requests)
    elif rows := flags.read_trace():
        load = TraceReplay(rows, rate, workload.prefix_hit_rate)
    elif rate:
        load = load_at(workload, rate, requests)
    else:  # the plan's rate counts only the requests that it can hold
        workload = servable(workload, *plan.replicas) or workload
        load = load_at(workload, plan.predicted.requests_per_s, requests)
    own = plan.targets
    targets = Slo(ttft_s or own.ttft_s, tpot_s or own.tpot_s, own.percentile)
    sample = FleetSample.of(plan, replicas)
    _check_size(sample, load)
    with rare_collections():
        return simulate_sample(sample, load, seed, targets)


def _check_size(sample: FleetSample, load: Poisson | ClosedLoop | TraceReplay) -> None:
    """Refuse a run that is too large. Requests that no replica holds cost nothing."""
    if isinstance(load, TraceReplay):
        longest = max(longest_request(replica.limits) for replica in sample.replicas)
        fitting = [r for r in load.trace.requests if r.input_tokens + r.output_tokens <= longest]
        check_replayed(fitting, "Keep the trace's first rows with --requests.")
        return
    workload = servable(load.workload, *sample.replicas) or Workload(0, 0)
    count, flags = float(load.requests or _FEWEST_REQUESTS), "--requests"
    if isinstance(load, ClosedLoop):
        count += load.clients * sample.share_of(sample_for(sample, load), "prefill")
        flags = "--clients or --requests"
    check_drawn(count, workload, f"Give fewer {flags}, or shorter lengths.")


def _seconds(flag: str, value: float | str | None) -> float | None:
    seconds = YamlNode(value, flag).parse(parse_duration) if isinstance(value, str) else value
    if seconds is not None and not 0 < seconds < inf:
        raise InputError(f"{flag} must be a number above zero, not {seconds}.")
    return seconds


def simulate_sample(sample: FleetSample, load: Load, seed: int, targets: Slo) -> Simulation:
    """Run a load against any replicas. The same arguments give the same result.

    Requests go only to replicas with a share above zero.
    """
    rng = Random(seed)
    if isinstance(load, TraceReplay):
        cluster = _replay(sample, load, rng)
    elif isinstance(load, AllAtOnce):
        workload, first = load.workload, load.clients or load.requests
        cluster = SimulatedCluster(sample, sample.replicas, workload.prefix_hit_rate, rng)
        requests = draw_requests(workload, load.requests, rng)
        cluster.run(requests[:first], requests[first:])
    else:
        cluster = run_until_settled(sample, load, rng)
    steady = isinstance(load, Poisson | ClosedLoop)
    open_loop = isinstance(load, Poisson | TraceReplay)
    return measure(cluster, targets, steady=steady, open_loop=open_loop)


def run_steady(
    sample: FleetSample,
    replicas: Sequence[Replica],
    running: dict[str, float],
    load: Poisson | ClosedLoop,
    rng: Random,
    effort: float = 1,
) -> SimulatedCluster:
    """Give the whole load to these replicas, with `running` requests already under way."""
    workload = load.workload
    page_tokens = page_tokens_for(workload.input_tokens) if workload.best_hit_rate else PAGE_TOKENS
    cluster = SimulatedCluster(sample, replicas, workload.prefix_hit_rate, rng, page_tokens)
    count = load.requests or round(
        _default_requests(workload, replicas, running, effort) / min(cluster.kept.values())
    )
    cluster.start_with_common_prefix(max(prompt for prompt, _ in workload.requests))
    related = _related_requests(cluster, load, sum(running[r.name] for r in replicas), rng)

    def draw(count: int) -> list[TraceRequest]:
        return list(islice(related, count)) if related else draw_requests(workload, count, rng)

    # Rounding the running total keeps it right when most replicas have less than one.
    totals = accumulate((running[replica.name] for replica in replicas), initial=0.0)
    for replica, (before, after) in zip(replicas, pairwise(map(round, totals)), strict=True):
        if after > before and (fitting := servable(workload, replica)):
            under_way = draw_under_way(fitting.requests, after - before, rng)
            cluster.start_under_way(replica.name, under_way)

    drain = count < _FEWEST_REQUESTS and not cluster.under_way  # else a drain measures nothing
    if isinstance(load, Poisson):
        times_s = poisson_times(count, load.rate, rng)
        cluster.run(arriving_at(draw(count), times_s), drain=drain)
    else:
        cluster.run(draw(max(0, load.clients - len(cluster.under_way))), draw(count), drain=drain)
    return cluster


def _related_requests(
    cluster: SimulatedCluster, load: Poisson | ClosedLoop, running: float, rng: Random
) -> Iterator[TraceRequest] | None:
    """The requests to come, if they share prefixes. Sessions' past turns fill the caches first."""
    workload = load.workload
    if workload.traffic and workload.reuses_prefixes:
        return in_laps(trace_of(workload.traffic, ""))
    if not (sessions := workload.sessions):
        return None
    caching = (replica for replica in cluster.replicas.values() if replica.role != "decode")
    cache_tokens = sum(max(r.limits.kv_tokens, r.host_kv_tokens) for r in caching)
    if isinstance(load, Poisson):
        past, coming = draw_turns(sessions, load.rate, running, cache_tokens, rng)
    else:
        past, coming = draw_turns(sessions, load.session_rate, load.clients, cache_tokens, rng)
    cluster.start_cached(past)
    return coming


def _replay(sample: FleetSample, load: TraceReplay, rng: Random) -> SimulatedCluster:
    """Replay a trace. With a rate, a large fleet's sample gets it all, at its share of that."""
    replicas: Sequence[Replica] = sample.replicas
    if load.rate:
        replicas = sample_for(sample, Poisson(workload_of(load.trace), load.rate))
        load = replace(load, rate=load.rate * sample.share_of(replicas))
    page_tokens = page_tokens_for(median(request.input_tokens for request in load.trace.requests))
    cluster = SimulatedCluster(sample, replicas, load.prefix_hit_rate, rng, page_tokens)
    cluster.run(replayed(load, rng))
    return cluster


def run_until_settled(
    sample: FleetSample, load: Poisson | ClosedLoop, rng: Random, effort: float = 1
) -> SimulatedCluster:
    """Run a steady load on a sample of the fleet, until the count of running requests settles.

    If a run ends with many more or fewer running than it began with, the next starts from there.
    """
    running = running_under(sample, load)
    replicas = _sample(sample, load.workload, running)
    if isinstance(load, Poisson):
        load = replace(load, rate=load.rate * sample.share_of(replicas))
    else:
        load = replace(load, clients=round(load.clients * sample.share_of(replicas, "prefill")))
    for _ in range(_MAX_RUNS):
        cluster = run_steady(sample, replicas, running, load, rng, effort)
        began, ended = len(cluster.under_way), cluster.running_at_last_arrival()
        if abs(ended.total() - began) <= began / 10 + 3 * sqrt(began + 1):
            break
        running = {replica.name: ended[replica.name] for replica in replicas}
    return cluster


def sample_for(sample: FleetSample, load: Poisson | ClosedLoop) -> Sequence[Replica]:
    """The replicas that are simulated under this load."""
    return _sample(sample, load.workload, running_under(sample, load))


def running_under(sample: FleetSample, load: Poisson | ClosedLoop) -> dict[str, float]:
    """About how many requests each replica will be decoding."""
    running: dict[str, float] = {}
    for replica_class in sample.classes:
        first = replica_class.replicas[0]
        share = sample.share_of(replica_class.replicas, "prefill") / len(replica_class.replicas)
        if not share or not (workload := servable(load.workload, first)):
            each = 0.0
        elif isinstance(load, Poisson):
            each = running_at(load.rate * share, replica_class, workload)
        else:
            each = min(load.clients * share, most_running(workload, replica_class))
        running |= {replica.name: each for replica in replica_class.replicas}
    return running


def _sample(
    sample: FleetSample, workload: Workload, running: dict[str, float]
) -> Sequence[Replica]:
    """All the replicas, or in a large and busy fleet the first few of each class."""
    total = sum(running.values())
    if len(sample.replicas) <= MAX_REPLICAS or not total:
        return sample.replicas
    part = min(MAX_RUNNING / total, EFFORT / _turnover_effort(workload, sample.replicas, running))
    return sample.choose(part) if part < 1 else sample.replicas


def _turnover_effort(
    workload: Workload, replicas: Sequence[Replica], running: dict[str, float]
) -> float:
    """What it costs to simulate as many requests as are running."""
    effort = 0.0
    for replica in replicas:
        decodes = running[replica.name] * (_DRAFT_EFFORT if replica.speculation else 1)
        steps = min(running[replica.name], replica.limits.microbatches)
        round_trip = decodes + steps * (_STEP_EFFORT + _STAGE_EFFORT * len(replica.stages))
        effort += decode_steps(workload, replica) * round_trip
    return effort


def _default_requests(
    workload: Workload, replicas: Sequence[Replica], running: dict[str, float], effort: float
) -> float:
    """How many requests the effort allows. At full effort, enough to replace all those running.

    Where thousands run at once, most of them will do.
    """
    total = sum(running[replica.name] for replica in replicas)
    each = _turnover_effort(workload, replicas, running) / (total or 1)
    each += 2 * workload.input_tokens / PAGE_TOKENS
    turnovers = min(
        0.25 + effort, max(_FEWEST_TURNOVERS, effort * _MOST_EFFORTS * EFFORT / each / (total or 1))
    )
    least = max(_FEWEST_REQUESTS * effort, total * turnovers)
    return max(least, effort * min(_MOST_REQUESTS, EFFORT / each))
