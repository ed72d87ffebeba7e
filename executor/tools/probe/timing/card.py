"""Times one card: the engine's steps, an accelerator's bandwidth and matmuls, and its links.

All of a host's cards are timed at once, as they would serve, so they share its memory channels and
its power. Matmuls run in the maker's library, which every engine uses.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.nn.functional import linear

from mixfleet.executor.model.devices import DTYPES, claim, cuda_capability, free_bytes, synchronize
from mixfleet.executor.tools.probe.findings import CardTimes
from mixfleet.executor.tools.probe.fit import trials_for
from mixfleet.executor.tools.probe.links import rounds
from mixfleet.executor.tools.probe.timing.job import TimingJob, TimingResult, activity_file
from mixfleet.executor.tools.probe.timing.pairs import time_pair
from mixfleet.executor.tools.probe.timing.steps import step_timers, write_checkpoints

_TIMING_S = 1.0  # long enough for the clocks to settle at the power limit
_BF16_CAPABILITY = (8, 0)  # below it, torch only emulates the format
_HOPELESS = 12  # times the usual trial. One such, in a format that the card emulates, is enough.


def stream_bytes_s(device: torch.device, most_bytes: int = 2**30, width: int = 8192) -> float:
    """Measure bandwidth: multiply a matrix far larger than any cache by one row, as in a decode."""
    rows = min(most_bytes, free_bytes(device) // 2) // (2 * width)
    weights = torch.randn(rows, width, dtype=torch.float16, device=device)
    row = weights[:1].clone()
    return weights.nbytes / _seconds(lambda: linear(row, weights), device)


def matmul_flops(device: torch.device, side: int = 4096) -> dict[str, float]:
    """Measure FLOP/s in each format, on random values: zeros draw less power, and so run faster."""
    emulated = (0, 0) < cuda_capability(device) < _BF16_CAPABILITY
    rates = {}
    for name in ("fp32", "fp16") if emulated else ("fp32", "fp16", "bf16"):
        matrix = torch.randn(side, side, dtype=DTYPES[name], device=device)
        rates[name] = 2 * side**3 / _seconds(lambda m=matrix: linear(m, m), device)  # type: ignore[misc]
    return rates


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time one call, averaged over a run of them that grows until it is long enough."""
    work()
    calls = 1
    while True:
        synchronize(device)
        start_s = perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        if (elapsed_s := perf_counter() - start_s) > _TIMING_S / 2:
            return elapsed_s / calls
        calls *= 2


@torch.inference_mode()
def time_card(job: TimingJob, folder: Path, index: int) -> TimingResult:
    """Run every timing on the job's card of this index, in step with the host's other cards."""
    ids = list(job.devices)
    device = claim(job.devices[ids[index]])
    store = FileStore(str(folder / "store"), len(ids))

    def doing(activity: str) -> None:
        activity_file(folder, index).write_text(activity, encoding="utf-8")

    def meet(name: str) -> None:
        store.set(f"{name} {index}", "")
        store.wait([f"{name} {other}" for other in range(len(ids))])

    doing("loading the trial models")
    if index == 0:
        write_checkpoints(folder)
    meet("written")
    timers = step_timers(trials_for(device.type), ids[index], str(device), folder)
    meet("loaded")
    doing("timing steps")
    steps_s = _medians(timers, job.seconds, lambda done: store.add("done", done) == len(ids))
    del timers
    times = CardTimes(steps_s)
    if device.type != "cpu":
        doing("timing matmuls")
        times = CardTimes(steps_s, stream_bytes_s(device), tuple(matmul_flops(device).items()))
    links = {}
    for number, pairs in enumerate(rounds(len(ids))):
        for pair in (pair for pair in pairs if index in pair):
            ends = {ids[end]: job.devices[ids[end]] for end in pair}
            if link := time_pair(ids[index], ends, folder / f"link-{pair[0]}-{pair[1]}", doing):
                links[pair[1]] = link
        doing("waiting for the other cards")
        meet(f"round {number}")
    return TimingResult(times, links)


def _medians(
    timers: list[Callable[[], float]], seconds: float, all_done: Callable[[int], bool]
) -> tuple[float, ...]:
    """Return each timer's median. Cards go on until all finish, so none is ever timed alone."""
    end_s = perf_counter() + seconds
    samples = [[timer()] for timer in timers]
    longest_s = _HOPELESS * median(first_s for (first_s,) in samples)

    def lap() -> None:
        for timer, own in zip(timers, samples, strict=True):
            if own[0] <= longest_s:
                own.append(timer())

    while perf_counter() < end_s:
        lap()
    finished = all_done(1)
    while not finished:
        lap()
        finished = all_done(0)
    return tuple(map(median, samples))
