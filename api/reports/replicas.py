"""A plan's replicas, drawn. Those that are alike share a row, and so do stages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from mixfleet.api.reports.formatting import card_ranges, counted, ranges_by_host, span_of
from mixfleet.planner.plan.placement import Memory, Rank, Replica, Stage, length
from mixfleet.planner.plan.schema import Plan

_MOST_MAP_CELLS, _FEWEST_MAP_CELLS, _BAR_CELLS = 16, 6, 10
_MOST_GROUPS, _MOST_ROWS = 6, 15  # shown in full; the JSON has the rest
_MOST_RUNS = 4  # of replicas that get a group's KV
_WHOLE_PLAN_ROWS = 16  # since the line that names the rest is then not needed
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue", "red")
_PARTS = (("█", "weights", "blue"), ("▓", "KV", "green"), ("░", "workspace", "yellow"))


@dataclass(frozen=True, eq=False)
class ReplicaGroup:
    """Replicas that differ only in which cards they have, so that one drawing stands for all."""

    replicas: Sequence[Replica]
    bottleneck: str | None = None

    @property
    def first(self) -> Replica:
        return self.replicas[0]

    @property
    def names(self) -> list[str]:
        return [replica.name for replica in self.replicas]

    @property
    def share(self) -> float:
        return sum(replica.share for replica in self.replicas)


@dataclass(frozen=True)
class ReplicaMaps:
    """Draws the groups that serve the most. Their layer maps narrow to fit the terminal."""

    plan: Plan

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        groups = _groups(self.plan)
        types = dict.fromkeys(rank.type for group in groups for rank in group.first.ranks)
        colours = dict(zip(types, cycle(_COLOURS)))

        def lines(some: Sequence[ReplicaGroup], map_cells: int) -> dict[ReplicaGroup, list[Text]]:
            return _aligned(
                {g: list(_stage_rows(self.plan, g.replicas, colours, map_cells)) for g in some}
            )

        shown = _busiest(lines(groups, _MOST_MAP_CELLS))
        excess = len(lines(shown, _MOST_MAP_CELLS)[shown[0]][0]) - options.max_width
        map_cells = max(_MOST_MAP_CELLS - max(excess, 0), _FEWEST_MAP_CELLS)
        for group, rows in lines(shown, map_cells).items():
            yield _title(group)
            yield from rows
            if targets := runs_of(self.plan, group.first.hands_off_to):
                yield Padding(Text(f"sends KV to {targets}"), (0, 0, 0, 2), expand=False)
            if group.bottleneck:
                text = Text(f"bottleneck: {group.bottleneck}", "dim")
                yield Padding(text, (0, 0, 0, 2), expand=False)
        if rest := [r for group in groups if group not in shown for r in group.replicas]:
            share = sum(replica.share for replica in rest if replica.role != "decode")
            cards = sum(len(replica.ranks) for replica in rest)
            more, on = counted(len(rest), "more replica"), counted(cards, "card")
            yield Text(f"{more} on {on}, {share:.0%} of requests: see --html or --json")
        if split := sum(r.share for r in self.plan.replicas if r.role == "prefill"):
            twice = f"{split:.0%} of requests count twice above: once to prefill, once to decode"
            yield Text(f"  {twice}", "dim")
        legend = Text("  ").join(Text(f"{glyph} {part}", colour) for glyph, part, colour in _PARTS)
        yield Text("  Layers, cards (+ more hosts), GiB a card: ", "dim") + legend


def _groups(plan: Plan) -> list[ReplicaGroup]:
    """A group for each bottleneck and each set of KV targets, and for each replica with none."""
    unplaced = {replica.name: replica for replica in plan.replicas}
    groups = []
    for bottleneck in plan.bottlenecks:
        by_targets = defaultdict(list)
        for replica in (unplaced.pop(name) for name in bottleneck.replicas if name in unplaced):
            by_targets[replica.hands_off_to].append(replica)
        groups += [ReplicaGroup(some, bottleneck.reason) for some in by_targets.values()]
    return groups + [ReplicaGroup([replica]) for replica in unplaced.values()]


def kv_senders(plan: Plan) -> dict[str, tuple[str, ...]]:
    """The prefill replicas that feed each decode replica."""
    senders = defaultdict(list)
    for replica in plan.replicas:
        for target in replica.hands_off_to:
            senders[target].append(replica.name)
    return {name: tuple(some) for name, some in senders.items()}


def runs_of(plan: Plan, names: Iterable[str], most: int = _MOST_RUNS) -> str:
    """Some replicas, as runs of neighbours in the plan, such as "r0-r3 (4), r7"."""
    named = set(names)
    by_named = groupby((replica.name for replica in plan.replicas), key=named.__contains__)
    runs = [span_of(list(run)) for is_named, run in by_named if is_named]
    if len(runs) > most:
        return f"{', '.join(runs[:most])} and more, {len(named):,} in all"
    return ", ".join(runs)


def _busiest(rows: dict[ReplicaGroup, list[Text]]) -> list[ReplicaGroup]:
    """Pick the groups to draw: as many as fit, and one of each role, in the plan's order."""

    def height(groups: Iterable[ReplicaGroup]) -> int:
        return sum(2 + (group.first.role == "prefill") + len(rows[group]) for group in groups)

    if height(rows) <= _WHOLE_PLAN_ROWS:
        return list(rows)
    ranked = sorted(rows, key=lambda group: -group.share)
    shown = list({group.first.role: group for group in reversed(ranked)}.values())
    for group in ranked:
        more = {*shown, group}
        if len(more) > _MOST_GROUPS or height(more) > _MOST_ROWS:
            break
        shown.append(group)
    return [group for group in rows if group in shown]


def _aligned(rows: dict[ReplicaGroup, list[list[Text]]]) -> dict[ReplicaGroup, list[Text]]:
    columns = zip(*(row for some in rows.values() for row in some), strict=True)
    widths = [max(map(len, cells)) for cells in columns]

    def line(row: Sequence[Text]) -> Text:
        cells = (cell + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True))
        return Text("  ") + Text(" ").join(cells)

    return {group: list(map(line, some)) for group, some in rows.items()}


def _title(group: ReplicaGroup) -> Text:
    first, limits = group.first, group.first.limits
    parts = [f"{group.share:.0%}" if first.role == "both" else f"{group.share:.0%} {first.role}"]
    parts.append(first.weights if first.kv == first.weights else f"{first.weights}, {first.kv} KV")
    if speculation := first.speculation:
        parts.append(f"{speculation.draft.rpartition('/')[2]} drafts {speculation.tokens}")
    in_host = f", {_short(first.host_kv_tokens)} in host" if first.host_kv_tokens else ""
    parts += [
        f"{limits.max_sequences} seqs",
        f"{limits.microbatches}×{limits.max_batch_tokens} tokens/step",  # noqa: RUF001
        f"{_short(limits.kv_tokens)} KV{in_host}",
        f"{_short(limits.max_context)} context",
    ]
    return Text.assemble((span_of(group.names), "bold"), " ", " · ".join(parts))


def _short(tokens: int) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if tokens >= size:
            return f"{tokens / size:.{1 if tokens < 10 * size else 0}f}{unit}"
    return str(tokens)


def _stage_rows(
    plan: Plan, replicas: Sequence[Replica], colours: dict[str, str], map_cells: int
) -> Iterator[list[Text]]:
    """A row for each run of stages on like cards, or for each card where a stage's are unlike."""
    total = len(plan.model.architecture.layers)

    def cards_of(stage: Stage) -> list[tuple[str, int]]:
        return [(rank.type, length(rank.heads)) for rank in stage.cards]

    by_position = zip(*(replica.stages for replica in replicas), strict=False)
    for _, run in groupby(by_position, key=lambda alike: cards_of(alike[0])):
        positions = list(run)
        stages = [alike[0] for alike in positions]
        start, end, degree = stages[0].layers[0], stages[-1].layers[1], len(stages[0].cards)
        ranks = [rank for alike in positions for stage in alike for rank in stage.cards]
        for index, name in enumerate(dict.fromkeys(rank.type for rank in ranks)):
            same = [rank for rank in ranks if rank.type == name]
            fullest = max(same, key=lambda r: r.memory.used_bytes / r.memory.usable_bytes).memory
            layout = [f"{axis}{n}" for axis, n in (("TP", degree), ("PP", len(stages))) if n > 1]
            yield [
                _layer_map(stages, total, colours[name], map_cells),
                Text("" if index else f"{start}-{end - 1}" if end - start > 1 else str(start)),
                Text(" ".join([name, *layout]), colours[name]),
                Text(_few(_card_list(same, stages if len(replicas) == 1 else []))),
                _memory_bar(fullest),
                Text(f"{_gib(fullest.used_bytes)}/{_gib(fullest.usable_bytes)}", "dim"),
            ]


def _card_list(ranks: Sequence[Rank], stages: Sequence[Stage]) -> list[str]:
    """The cards by host, or by stage where they are not neighbours, so that their pairing shows."""
    apart = [card_ranges([rank.id for rank in stage.cards if rank in ranks]) for stage in stages]
    if any("," in cards for cards in apart):
        return [" ".join(apart[:2]), *apart[2:]]
    return ranges_by_host([rank.id for rank in ranks])


def _few(hosts: Sequence[str]) -> str:
    return hosts[0] if len(hosts) == 1 else f"{hosts[0]} +{len(hosts) - 1:,}"


def _gib(size_bytes: int) -> str:
    gib = size_bytes / 2**30
    return f"{gib:.{0 if gib >= 9.95 else 1 if gib >= 1 else 2}f}"


def _layer_map(stages: Iterable[Stage], total: int, colour: str, width: int) -> Text:
    """The model from left to right. Neighbouring stages take turns in shade."""
    cells = [("·", "dim")] * width
    for stage, glyph in zip(stages, cycle("█▒")):
        start, end = (round(width * layer / total) for layer in stage.layers)
        start = min(start, width - 1)
        cells[start : max(end, start + 1)] = [(glyph, colour)] * max(end - start, 1)
    return Text.assemble(*cells)


def _memory_bar(memory: Memory) -> Text:
    bar, filled = Text(), 0
    sizes = (memory.weights_bytes, memory.kv_bytes, memory.workspace_bytes)
    for (glyph, _, colour), size in zip(_PARTS, sizes, strict=True):
        filled += size
        bar.append(glyph * (round(_BAR_CELLS * filled / memory.usable_bytes) - len(bar)), colour)
    return bar + Text("·" * (_BAR_CELLS - len(bar)), "dim")
