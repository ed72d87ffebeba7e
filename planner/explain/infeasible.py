"""When there is no plan: why not, and the nearest request that has one.

Every remedy is solved before it is offered.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil, inf

from mixfleet.common.errors import InfeasibleError, TargetsMissedError
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.purchases import MOST_HOSTS, Shortfall, purchase_words, purchases
from mixfleet.planner.explain.targets import targets_missed
from mixfleet.planner.explain.what_if import (
    host_kinds,
    with_checkpoint_in,
    with_more_hosts,
    with_whole_pins,
)
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.servable import card_refusals, engine_refusal, on_other_engines
from mixfleet.planner.solver.packing.master import MAX_NODES, Status
from mixfleet.planner.solver.quick import quick_placement, quick_rate
from mixfleet.planner.solver.solver import Solver
from mixfleet.planner.solver.tables.shortfall import fleet_shortfall, least
from mixfleet.planner.workload.workload import Slo

_MOST_HOSTS, _MOST_SPARE_HOSTS = 64, 4


class CannotServeError(InfeasibleError):
    """The engine cannot serve the model on these cards, whatever the latency targets."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # as a clause


def cannot_run(options: PlanOptions, reason: str) -> CannotServeError:
    """Says that the engine refuses the model on every card, and what would serve it."""
    lines = [f"{options.model.source} cannot be served on {options.fleet.name}: {reason}."]
    bare = _unconstrained(options)
    if remedies := list(dict.fromkeys([*_engine_remedies(bare), *_format_remedies(bare)])):
        lines += ["Any one of these would serve it:", *(f"  {remedy}" for remedy in remedies)]
        return CannotServeError("\n".join(lines), reason)
    for other in on_other_engines(bare):
        because = engine_refusal(other) or "the model does not fit"
        lines.append(f"--engine {other.engine.name} is no remedy: {because}.")
    lines.append("`mixfleet estimate`, and a profile with no server such as sglang, still predict.")
    return CannotServeError("\n".join(lines), reason)


def fits(options: PlanOptions) -> bool:
    """Whether the engine can serve the model on these cards at all."""
    return bool(quick_placement(_unconstrained(options)))


def _unconstrained(options: PlanOptions) -> PlanOptions:
    """The options without latency targets, and with both phases on every replica."""
    fleet = with_whole_pins(options.fleet)
    return replace(
        options, targets=Slo(), latency_s=inf, disaggregate="never", fleet=fleet, survive=0
    )


def refusal(options: PlanOptions, status: Status) -> InfeasibleError:
    """Says why no placement holds any rate at all, after a search that ended with `status`."""
    untimed, together = replace(options, targets=Slo(), latency_s=inf), _unconstrained(options)
    if status is not Status.NODE_LIMIT:
        if options.survive and fits(options) and not quick_placement(untimed):
            return InfeasibleError(_cannot_survive(untimed))
        if (status := quick_placement(together).status) is Status.INFEASIBLE:
            cause = f"the model does not fit with the {options.engine.name} engine"
            return CannotServeError(_does_not_fit(together), cause)
        if status.found and (status := quick_placement(untimed).status) is Status.INFEASIBLE:
            return InfeasibleError(_cannot_split(untimed))
        if status.found:
            return TargetsMissedError("" if options.auto_tpot else targets_missed(options))
    return InfeasibleError(
        f"The solver stopped at its limit of {MAX_NODES} branch-and-bound nodes before it found a "
        f"placement on {options.fleet.name}. One may still exist: pin a replica, or plan for fewer "
        "kinds of host."
    )


class OutOfReachError(InfeasibleError):
    """The whole fleet holds less than the rate that was asked for."""

    def __init__(self, held: float) -> None:
        super().__init__(f"The whole fleet holds about {held:.3g} requests/s.")
        self.held = held


def out_of_reach(
    options: PlanOptions, held: float, most_held: Callable[[PlanOptions], float]
) -> InfeasibleError:
    """Says what the fleet holds, and which further hosts would hold the rate."""
    assert options.rate
    most = replace(options, objective="throughput", rate=None, compare=False, running=())
    shortfall = Shortfall(
        options.fleet,
        options.rate,
        held,
        solve=lambda fleet: quick_rate(most, fleet=fleet),
        plan=lambda fleet: most_held(replace(most, fleet=fleet)),
    )
    remedy = " With --tpot none it may hold more." if options.auto_tpot else ""
    asked = f"and {options.rate:g} were asked for.{remedy}"
    lines = [f"The whole fleet holds about {held:.3g} requests/s, {asked}"]
    if found := purchases(shortfall):
        lines.append("Any one of these would hold it, in simulation:")
        lines += (f"  {purchase_words(each)}: {each.holds:.3g} requests/s" for each in found)
    else:
        lines.append(f"No {MOST_HOSTS:,} further hosts of one of its kinds were found to hold it.")
    return InfeasibleError("\n".join(lines))


def _cannot_survive(options: PlanOptions) -> str:
    copies = "a replica that is left after any such loss"
    lines = [f"--survive {options.survive} needs {copies}, and the fleet has no room for one."]
    for label, host in host_kinds(options.fleet).items():
        enough = (
            count
            for count in range(1, _MOST_SPARE_HOSTS + 1)
            if quick_rate(options, fleet=with_more_hosts(options.fleet, host, count))
        )
        if count := next(enough, None):
            lines.append(f"  {count} more {'hosts' if count > 1 else 'host'} with {label}")
    if lines[1:]:
        lines.insert(1, "Any one of these would make room:")
    return "\n".join(lines)


def _cannot_split(options: PlanOptions) -> str:
    problem = "and this fleet has it for one"
    if reason := Solver(options).transfers.first_refusal:
        problem = f"and this fleet has it for no pair that the engine accepts: {reason}"
    return (
        f"Split phases need room for two replicas, one to prefill and one to decode, {problem}. "
        "Use --disaggregate auto, and pin no replica to a single phase."
    )


def _does_not_fit(options: PlanOptions) -> str:
    tables = Solver(options).tables()
    short = fleet_shortfall(min(tables, key=lambda t: (not t.stages, bool(t.config.speculation))))
    lines = [f"{options.model.source} does not fit on {options.fleet.name}: {short}."]
    left_out = {card.name: reason for card, reason in card_refusals(options).items()}
    lines += [f"That leaves out every {name}: {reason}." for name, reason in left_out.items()]
    if remedies := list(_memory_remedies(options)):
        lines += ["Any one of these would make it fit:", *(f"  {remedy}" for remedy in remedies)]
    return "\n".join(lines)


def _memory_remedies(options: PlanOptions) -> Iterator[str]:
    if options.max_weight_share < 1 and quick_rate(options, max_weight_share=1.0):
        yield "no --max-weight-share"
    yield from _engine_remedies(options)

    def fits_shortened(factor: float) -> bool:
        return quick_rate(options, max_context=ceil(options.max_context / factor)) > 0

    most_factor = options.max_context / options.workload.longest
    if most_factor > 1 and (factor := least(fits_shortened, 1, most_factor, 1.05)):
        yield f"--max-context {ceil(options.max_context / factor)}"
    yield from _format_remedies(options)
    hosts = host_kinds(options.fleet)
    label, host = max(hosts.items(), key=lambda kind: sum(c.free_bytes for c in kind[1].cards))

    def enough(count: float) -> bool:
        return quick_rate(options, fleet=with_more_hosts(options.fleet, host, int(count))) > 0

    if count := least(enough, 1, _MOST_HOSTS, 1.02):
        yield f"{int(count)} more {'hosts' if count >= 2 else 'host'} with {label}"


def _engine_remedies(options: PlanOptions) -> Iterator[str]:
    for other in filter(quick_rate, on_other_engines(options)):
        uniform = [capabilities_of(each.engine).uniform_layout for each in (options, other)]
        why = ""
        if uniform == [True, False] and not engine_refusal(options):
            why = ", which allows uneven stages and shards"
        yield f"--engine {other.engine.name}{why}"


def _format_remedies(options: PlanOptions) -> Iterator[str]:
    refused = bool(engine_refusal(options))
    if refused and options.speculate and quick_rate(options, speculate=None, draft=None):
        yield "no --speculate"
    for kv in (None, "fp8") if refused else ("fp8",):
        if kv not in options.kv and quick_rate(options, kv=(kv,)):
            yield f"--kv {kv}" if kv else "no --kv"
            break
    if options.model.architecture.quantization:
        return
    # Some models overflow in fp16, which is all that an older card has short of fp32.
    for weights in (None, "fp32", "int8", "fp8", "int4"):
        if weights not in options.weights and quick_rate(options, weights=(weights,)):
            yield f"--weights {weights}" if weights else "no --weights"
            return
    for weights, kinds in (("int8", "8 bits (GPTQ)"), ("int4", "4 bits (AWQ or GPTQ)")):
        if quick_rate(with_checkpoint_in(options, weights)):
            yield (
                f"a checkpoint of it that is already quantized to {kinds}, as --model: "
                f"{options.engine.name} cannot make one as it loads"
            )
            return
