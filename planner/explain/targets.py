"""The nearest latency targets that a fleet can meet. Each is solved and simulated first."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from mixfleet.common.units import format_duration, parse_duration
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.solver.quick import quick_placement, quick_rate
from mixfleet.planner.solver.tables.shortfall import LONGEST_TARGET_S, least
from mixfleet.planner.workload.workload import Slo

log = logging.getLogger(__name__)

_AUTO_SLACK = 1.5  # times the least TPOT, at which a replica could run only one request at a time
_FIRST_REACH = 8  # times the target: most are missed by less, which saves solves
_MARGINS = (1.03, 1.15, 1.4, 2, 4, 16, 256)


def nearest_targets(options: PlanOptions, *, ttft: bool, tpot: bool) -> Slo | None:
    """Stretches these targets alike, until the solver finds a placement and simulation agrees."""
    options = replace(options, auto_tpot=True)  # so that a pin need not say what it misses
    for targets in _solvable_targets(options, ttft=ttft, tpot=tpot):
        eased = replace(options, targets=targets)
        if (placement := quick_placement(eased)) and Evaluator(eased).confirmed_rate(placement):
            return targets
    return None


def _solvable_targets(options: PlanOptions, *, ttft: bool, tpot: bool) -> Iterator[Slo]:
    """The least stretch of these targets that the solver can meet, with ever wider margins."""
    asked = options.targets

    def stretched(factor: float) -> Slo:
        longer = asked.scaled(factor if ttft else 1, factor if tpot else 1)
        return replace(longer, ttft_s=_as_printed(longer.ttft_s), tpot_s=_as_printed(longer.tpot_s))

    def works(factor: float) -> bool:
        return quick_rate(options, targets=stretched(factor)) > 0

    shortest_s = min(filter(None, [asked.ttft_s if ttft else None, asked.tpot_s if tpot else None]))
    most = max(LONGEST_TARGET_S / shortest_s, _FIRST_REACH)
    if factor := least(works, 1, _FIRST_REACH, 1.04) or least(works, _FIRST_REACH, most, 1.04):
        yield from (stretched(factor * margin) for margin in _MARGINS)


def with_slower_tpot(options: PlanOptions) -> Iterator[PlanOptions]:
    """The options to try in turn where `--tpot auto` is missed. The last has no target of ours.

    If no TPOT target would do, then it is the user's TTFT target that cannot be met.
    """
    log.info("Searching for the least TPOT")
    for least_tpot in islice(_solvable_targets(options, ttft=False, tpot=True), 0, None, 2):
        slower = least_tpot.scaled(1, _AUTO_SLACK)
        yield replace(options, targets=replace(slower, tpot_s=_as_printed(slower.tpot_s)))
    yield replace(options, targets=replace(options.targets, tpot_s=None), auto_tpot=False)


def _as_printed(seconds: float | None) -> float | None:
    return seconds and parse_duration(format_duration(seconds))


def targets_missed(options: PlanOptions, cause: str = "") -> str:
    """Says that no placement meets the targets, or gives the `cause`, and the nearest that work."""
    log.info("Searching for the nearest targets")
    asked = options.targets
    each_alone = [
        nearest_targets(options, ttft=True, tpot=False) if asked.ttft_s else None,
        nearest_targets(options, ttft=False, tpot=True) if asked.tpot_s else None,
    ]
    if not (found := list(filter(None, each_alone))) and asked.ttft_s and asked.tpot_s:
        found = list(filter(None, [nearest_targets(options, ttft=True, tpot=True)]))
    pinned = " that keeps the pins" if options.fleet.pins else ""
    lines = [cause or f"No placement on {options.fleet.name}{pinned} meets {_flags(asked)}."]
    if found:
        lines += ["The nearest targets that can be met:", *(f"  {_flags(each)}" for each in found)]
    if options.workload.has_bursts:
        lines.append(
            f"That is with the bursts of {options.workload.trace}, at any mean rate. If its time "
            "stamps are coarser than its real arrivals, use --arrivals poisson."
        )
    return "\n".join(lines)


def _flags(targets: Slo) -> str:
    given = {"ttft": targets.ttft_s, "tpot": targets.tpot_s}
    return " ".join(
        f"--{flag} {format_duration(seconds).replace(' ', '')}"
        for flag, seconds in given.items()
        if seconds
    )
