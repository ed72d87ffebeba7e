"""Replicas that the user placed. Whatever a pin leaves out is tuned as for any other replica."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby, islice, product, takewhile
from math import inf

from mixfleet.common.errors import InfeasibleError, InputError, TargetsMissedError
from mixfleet.hardware_profiles.fleet import Pin
from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.formats import FormatChoice
from mixfleet.planner.models.sharding import level_memory
from mixfleet.planner.options import PlanOptions, suits_mtp_head
from mixfleet.planner.plan.placement import MTP, PAGE_TOKENS, Speculation
from mixfleet.planner.solver.columns import DemandClass, column_of
from mixfleet.planner.solver.placing.assignment import Placed
from mixfleet.planner.solver.pricing.partition import LayerPartition, best_partition
from mixfleet.planner.solver.problem import (
    Inventory,
    PipelineTemplate,
    Problem,
    TpGroup,
    host_classes,
    shardings,
    stages_of,
)
from mixfleet.planner.solver.tables.cache_levels import CacheLevels
from mixfleet.planner.solver.tables.shortfall import missed_target, pin_shortfall
from mixfleet.planner.solver.tables.stage_tables import StageCostTable
from mixfleet.planner.solver.transfer_pools import TransferPools
from mixfleet.planner.workload.workload import Slo

_MOST_SHARDINGS = 27


def place_pins(
    options: PlanOptions, problem: Problem, transfers: TransferPools, levels: CacheLevels
) -> list[Placed]:
    """Tunes every pinned replica, and puts the split ones in pools that they can share."""
    placed = [_place(options, problem, pin, levels) for pin in options.fleet.pins]
    split = {
        index: (column.demand_class.role, column.table.transfer_end(stages_of(column.template)))
        for index, column in enumerate(each.column for each in placed)
        if column.demand_class.role != "both"
    }
    for index, pool in zip(split, transfers.for_pins(split.values()), strict=True):
        column, (role, end) = placed[index].column, split[index]
        if pool is None:
            reason = transfers.refusal(end, replace(end, stages=1)) or transfers.first_refusal
            origin = options.fleet.pins[index].origin
            raise InputError(f"{origin}: this {role} replica can have no partner: {reason}.")
        pooled = replace(column, demand_class=column.demand_class._replace(pool=pool))
        placed[index] = replace(placed[index], column=pooled)
    return placed


def pin_formats(options: PlanOptions, pin: Pin) -> list[FormatChoice]:
    """The formats that a pinned replica may choose among."""
    pairs = [(None, None)] if pin.is_running else product(options.weights, options.kv)
    choices = (options.format_choice(pin.weights or weights, pin.kv or kv) for weights, kv in pairs)
    return list(dict.fromkeys(choices))


def _place(options: PlanOptions, problem: Problem, pin: Pin, levels: CacheLevels) -> Placed:
    """Tunes a pinned replica on its own cards, or raises with the reason that it cannot run."""
    _check_layers(pin, len(problem.architecture.layers))
    _check_cuts(pin, problem)
    inventory, templates = _templates(problem, pin)
    counts = [stage.layers for stage in pin.stages]
    tables = [t for config in _configs(options, pin) for t in levels.tables(inventory, config)]

    def runnable(tables: list[StageCostTable]) -> list[tuple[StageCostTable, PipelineTemplate]]:
        return [(table, t) for table, t in product(tables, templates) if table.engine_runs(t)]

    def best(tables: list[StageCostTable]) -> LayerPartition | None:
        partitions = (best_partition(*pair, counts) for pair in runnable(tables))
        return max(filter(None, partitions), key=lambda partition: partition.rate, default=None)

    if not runnable(tables):
        reason = tables[0].refusal(templates[0])
        raise InputError(f"{pin.origin}: {problem.engine.name} cannot run this replica: {reason}.")
    if partition := best(tables):
        zone = None if pin.role == "both" else inventory.host_of(templates[0][0]).zone
        demand_class = DemandClass(pin.role, options.workload, zone, model=options.name)
        # With a short context it takes only the light requests, so each counts for less.
        own, whole = partition.table.config.workload, options.workload
        weight = (own.input_tokens + own.output_tokens) / (whole.input_tokens + whole.output_tokens)
        rate = partition.rate * weight
        column = column_of(partition.table, demand_class, partition.template, rate, partition)
        return Placed(column, [[problem.fleet.cards[c] for c in s.cards] for s in pin.stages])
    untimed = [StageCostTable(problem, inventory, replace(t.config, targets=Slo())) for t in tables]
    if best(untimed):

        def meets(targets: Slo) -> bool:
            configs = dict.fromkeys(replace(table.config, targets=targets) for table in tables)
            return bool(best([StageCostTable(problem, inventory, config) for config in configs]))

        missed = "" if options.auto_tpot else missed_target(options.targets, meets)
        raise TargetsMissedError(f"{pin.origin}: {missed}")
    table = next(table for table in untimed if table.engine_runs(templates[0]))
    raise InfeasibleError(f"{pin.origin}: {pin_shortfall(table, templates[0], pin)}")


def _check_layers(pin: Pin, layers: int) -> None:
    given = [stage.layers for stage in pin.stages if stage.layers]
    free = len(pin.stages) - len(given)
    if sum(given) + free > layers or (not free and sum(given) != layers):
        also = f", and {free} more stages need one each" if free else ""
        raise InputError(
            f"{pin.origin}: the stages have {sum(given)} layers{also}, but the model has {layers}."
        )


def _check_cuts(pin: Pin, problem: Problem) -> None:
    given = takewhile(bool, (stage.layers or 0 for stage in pin.stages[:-1]))
    for layer in accumulate(given):
        if reason := capabilities_of(problem.engine).cut_refusal(problem.architecture, layer):
            raise InputError(f"{pin.origin}: no stage may begin at layer {layer}: {reason}.")


def _templates(problem: Problem, pin: Pin) -> tuple[Inventory, list[PipelineTemplate]]:
    """An inventory of the pin's own cards, and its template under each way of sharding."""
    fleet = problem.fleet
    cards = {card for stage in pin.stages for card in stage.cards}
    classes = {
        name: host_classes(fleet, {c for c in cards if fleet.cards[c].host == name})[0]
        for name in sorted({fleet.cards[card].host for card in cards})
    }
    groups: list[TpGroup] = []
    choices = []
    for stage in pin.stages:
        host = classes[fleet.cards[stage.cards[0]].host]
        slot_of = {card.id: slot for slot, alike in enumerate(host.cards[0]) for card in alike}
        slots = tuple(slot_of[card] for card in stage.cards)
        engine = capabilities_of(problem.engine)
        cannot_share = f"{pin.origin}: {', '.join(stage.cards)} cannot share a stage"
        if reason := engine.tp_refusal(problem.architecture, len(slots)):
            raise InputError(f"{cannot_share} of this model: {reason}.")
        even = engine.uniform_layout
        if not (cut := shardings(host, slots, problem.architecture, even=even)):
            raise InputError(f"{cannot_share}. It takes cards of one device type and no MIG slice.")
        if not even:  # the user has fixed the cards, so a tight fit is worth a slower MLP
            level = level_memory(problem.architecture, [card.free_bytes for card in cut[0].cards])
            if all(level != group.shards for group in cut):
                cut.append(TpGroup(host, slots, level))
        choices.append(range(len(groups), len(groups) + len(cut)))
        groups += cut
    templates = [
        tuple(tuple(run) for _, run in groupby(stages, key=lambda group: groups[group].host))
        for stages in islice(product(*choices), _MOST_SHARDINGS)
    ]
    return Inventory(fleet, list(classes.values()), groups), templates


def _configs(options: PlanOptions, pin: Pin) -> Iterator[ServingConfig]:
    limits = dict(pin.limits)
    if "kv_tokens" in limits:
        limits["kv_tokens"] -= limits["kv_tokens"] % PAGE_TOKENS
    pool = limits.get("kv_tokens", options.model.architecture.max_context)
    max_context = limits.pop("max_context", min(options.max_context, pool))
    if max_context > (most := min(pool, options.model.architecture.max_context)):
        limit = "its kv_tokens" if most == limits.get("kv_tokens") else "the model's limit"
        raise InputError(f"{pin.origin}: max_context is {max_context:,}, but {limit} is {most:,}.")
    if not (workload := options.workload.between(0, max_context)):
        raise InputError(
            f"{pin.origin}: this replica holds {max_context:,} tokens, "
            "and every request of the workload is longer."
        )
    for choice, speculation in product(pin_formats(options, pin), _speculations(options, pin)):
        config = options.serving_config(pin.role, workload, max_context, choice, speculation)
        yield replace(config, limits=limits, latency_s=inf)  # the objective never rules a pin out


def _speculations(options: PlanOptions, pin: Pin) -> list[Speculation | None]:
    if pin.role == "prefill" or (pin.is_running and not pin.speculation):
        return [None]
    if not pin.speculation:
        return options.speculations
    draft = str(pin.speculation["draft"])
    acceptance = float(pin.speculation.get("acceptance", options.acceptance_of(draft)))
    if "tokens" not in pin.speculation:
        return replace(options, speculate=draft, acceptance=acceptance).speculations[1:]
    tokens, model = int(pin.speculation["tokens"]), options.model.architecture
    if draft == MTP and not suits_mtp_head(model, tokens):
        raise InputError(
            f"{pin.origin}: the MTP head has {model.mtp_modules} modules, so it cannot draft "
            f"{tokens} tokens. Give at most {model.mtp_modules}, or a multiple of that."
        )
    return [Speculation(draft, tokens, acceptance)]
