"""Lists templates to try: all of them in a small fleet, or plain ones and their neighbours."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import ceil, floor

from mixfleet.planner.solver.problem import (
    MAX_STAGES,
    HostClass,
    Inventory,
    PipelineTemplate,
    Segment,
    SlotKey,
)

_MOST_SPARE = 6
_DEPTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32)


class Neighbourhood:
    """Makes templates from some TP groups. The caller checks that there are cards for them."""

    def __init__(self, inventory: Inventory, groups: Iterable[int]) -> None:
        self._inventory, self._groups = inventory, list(groups)
        self._segments = [
            (group,) * count
            for group in self._groups
            for count in range(1, self._per_host(group) + 1)
        ]

    def _per_host(self, group: int) -> int:
        stage = self._inventory.groups[group]
        return min(have // n for have, n in zip(stage.host.counts, stage.counts, strict=True) if n)

    def every_template(self, prefix: PipelineTemplate = ()) -> Iterator[PipelineTemplate]:
        for group in self._groups:
            longer = [(*prefix, (group,))]
            if prefix:
                longer.append((*prefix[:-1], (*prefix[-1], group)))
            for template in filter(self._inventory.holds, longer):
                yield template
                yield from self.every_template(template)

    def chain(self, groups: Iterable[int], per_host: int = MAX_STAGES) -> PipelineTemplate:
        """Make a template of these TP groups in order, on as few hosts as that allows."""
        segments: list[Segment] = []
        for group in groups:
            joined = (*segments[-1], group) if segments else ()
            if 0 < len(joined) <= per_host and self._inventory.fits_a_host(joined):
                segments[-1] += (group,)
            else:
                segments.append((group,))
        return tuple(segments)

    def uniform(self, depths: Sequence[int] = _DEPTHS) -> Iterator[PipelineTemplate]:
        for group, depth in product(self._groups, depths):
            yield self.chain([group] * depth)

    def rounded(self, stage_counts: Mapping[int, float]) -> Iterator[PipelineTemplate]:
        """Whole templates near a fractional one."""
        choices = [range(floor(count), ceil(count) + 1) for count in stage_counts.values()]
        for counts in islice(product(*choices), 32):
            groups = [g for g, n in zip(stage_counts, counts, strict=True) for _ in range(n)]
            yield from (self.chain(groups), self.chain(groups[::-1]))

    def as_many_as_fit(self, groups: Iterable[int], stock: Mapping[SlotKey, int]) -> list[int]:
        """Stages of the first group until its cards run out, then of the next, and so on."""
        left = Counter(stock)
        taken: list[int] = []
        for group in groups:
            needed = self._inventory.cards(((group,),))
            most = self._per_host(group) * len(self._inventory.groups[group].host.hosts)
            while needed <= left and len(taken) < MAX_STAGES and taken.count(group) < most:
                left -= needed
                taken.append(group)
        return taken

    def using_up(self, stock: Mapping[SlotKey, int]) -> Iterator[PipelineTemplate]:
        """Pipelines over these cards: for each zone and for all, at each degree, biggest first."""
        inventory = self._inventory
        degrees = sorted({len(inventory.groups[group].slots) for group in self._groups})
        zones = [None, *inventory.zones] if len(inventory.zones) > 1 else [None]
        for zone, degree in product(zones, degrees):
            suited = [
                group
                for group in sorted(self._groups, key=lambda g: -inventory.groups[g].free_bytes)
                if len(inventory.groups[group].slots) <= degree
                and zone in (None, inventory.groups[group].host.zone)
            ]
            taken = self.as_many_as_fit(suited, stock)
            for depth in {len(taken), *(depth for depth in _DEPTHS if depth < len(taken))}:
                yield self.chain(sorted(taken[:depth]))
                if depth > 2:  # the embedding and the head may need the two biggest
                    yield self.chain([taken[0], *sorted(taken[2:depth]), taken[1]])

    def neighbours(
        self,
        template: PipelineTemplate,
        spare: Sequence[HostClass],
        *,
        leave_zone: bool = False,
    ) -> Iterator[PipelineTemplate]:
        """Templates one edit away: a host's segment added, dropped, moved, merged or changed.

        New segments are on the first few `spare` classes of host, so that the work has a limit.
        """
        inventory = self._inventory
        zones = {inventory.host_of(segment).zone for segment in template}
        near = [host for host in spare if leave_zone or host.zone in zones][:_MOST_SPARE]
        fresh = [segment for segment in self._segments if inventory.host_of(segment) in near]
        for segment in fresh:
            yield canonical((*template[:-1], segment, template[-1]))
            yield canonical((*template, segment))
        for index in _distinct(template):
            before, segment, after = template[:index], template[index], template[index + 1 :]
            for replacement in [(), *((s,) for s in fresh), *self._edits(segment)]:
                yield canonical((*before, *replacement, *after))
            rest = before + after
            yield from (canonical((segment, *rest)), canonical((*rest, segment)))
            for other in _distinct(rest):
                yield canonical((*rest[:other], rest[other] + segment, *rest[other + 1 :]))

    def _edits(self, segment: Segment) -> Iterator[PipelineTemplate]:
        host = self._inventory.host_of(segment)
        local = [group for group in self._groups if self._inventory.groups[group].host is host]
        yield from (((*segment, group),) for group in local)
        for index in _distinct(segment):
            stage, rest = segment[index], segment[:index] + segment[index + 1 :]
            yield from ((rest,), (rest, (stage,)), ((stage, *rest),), ((*rest, stage),))
            for group in local:
                yield ((*rest[:index], group, *rest[index:]),)
                if rest:  # two stages become one
                    yield ((*rest[: index - 1 if index else 0], group, *rest[index or 1 :]),)
            for pair in product(local, repeat=2):
                if self._inventory.counts(pair) == self._inventory.counts((stage,)):
                    yield ((*rest[:index], *pair, *rest[index:]),)


def canonical(template: PipelineTemplate) -> PipelineTemplate:
    """Sorts the stages between the ends, which alone hold the embedding and the head."""
    template = tuple(filter(None, template))
    if len(template) <= 2:
        return template
    middle = sorted(
        (tuple(sorted(segment)) for segment in template[1:-1]), reverse=template[0] > template[-1]
    )
    return (template[0], *middle, template[-1])


def _distinct(items: Sequence[object]) -> list[int]:
    """The indices of the two ends, and of one item of each kind between them."""
    between = {item: index for index, item in enumerate(items[1:-1], start=1)}
    return sorted({0, len(items) - 1, *between.values()}) if items else []
