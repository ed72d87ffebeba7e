"""Why a placement is as it is: what limits each replica, and why a card is idle."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter

import numpy as np

from mixfleet.common.units import format_bandwidth, format_bytes
from mixfleet.planner.cost.queueing import MAX_DECODES
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Bottleneck, IdleCard
from mixfleet.planner.servable import formats_refusal
from mixfleet.planner.solver.columns import Column
from mixfleet.planner.solver.pricing.neighbourhood import canonical
from mixfleet.planner.solver.pricing.partition import stage_times_s
from mixfleet.planner.solver.pricing.screen import screen
from mixfleet.planner.solver.problem import HostClass, Problem, stages_of
from mixfleet.planner.solver.solver import Solver, SolverResult
from mixfleet.planner.solver.tables.stage_tables import MIDDLE, StageCostTable
from mixfleet.planner.topology import NetworkChannel, inside
from mixfleet.planner.workload.workload import Slo


def bottlenecks(placement: SolverResult) -> tuple[Bottleneck, ...]:
    """Says what limits the rate of each set of like replicas."""
    flows, replicas = placement.flows, placement.replicas
    assert flows
    alike: dict[Hashable, list[int]] = defaultdict(list)
    hosts_apart = flows.rate < flows.intact_rate  # then like replicas are of different columns
    for index, column in enumerate(placement.columns):
        alike[_likeness(replicas[index]) if hosts_apart else column].append(index)

    def reason(index: int) -> str:
        column = placement.columns[index]
        return _full_link(column, flows.full_channel(index)) or _bottleneck(column, replicas[index])

    return tuple(
        Bottleneck(tuple(replicas[index].name for index in own), reason(own[0]))
        for own in alike.values()
    )


def _likeness(replica: Replica) -> Hashable:
    stages = ((stage.layers, *(rank.type for rank in stage.cards)) for stage in replica.stages)
    return replica.share, replica.limits, replica.weights, replica.kv, len(replica.hosts), *stages


def _full_link(column: Column, channel: NetworkChannel | None) -> str | None:
    if not channel:
        return None
    load = "KV transfers" if column.demand_class.zone else "activations"
    return f"{_channel_name(channel)}, which {load} fill"


def _channel_name(channel: NetworkChannel) -> str:
    speed = format_bandwidth(channel.bandwidth_bytes_s, bits=True)
    (source_sort, source), (target_sort, target) = channel.source, channel.target
    if source_sort == target_sort:
        return f"the {speed} link from zone {source} to {target}"
    return f"the {speed} NIC of {source if source_sort == 'host' else target}"


def _narrowest_hop(problem: Problem, replica: Replica) -> str:
    hops = []
    for stages in pairwise(replica.stages):
        source, target = (problem.fleet.cards[stage.cards[0].id] for stage in stages)
        here, there = problem.fleet.host_of(source.id), problem.fleet.host_of(target.id)
        if here is there:
            bytes_s = inside(here, (source.index, target.index)).bandwidth_bytes_s
            name = f"the {format_bandwidth(bytes_s)} link from {source.id} to {target.id}"
            hops.append((bytes_s, name))
        else:
            channels = problem.topology.between(here, there).channels
            hops += [(each.bandwidth_bytes_s, _channel_name(each)) for each in channels]
    return min(hops, key=itemgetter(0))[1]


def _bottleneck(column: Column, replica: Replica) -> str:
    partition = column.partition
    assert partition
    table, config = partition.table, partition.table.config
    point = table.points[partition.point]
    stage_s = stage_times_s(table, partition.template, partition.cuts)[:, partition.point]
    all_s, slowest_s, latency_s = table.links_s(partition.template)
    tokens = table.tokens[partition.point]
    if tokens * slowest_s >= stage_s.max() or tokens * all_s + latency_s >= stage_s.sum():
        return f"{_narrowest_hop(table.problem, replica)}, between its stages"
    slowest = int(stage_s.argmax())
    kind = int(table.layers.held(partition.cuts)[slowest].argmax())
    cost = table.stages[stages_of(partition.template)[slowest]].cost
    cards = "+".join(dict.fromkeys(rank.type for rank in replica.stages[slowest].cards))
    speed = f"{cost.main_cost(kind, config.batch(point))} on {cards}"
    if config.role == "prefill" or point.decodes >= MAX_DECODES:
        return speed
    if config.limits.keys() - {"microbatches"}:
        return f"{speed}, within the pinned limits"
    kv, stages = table.stages[stages_of(partition.template)[0]].kv[0], len(replica.stages)
    needed = kv.layout.kv_tokens(
        kv.blocks(stages)[partition.point], kv.limits(partition.point, stages)
    )
    spare = replica.limits.kv_tokens / needed
    if partition.round_trip_s > 0.9 * config.longest_round_trip_s and spare > 1.1:
        return f"{speed}; the TPOT target caps the batch"
    return f"{speed}; KV memory caps the batch" if spare < 1.2 else speed


def idle_cards(
    solver: Solver, placement: SolverResult, *, simplified: bool = False
) -> tuple[IdleCard, ...]:
    """The cards that the placement leaves out, in the fleet's order, each with its reason.

    A `simplified` placement was preferred to one that the solver rates higher.
    """
    idle = []
    for host in solver.inventory.classes:
        for slot in range(len(host.slots)):
            cards = [c for held in host.cards for c in held[slot] if c.id not in placement.cards]
            if cards:
                reason = _idle_reason(solver, placement, host, slot, simplified)
                idle += [IdleCard(card.id, reason) for card in cards]
    order = {card: index for index, card in enumerate(solver.options.fleet.cards)}
    return tuple(sorted(idle, key=lambda card: order[card.id]))


def _idle_reason(
    solver: Solver, placement: SolverResult, host: HostClass, slot: int, simplified: bool
) -> str:
    options, inventory = solver.options, solver.inventory
    group = next(i for i, g in enumerate(inventory.groups) if g.host is host and g.slots == (slot,))
    if not (able := [table for table in solver.tables() if group in table.stages]):
        reason = formats_refusal(options, options.formats[0], host.slots[slot].type)
        return str(reason or solver.tables()[0].refusal(((group,),)))
    if all(table.memory_units[group, MIDDLE, 0] < 1 for table in able):
        stage = able[0].stages[group]
        needed = format_bytes(able[0].layers.mean(stage.layer_bytes)[0, 0])
        free = format_bytes(max(stage.room_bytes[0, MIDDLE, 0], 0))
        return f"one layer needs {needed}, and it has {free} after workspace"
    if options.objective == "cost":
        how = "without it" if options.fleet.pins else "for less"
        return f"the other cards hold {options.rate:g} requests/s {how}"
    if options.disaggregate == "always":
        return "with --disaggregate always it could serve only one phase, and would add nothing"
    alone = "too small to serve alone"
    untimed = replace(able[0].config, targets=Slo(), latency_s=np.inf)
    if screen(StageCostTable(solver.problem, inventory, untimed), [((group,),)])[0] > 0:
        alone = "too slow to serve alone"
        if options.objective == "latency":
            alone = "by itself it would raise the latency"
    if host.slots[slot].type.mig:
        return f"{alone}, and a MIG slice cannot join other cards"
    if not (changes := list(_changes_with(solver, placement, group))):
        if capabilities_of(options.engine).uniform_layout:
            return f"{alone}, and {options.engine.name}'s layout rules keep it out of every replica"
        return f"{alone}, and there is no unpinned replica that it could join"
    change, name = max(changes)
    if simplified and change > 0.005:
        return f"{alone}, and a longer pipeline would add too little to be worth its stages"
    if change <= -1:
        return f"{alone}, and any replica that took it would miss its latency or memory limits"
    if change < -0.005:
        return f"{alone}, and as a further stage it would slow {name} by {-change:.0%}"
    return f"{alone}, and as a further stage it would add next to nothing to the fleet's rate"


def _changes_with(
    solver: Solver, placement: SolverResult, group: int
) -> Iterator[tuple[float, str]]:
    """The change in each replica's rate, were this card added to it as one more stage."""
    names = dict(zip(placement.columns, (r.name for r in placement.replicas), strict=True))
    for column, name in names.items():
        if column.table.inventory is solver.inventory and column.partition:
            template, stage = column.template, (group,)
            inserted = canonical((*template[:-1], stage, template[-1]))
            longer = [(stage, *template), (*template, stage), inserted]
            for index, segment in enumerate(template):
                if solver.inventory.fits_a_host(joined := (group, *segment)):
                    longer.append((*template[:index], joined, *template[index + 1 :]))
            if runnable := [template for template in longer if column.table.engine_runs(template)]:
                yield float(screen(column.table, runnable).max()) / column.partition.rate - 1, name


def describe(placement: SolverResult) -> str:
    """Sums up a placement in a line, such as "6 x (TP2 L40S), 1 x (L4 > A10 x2)"."""

    def layout(column: Column) -> str:
        groups = (column.table.inventory.groups[group] for group in stages_of(column.template))
        stages = (Counter(card.type.name for card in group.cards) for group in groups)
        names = ["+".join(f"TP{n} {t}" if n > 1 else t for t, n in s.items()) for s in stages]
        return " > ".join(f"{name} x{n}" if n > 1 else name for name, n in Counter(names).items())

    kinds: Counter[str] = Counter()
    for column, count in Counter(placement.columns).items():
        kinds[layout(column)] += count
    return ", ".join(f"{count} x ({name})" for name, count in kinds.items())
