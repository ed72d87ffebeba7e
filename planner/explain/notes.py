"""What a plan's reader should know besides its figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mixfleet.common.units import format_duration
from mixfleet.hardware_profiles.engines import accuracy_notes
from mixfleet.planner.cost.offload import host_tier_refusal
from mixfleet.planner.cost.speculation import WORTHWHILE_SPEEDUP, best_speedup
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.options import AUTO_TPOT_S, PlanOptions
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.search.evaluate import Evaluator
from mixfleet.planner.search.throughput import Optimum
from mixfleet.planner.servable import refused_formats
from mixfleet.planner.solver.packing.master import Status
from mixfleet.planner.solver.problem import stages_of

_MOST_REASONS = 2


def plan_notes(optimum: Optimum, evaluator: Evaluator) -> Iterator[str]:
    options, chosen = optimum.solver.options, optimum.chosen
    yield from options.notes
    yield from refused_formats(options)
    if options.auto_tpot and (tpot_s := options.targets.tpot_s):
        usual = format_duration(AUTO_TPOT_S)
        why = "" if tpot_s == AUTO_TPOT_S else f", as these cards cannot reach {usual}"
        if why and options.name:
            why += " at the models' rates"
        yield f"The TPOT target is {format_duration(tpot_s)} by default{why}; --tpot none drops it."
    if options.objective == "cost" and options.fleet.hosts[0].cards[0].price_per_hour is None:
        yield "No card has a price, so the cheapest plan is the one with the fewest cards."
    if optimum.cheapest is Status.NODE_LIMIT:
        yield f"Fewer cards may do: the search for the cheapest {optimum.cheapest.value}."
    if options.objective == "cost" and options.rate:
        held = evaluator.confirmed_rate(chosen)
        yield (
            f"The figures are for full load, {held:.3g} requests/s. At the {options.rate:g} asked "
            f"for, latency is lower and a token costs {held / options.rate:,.1f} times as much."
        )
    if options.objective == "latency":
        most = evaluator.confirmed_rate(chosen)
        yield (
            f"The figures are for {optimum.rate:.3g} requests/s. The plan holds up to {most:.3g}, "
            "with slower answers."
        )
    if optimum.with_kept:
        yield "It keeps replicas that run today, as no other plan was found to be 3% better."
    if optimum.for_steady_arrivals:
        yield (
            "The solver's figures are for steady arrivals, as a placement that it found for those "
            "held the bursts best."
        )
    yield from _overruled_microbatches(options)
    yield from _changed_formats(optimum)
    yield from _phases(optimum)
    yield from _unused_host_memory(options, chosen.replicas)
    if chosen.is_split and (library := capabilities_of(options.engine).kv_transfer_library):
        yield f"Its KV transfers need {library} on every host."
    if options.model.architecture.vision_parameters:
        yield "The plan is for text alone: it keeps no memory to encode images."
    yield from options.fleet.assumptions
    used = (card.type for card in options.fleet.cards.values() if card.id in chosen.cards)
    yield from accuracy_notes(options.engine, sorted(set(used), key=lambda card: card.name))


def _overruled_microbatches(options: PlanOptions) -> Iterator[str]:
    engine = capabilities_of(options.engine)
    for pin in options.fleet.pins:
        asked = pin.limits.get("microbatches")
        if asked and (kept := engine.batching_rule.microbatches(asked, len(pin.stages))) != asked:
            yield (
                f"{pin.origin}: microbatches is {kept} and not {asked}, as {engine.title} keeps "
                "one step in flight for each stage."
            )


def _changed_formats(optimum: Optimum) -> Iterator[str]:
    own, chosen = optimum.solver.problem.architecture.dtype, optimum.chosen
    changed: dict[str, set[str]] = defaultdict(set)
    for column in dict.fromkeys(chosen.columns):
        for stage in map(column.table.stages.__getitem__, stages_of(column.template)):
            if (dtype := stage.formats.dtype) not in (own, column.table.config.formats.weights):
                changed[dtype] |= {rank.card.name for rank in stage.ranks}
    for dtype, cards in changed.items():
        yield f"Stages on {', '.join(sorted(cards))} compute in {dtype}, for lack of fast {own}."


def _unused_host_memory(options: PlanOptions, replicas: Sequence[Replica]) -> Iterator[str]:
    """Why replicas on hosts with `kv_offload` keep no KV there."""
    fleet = options.fleet
    names: dict[str, list[str]] = defaultdict(list)
    for replica in replicas:
        offered = any(fleet.host_of(rank.id).kv_offload_bytes for rank in replica.ranks)
        if offered and not replica.host_kv_tokens and replica.role != "decode":
            reason = host_tier_refusal(replica, fleet, options.engine)
            useless = "its cards hold more than that would, or compute faster than they would load"
            names[reason or useless].append(replica.name)
    for reason, (name, *others) in list(names.items())[:_MOST_REASONS]:
        more = f", like {len(others):,} more," if others else ""
        yield f"{name}{more} keeps no KV in host memory: {reason}."


def _phases(optimum: Optimum) -> Iterator[str]:
    """Why the phases were split or kept together, where there was a choice."""
    options, chosen, together = optimum.solver.options, optimum.chosen, optimum.together
    if options.disaggregate != "auto" or not together or not optimum.solver.inventory.groups:
        return
    if chosen.is_split:
        gain = chosen.rate / together.rate - 1
        yield f"Splitting prefill from decode gains about {gain:.0%}, by the solver's formulas."
        return
    if len(chosen.cards) == len(options.fleet.cards) == 1:
        return
    reason = "splitting them would not serve more"
    if token_s := options.kv_transfer_token_s(chosen.replicas[0].kv):
        busy = format_duration(token_s * options.workload.input_tokens)
        reason += f", when each KV transfer keeps a NIC busy for {busy}"
    yield f"Prefill and decode stay together: {reason}."


def unused_speculation(plan: Plan, options: PlanOptions) -> str | None:
    """Why drafts that were allowed are in no replica."""
    if not options.speculate or any(replica.speculation for replica in plan.replicas):
        return None
    deepest = options.speculations[-1]
    assert deepest
    if (speedup := best_speedup(plan, deepest, options.draft_architecture)) is None:
        return "No replica speculates, as none has room for the draft, on cards that divide it."
    reason = f"No replica speculates: at {deepest.acceptance:g} acceptance, drafts would not pay"
    if speedup >= WORTHWHILE_SPEEDUP and options.objective != "latency":
        return f"{reason} at full load. For a light one, try --objective latency."
    return f"{reason}."
