"""When there is no plan: why not, and the nearest request that has one.

Every remedy is solved before it is offered.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil
from typing import Any

from mixfleet.common.errors import InfeasibleError
from mixfleet.common.units import format_duration
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.what_if import host_kinds, with_more_hosts, with_whole_pins
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.solver.column_generation import INFEASIBLE, Effort
from mixfleet.planner.solver.master import MAX_NODES, Status
from mixfleet.planner.solver.shortfall import fleet_shortfall
from mixfleet.planner.solver.solver import ROLES, Solver, SolverResult
from mixfleet.planner.workload.workload import Slo

_MOST_HOSTS = 64
_MOST_STRETCH = 4096.0
_MARGINS = (1.04, 1.15, 1.4, 2.0, 4.0)
_NO_ROOM_TO_SPLIT = (
    "Split phases need room for two replicas, one to prefill and one to decode, and this "
    "fleet has it for one. Use --disaggregate auto, and pin no replica to a single phase."
)


def refusal(options: PlanOptions, status: Status) -> InfeasibleError:
    """Says why no placement holds any rate at all, after a search that ended with `status`."""
    untimed = replace(options, targets=Slo(), latency_s=float("inf"))
    together = replace(untimed, disaggregate="never", fleet=with_whole_pins(options.fleet))
    if status is not Status.NODE_LIMIT:
        if (status := _quick(together).status) is Status.INFEASIBLE:
            return InfeasibleError(_does_not_fit(together))
        if status.found and (status := _quick(untimed).status) is Status.INFEASIBLE:
            return InfeasibleError(_NO_ROOM_TO_SPLIT)
        if status.found:
            return InfeasibleError(_targets_missed(options))
    return InfeasibleError(
        f"The solver stopped at its limit of {MAX_NODES} branch-and-bound nodes before it found a "
        f"placement on {options.fleet.name}. One may still exist: pin a replica, or plan for fewer "
        "kinds of host."
    )


def out_of_reach(options: PlanOptions, most: float) -> InfeasibleError:
    held = f"The whole fleet holds about {most:.3g} requests/s"
    return InfeasibleError(f"{held}, and {options.rate:g} were asked for.")


def quick_rate(options: PlanOptions, **changes: Any) -> float:
    """The requests a second that a quick search finds, with these options changed."""
    return _quick(replace(options, **changes)).rate


def _quick(options: PlanOptions) -> SolverResult:
    try:
        return Solver(options).solve(ROLES[options.disaggregate], Effort.QUICK)
    except InfeasibleError:  # a pin
        return SolverResult(INFEASIBLE)


def least(works: Callable[[float], bool], low: float, high: float, ratio: float) -> float | None:
    """The least value from `low` to `high` that works, to within `ratio`."""
    if not works(high):
        return None
    while high > low * ratio:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if works(middle) else (middle, high)
    return high


def _does_not_fit(options: PlanOptions) -> str:
    tables = Solver(options).tables()
    short = fleet_shortfall(min(tables, key=lambda t: (not t.stages, bool(t.config.speculation))))
    lines = [f"{options.model.source} does not fit on {options.fleet.name}: {short}."]
    if remedies := list(_memory_remedies(options)):
        lines += ["Any one of these would make it fit:", *(f"  {remedy}" for remedy in remedies)]
    return "\n".join(lines)


def _memory_remedies(options: PlanOptions) -> Iterator[str]:
    if options.max_weight_share < 1 and quick_rate(options, max_weight_share=1.0):
        yield "no --max-weight-share"
    uniform = capabilities_of(options.engine).uniform_layout
    if uniform and quick_rate(options, engine=load_engine("native")):
        yield "--engine native, which allows uneven stages and shards"

    def fits_shortened(factor: float) -> bool:
        return quick_rate(options, max_context=ceil(options.max_context / factor)) > 0

    most_factor = options.max_context / options.workload.longest
    if most_factor > 1 and (factor := least(fits_shortened, 1, most_factor, 1.05)):
        yield f"--max-context {ceil(options.max_context / factor)}"
    if "fp8" not in options.kv and quick_rate(options, kv=("fp8",)):
        yield "--kv fp8"
    if not options.model.architecture.quantization:
        for weights in (None, "int8", "int4"):
            if weights not in options.weights and quick_rate(options, weights=(weights,)):
                yield f"--weights {weights}" if weights else "no --weights"
                break
    hosts = host_kinds(options.fleet)
    label, host = max(hosts.items(), key=lambda kind: sum(c.free_bytes for c in kind[1].cards))

    def enough(count: float) -> bool:
        return quick_rate(options, fleet=with_more_hosts(options.fleet, host, int(count))) > 0

    if count := least(enough, 1, _MOST_HOSTS, 1.02):
        yield f"{int(count)} more {'hosts' if count >= 2 else 'host'} with {label}"


def _targets_missed(options: PlanOptions) -> str:
    asked = options.targets

    def nearest(ttft: bool, tpot: bool) -> str | None:
        """Stretches these targets until the solver finds a placement and the simulator agrees."""

        def stretched(targets: Slo, factor: float) -> Slo:
            return targets.scaled(factor if ttft else 1, factor if tpot else 1)

        def works(factor: float) -> bool:
            return quick_rate(options, targets=stretched(asked, factor)) > 0

        factor = least(works, 1, _MOST_STRETCH, 1.04)
        for margin in _MARGINS if factor else ():
            eased = replace(options, targets=stretched(asked, (factor or 1) * margin))
            if (placement := _quick(eased)) and Evaluator(eased).held_rate(placement):
                return _flags(stretched(eased.targets, 1.01))  # for rounding
        return None

    flags = [asked.ttft_s and nearest(True, False), asked.tpot_s and nearest(False, True)]
    if not any(flags) and asked.ttft_s and asked.tpot_s:
        flags = [nearest(True, True)]
    lines = [f"No placement on {options.fleet.name} meets {_flags(asked)}."]
    if any(flags):
        lines += ["The nearest targets that can be met:", *(f"  {each}" for each in flags if each)]
    return "\n".join(lines)


def _flags(targets: Slo) -> str:
    given = {"ttft": targets.ttft_s, "tpot": targets.tpot_s}
    return " ".join(
        f"--{flag} {format_duration(seconds).replace(' ', '')}"
        for flag, seconds in given.items()
        if seconds
    )
