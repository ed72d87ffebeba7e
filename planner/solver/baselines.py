"""The simple placements that a plan is measured against.

They have the plan's own cost model, formats, targets and tuning of limits, and no split phases.
Only the templates are narrowed.
"""

from collections.abc import Iterator, Sequence

from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import apportion, divides_evenly
from mixfleet.planner.solver.columns import SearchSpace
from mixfleet.planner.solver.pricing.neighbourhood import Neighbourhood
from mixfleet.planner.solver.pricing.screen import screen
from mixfleet.planner.solver.problem import (
    MAX_STAGES,
    Inventory,
    PipelineTemplate,
    TpGroup,
    stages_of,
)
from mixfleet.planner.solver.tables.stage_tables import StageCostTable

CANNOT_RUN = {
    "obvious": "no host's like cards serve the model by tensor parallelism",
    "per_type": "no card type serves the model by itself",
    "by_memory": "no pipeline split by memory serves the model",
}


def baseline_space(
    name: str, architecture: Architecture, inventory: Inventory, tables: Sequence[StageCostTable]
) -> SearchSpace:
    """The templates and layer splits that a baseline may use."""

    def uniform(group: TpGroup) -> bool:
        alike = len({card.type.name for card in group.cards}) == 1
        return alike and divides_evenly(architecture, len(group.slots))

    def by_memory(template: PipelineTemplate, layers: int) -> list[int]:
        memory = [inventory.groups[group].free_bytes for group in stages_of(template)]
        for end in (0, -1):  # they hold the embedding and the head, so they lose ties
            memory[end] -= 1
        return apportion(layers, memory)

    def smallest_that_run(_: Neighbourhood) -> Iterator[PipelineTemplate]:
        groups = [index for index, group in enumerate(inventory.groups) if uniform(group)]
        templates: list[PipelineTemplate] = [((group,),) for group in groups]
        rates = sum(screen(table, templates) for table in tables)
        least: dict[object, int] = {}
        for index, rate in zip(groups, rates, strict=True):  # type: ignore[arg-type]
            group = inventory.groups[index]
            kind = (group.host, group.cards[0].type.name)
            if rate > 0 and least.setdefault(kind, len(group.slots)) == len(group.slots):
                yield ((index,),)

    def grids(neighbourhood: Neighbourhood) -> Iterator[PipelineTemplate]:
        """TP x PP of one card type: packed onto hosts or spread, and across classes of host."""
        alike: dict[tuple[str, int], list[int]] = {}
        for index, group in enumerate(inventory.groups):
            if uniform(group):
                alike.setdefault((group.cards[0].type.name, len(group.slots)), []).append(index)
        for groups in alike.values():
            for start in range(len(groups)):
                rotated = groups[start:] + groups[:start]
                line = neighbourhood.as_many_as_fit(rotated, inventory.stock)
                for depth in range(1, len(line) + 1):
                    yield from (neighbourhood.chain(line[:depth], n) for n in (MAX_STAGES, 2, 1))

    return {
        "obvious": SearchSpace(uniform, templates=smallest_that_run),
        "per_type": SearchSpace(uniform, split=even_split, templates=grids),
        "by_memory": SearchSpace(lambda group: len(group.slots) == 1, split=by_memory),
    }[name]


def even_split(template: PipelineTemplate, layers: int) -> list[int]:
    """Splits layers evenly. Spare ones go to the middle: the ends have the embedding and head."""
    stages = len(stages_of(template))
    each, remainder = divmod(layers, stages)
    return [each] * (stages - 1 - remainder) + [each + 1] * remainder + [each]
