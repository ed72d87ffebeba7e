"""By how much a model does not fit, or a replica misses its targets."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from math import isinf

from mixfleet.common.units import format_bytes, format_duration
from mixfleet.hardware_profiles.fleet import Pin
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sharding import apportion
from mixfleet.planner.solver.problem import MAX_STAGES, PipelineTemplate, stages_of
from mixfleet.planner.solver.tables.stage_tables import MIDDLE, StageCostTable, positions
from mixfleet.planner.workload.workload import Slo

LONGEST_TARGET_S = 1e6


def fleet_shortfall(table: StageCostTable) -> str:
    """Says what one replica over every card lacks, with one request of the longest context."""
    inventory = table.inventory
    singles = {
        (inventory.groups[group].host, inventory.groups[group].slots[0]): stage
        for group, stage in table.stages.items()
        if len(stage.ranks) == 1
    }
    if not singles:
        return "no card has the formats that were asked for"
    biggest = max(singles.values(), key=lambda stage: stage.room_bytes[0, MIDDLE, 0])
    # With a limit on the weights' share there are two rows, and either may be the tighter.
    rows = []
    for row in range(len(biggest.room_bytes)):
        middle, first, last, only = biggest.room_bytes[row, :, 0]
        layers_bytes = table.layers.before[-1] @ biggest.layer_bytes[row, :, 0]
        alone = sum(inventory.stock.values()) == 1
        ends = middle - only if alone else 2 * middle - first - last
        have = sum(
            inventory.stock[slot] * max(stage.room_bytes[row, MIDDLE, 0], 0)
            for slot, stage in singles.items()
        )
        if not row:  # graphs and links are workspace, and the two ends each have one link less
            rank = biggest.ranks[0]
            moved = rank.links_bytes(2) - table.layers.count * rank.layer_workspace_bytes
            ends, have = ends + moved, max(have + moved, 0)
        rows.append((layers_bytes + ends - have, layers_bytes + ends, have, layers_bytes, row))
    short, needed, have, layers_bytes, row = max(rows)
    what = "weights" if row else f"weights and one request of {table.config.max_context:,} tokens"
    left = "under --max-weight-share" if row else "after their workspace"
    sizes = f"it needs {format_bytes(needed)} for {what}, "
    sizes += f"and the cards have {format_bytes(have)} {left}"
    if not biggest.kv[0].is_hybrid and any(layer.attention.window for layer in table.layers.kinds):
        sizes += " (sliding-window layers are charged for the whole context)"
    if short > 0:
        return f"{sizes}: {format_bytes(short)} short"
    types = [host.slots[slot].type for host, slot in singles]
    if any(card.mig for card in types):
        return f"{sizes}, but a MIG slice cannot join other cards"
    platforms = {card.platform for card in types}
    if capabilities_of(table.problem.engine).uniform_layout and len(platforms) > 1:
        return f"{sizes}, but {table.problem.engine.name} keeps a replica to one kind of device"
    unit_bytes = layers_bytes / table.layers.units
    return (
        f"{sizes}, but in pieces that whole layers of {format_bytes(unit_bytes)} cannot fill "
        f"within {MAX_STAGES} stages: about {format_bytes(unit_bytes)} short"
    )


def pin_shortfall(table: StageCostTable, template: PipelineTemplate, pin: Pin) -> str:
    """Names the card that is furthest over, with free layers placed in proportion to memory."""
    stages = stages_of(template)
    counts = [stage.layers or 0 for stage in pin.stages]
    if free := [index for index, count in enumerate(counts) if not count]:
        memory = [table.inventory.groups[stages[index]].free_bytes for index in free]
        shares = iter(apportion(table.layers.count - sum(counts), memory))
        counts = [count or next(shares) for count in counts]
    cuts = [0, *accumulate(counts)]
    overs, held = [], table.layers.held(cuts)
    for index, position in enumerate(positions(len(stages))):
        stage, cards = table.stages[stages[index]], pin.stages[index].cards
        span = cuts[index], cuts[index + 1]
        over = -stage.spare_bytes(held[index], span, position, len(stages))[:, 0]
        if isinf(over.max()):
            return (
                f"{table.problem.engine.name} cannot size the KV cache of {cards[0]}, whose layers "
                "have no attention, or none of the model's sparse attention. Give it more layers."
            )
        overs.append((over.max(), cards[over.argmax() % len(cards)], counts[index]))
    over_bytes, card, layers = max(overs)
    remedy = "Move layers to another stage, add" if len(stages) > 1 else "Add"
    return (
        f"{card} is {format_bytes(over_bytes)} short with {layers} layers and "
        f"{table.points.kv_tokens[0]:,.0f} tokens of KV. "
        f"{remedy} a card to the replica, or lower its limits."
    )


def missed_target(targets: Slo, meets: Callable[[Slo], bool]) -> str:
    """Says which of the targets a replica misses, and the least that it could meet."""
    asked = {name: s for name in ("ttft_s", "tpot_s") if (s := getattr(targets, name))}

    def least_s(name: str, beside: Slo) -> float | None:
        return least(
            lambda s: meets(replace(beside, **{name: s})), asked[name], LONGEST_TARGET_S, 1.02
        )

    no_targets = Slo(percentile=targets.percentile)
    figures = {name: least_s(name, targets) for name in asked}
    joint = "or"
    if not any(figures.values()):  # neither is enough by itself
        figures, joint = {name: least_s(name, no_targets) for name in asked}, "and"
    misses = (
        f"the {name[:4].upper()} target of {format_duration(asked[name])} "
        f"(it needs at least {format_duration(seconds)})"
        for name, seconds in figures.items()
        if seconds
    )
    return f"this replica is too slow for {f' {joint} '.join(misses)}."


def least(works: Callable[[float], bool], low: float, high: float, ratio: float) -> float | None:
    """The least value from `low` to `high` that works, to within `ratio`."""
    if not works(high):
        return None
    while high > low * ratio:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if works(middle) else (middle, high)
    return high
