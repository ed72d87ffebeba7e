"""Sends a load to an endpoint, measures it, and simulates the same load on its plan."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from time import perf_counter

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mixfleet.api.bench.answers import TimedAnswer
from mixfleet.api.bench.endpoint import Endpoint, connect, planned_models
from mixfleet.api.bench.load import BenchFlags, BenchLoad, make_load
from mixfleet.common.errors import InputError
from mixfleet.planner.cost.stage import Peaks, peaks_of
from mixfleet.planner.plan.schema import Plan, Predicted
from mixfleet.planner.simulator.arrivals import AllAtOnce, TraceReplay, arriving_at
from mixfleet.planner.simulator.metrics import Simulation
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.from_trace import workload_of
from mixfleet.planner.workload.traces import Trace


@dataclass(frozen=True)
class BenchFigures:
    """The figures of the requests that succeeded, defined as the simulator's are.

    A figure is None where nothing gives it.
    """

    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms_p50: float | None
    ttft_ms_p99: float | None
    tpot_ms_p50: float | None
    tpot_ms_p99: float | None
    itl_ms_p50: float | None
    itl_ms_p99: float | None
    mfu: float | None
    tokens_per_gpu_s: float | None
    input_tokens_mean: float | None  # as the endpoint counts them
    output_tokens_mean: float | None
    prefix_hit_rate: float | None
    requests: int  # with those that failed
    failed: int
    errors: dict[str, int]  # how many failed for each cause, the commonest first
    measured_s: float


def measure(
    answers: Sequence[TimedAnswer],
    measured_s: float,
    peaks: Peaks | None = None,
    useful_flops: float | None = None,
) -> BenchFigures:
    good = [answer for answer in answers if not answer.error]
    streams = [answer.token_times_s for answer in good]
    ttft_s = [answer.token_times_s[0] - answer.sent_s for answer in good]
    tpot_s = [(times[-1] - times[0]) / (len(times) - 1) for times in streams if len(times) > 1]
    itl_s = [later - earlier for times in streams for earlier, later in pairwise(times)]
    inputs = [answer.input_tokens for answer in good if answer.input_tokens]
    tokens_per_s = sum(map(len, streams)) / measured_s
    return BenchFigures(
        requests_per_s=len(good) / measured_s,
        output_tokens_per_s=tokens_per_s,
        ttft_ms_p50=_ms_at(ttft_s, 50),
        ttft_ms_p99=_ms_at(ttft_s, 99),
        tpot_ms_p50=_ms_at(tpot_s, 50),
        tpot_ms_p99=_ms_at(tpot_s, 99),
        itl_ms_p50=_ms_at(itl_s, 50),
        itl_ms_p99=_ms_at(itl_s, 99),
        mfu=min(1.0, useful_flops / measured_s / peaks.flops) if peaks and useful_flops else None,
        tokens_per_gpu_s=tokens_per_s / peaks.cards if peaks else None,
        input_tokens_mean=fmean(inputs) if inputs else None,
        output_tokens_mean=fmean(map(len, streams)) if streams else None,
        prefix_hit_rate=sum(a.cached_tokens for a in good) / sum(inputs) if inputs else None,
        requests=len(answers),
        failed=len(answers) - len(good),
        errors=dict(Counter(answer.error for answer in answers if answer.error).most_common()),
        measured_s=measured_s,
    )


def _ms_at(seconds: Sequence[float], percentile: float) -> float | None:
    if not seconds:
        return None
    return 1e3 * float(np.percentile(seconds, percentile, method="inverted_cdf"))


@dataclass(frozen=True)
class Bench:
    """The result of a run: what was measured, beside what was predicted."""

    url: str
    model: str
    load: BenchLoad
    measured: BenchFigures
    late_s: float  # the furthest that sending fell behind the load's clock
    predicted: Simulation | None  # the same requests, from first to last
    planned: Predicted | None  # in steady state, if the load is the plan's own
    plan: Plan | None = None  # that the endpoint serves
    seed: int = 0

    @property
    def speculates(self) -> bool:
        return bool(self.plan and any(replica.speculation for replica in self.plan.replicas))


async def bench_all(
    url: str, api_key: str | None, model: str | None, flags: BenchFlags
) -> list[Bench]:
    """Load the model that is named, or else all of the endpoint's plan at once."""
    names = [] if model else await planned_models(url, api_key)
    if len(names) < 2:
        return [await bench(url, api_key, model, flags)]
    if not flags.leave_the_load_to_the_plan:
        raise InputError(f"That load is for one model: give --model, one of {', '.join(names)}.")
    runs = (bench(url, api_key, name, flags, quiet=bool(at)) for at, name in enumerate(names))
    return await asyncio.gather(*runs)


async def bench(
    url: str, api_key: str | None, model: str | None, flags: BenchFlags, *, quiet: bool = False
) -> Bench:
    """Load one model. A terminal shows only one progress bar, so any others must be `quiet`."""
    async with connect(url, api_key, model) as endpoint:
        plan = endpoint.plan
        load = make_load(flags, plan)
        before = await endpoint.useful_flops() if plan else None
        with _progress_bar(len(load.requests), quiet=quiet) as on_answer:
            start_s = perf_counter()
            answers = await send(endpoint, load, on_answer)
            end_s = perf_counter()
        after = await endpoint.useful_flops() if plan else None

    flops = None if before is None or after is None else after - before
    peaks = peaks_of(plan.fleet, plan.replicas) if plan else None
    measured = measure(answers, end_s - start_s, peaks, flops)
    sent_s = [answer.sent_s - start_s for answer in answers]
    lags_s = [at_s - r.arrival_s for at_s, r in zip(sent_s, load.requests, strict=True)]
    return Bench(
        url=endpoint.url,
        model=endpoint.model,
        load=load,
        measured=measured,
        late_s=0.0 if load.clients else max(lags_s[:: load.turns]),
        predicted=_simulate(plan, load, sent_s) if plan and measured.requests_per_s else None,
        planned=plan.predicted if plan and flags.leave_the_load_to_the_plan else None,
        plan=plan,
        seed=flags.seed,
    )


async def send(
    endpoint: Endpoint, load: BenchLoad, on_answer: Callable[[TimedAnswer], None]
) -> list[TimedAnswer]:
    """Send the whole load, and return the answers in the order of its requests."""
    prompts = endpoint.prompts(load.prefix_hit_rate)
    unsent = iter(range(0, len(load.requests), load.turns))  # the first turn of each session
    answers: dict[int, TimedAnswer] = {}

    async def converse(first: int) -> None:
        for index in range(first, first + load.turns):
            if index > first:
                await asyncio.sleep(load.think_times_s[index])
            request = load.requests[index]
            answers[index] = await endpoint.ask(prompts.of(request), request.output_tokens)
            on_answer(answers[index])

    async def client() -> None:
        for first in unsent:
            await converse(first)

    start_s = perf_counter()
    async with asyncio.TaskGroup() as tasks:
        if load.clients:
            for _ in range(min(load.clients, len(load.requests))):
                tasks.create_task(client())
        else:
            for first in unsent:
                await asyncio.sleep(start_s + load.requests[first].arrival_s - perf_counter())
                tasks.create_task(converse(first))
    return [answers[index] for index in sorted(answers)]


def _simulate(plan: Plan, load: BenchLoad, sent_s: Sequence[float] = ()) -> Simulation:
    """Simulate the same requests. The turns of sessions come when they really were sent.

    A run starts idle and ends drained, so the plan's steady-state figures are not its match.
    """
    trace = Trace("bench", load.requests, timed=True)
    same: AllAtOnce | TraceReplay = TraceReplay(trace, None, load.prefix_hit_rate)
    if load.turns > 1:
        as_sent = sorted(arriving_at(load.requests, sent_s), key=lambda turn: turn.arrival_s)
        same = TraceReplay(replace(trace, requests=tuple(as_sent)))
    elif load.clients:
        workload = replace(workload_of(trace), prefix_hit_rate=load.prefix_hit_rate)
        same = AllAtOnce(workload, len(load.requests), load.clients)
    return simulate_sample(FleetSample.of(plan), same, 0, plan.targets)


@contextmanager
def _progress_bar(requests: int, *, quiet: bool) -> Iterator[Callable[[TimedAnswer], None]]:
    columns = ("Requests", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, "{task.description}", console=console, disable=quiet) as progress:
        bar, failed = progress.add_task("", total=requests), 0

        def on_answer(answer: TimedAnswer) -> None:
            nonlocal failed
            if answer.error:
                failed += 1
            progress.update(bar, advance=1, description=f"{failed:,} failed" if failed else "")

        yield on_answer
