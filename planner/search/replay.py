"""Finds the highest mean rate at which a replay of some traffic meets its targets."""

from collections.abc import Callable, Sequence
from math import log

from mixfleet.planner.simulator.metrics import Simulation

_BRACKET = 1.2  # rates this near each other are interpolated between
_STEPS = (1.19, 1.19, 1.4, 2, 4, 8)  # the least factor from each probe to the next
_LONGEST_STEP = 3.0
_ELASTICITY = 0.6  # a burst's wait grows faster than the rate, so step by less than the miss


def target_ratios(run: Simulation) -> list[float]:
    """A run's TTFT, TPOT and queue growth, each over what is allowed. Above 1 is a miss."""
    targets = run.targets
    latencies = (
        (run.ttft_ms_at_percentile, targets.ttft_s),
        (run.tpot_ms_at_percentile, targets.tpot_s),
    )
    ratios = [max(ms / 1e3 / target_s, 1e-6) if target_s else 1.0 for ms, target_s in latencies]
    return [*ratios, 0.5 if run.stable else 2.0]


def highest_rate(
    ratios_at: Callable[[float], Sequence[float]], guess: float, ceiling: float
) -> float:
    """The rate, up to `ceiling`, at which the first of the `target_ratios` reaches 1; or zero.

    Bursts can put it anywhere below the ceiling, so the search starts from a guess.
    """
    probes: dict[float, Sequence[float]] = {}
    low = high = 0.0  # the nearest rates that were found to meet the targets, and to miss them

    def meets(rate: float) -> bool:
        nonlocal low, high
        probes[rate] = ratios_at(rate)
        met = max(probes[rate]) <= 1
        low, high = (rate, high) if met else (low, rate)
        return met

    rate = min(guess, ceiling)
    for least in _STEPS:
        met = meets(rate)
        if (low and high) or low == ceiling:
            break
        ttft = probes[rate][0]
        step = max(least, min((1 / ttft if met else ttft) ** _ELASTICITY, _LONGEST_STEP))
        rate = min(rate * step, ceiling) if met else rate / step
    if not (low and high):
        return low
    while high > _BRACKET * low:
        meets((low * high) ** 0.5)
    pairs = zip(probes[low], probes[high], strict=True)
    part = min(log(below) / log(below / above) for below, above in pairs if above > 1)
    return low + (high - low) * part
