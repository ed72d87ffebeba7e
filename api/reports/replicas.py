"""A plan's replicas, drawn. Those that are alike share a row, and so do stages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from mixfleet.api.reports.names import card_ranges, ranges_by_host, span_of
from mixfleet.planner.plan.placement import Memory, Rank, Replica, Stage, length
from mixfleet.planner.plan.schema import Plan

_MOST_MAP_CELLS, _FEWEST_MAP_CELLS, _BAR_CELLS = 16, 6, 10
_MOST_KINDS, _MOST_ROWS = 6, 18  # shown in full; the JSON has the rest
_WHOLE_PLAN_ROWS = 24  # it is worth a few more to leave nothing out
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue", "red")
_PARTS = (("█", "weights", "blue"), ("▓", "KV", "green"), ("░", "workspace", "yellow"))


@dataclass(frozen=True, eq=False)
class _Kind:
    replicas: Sequence[Replica]
    bottleneck: str

    @property
    def share(self) -> float:
        return sum(replica.share for replica in self.replicas)


@dataclass(frozen=True)
class ReplicaMaps:
    """The kinds that serve the most. Their layer maps narrow to fit the terminal."""

    plan: Plan

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        kinds = _kinds(self.plan)
        types = dict.fromkeys(rank.type for kind in kinds for rank in kind.replicas[0].ranks)
        colours = dict(zip(types, cycle(_COLOURS)))

        def lines(some: Sequence[_Kind], map_cells: int) -> dict[_Kind, list[Text]]:
            return _aligned(
                {k: list(_stage_rows(self.plan, k.replicas, colours, map_cells)) for k in some}
            )

        shown = _busiest(lines(kinds, _MOST_MAP_CELLS))
        excess = len(lines(shown, _MOST_MAP_CELLS)[shown[0]][0]) - options.max_width
        map_cells = max(_MOST_MAP_CELLS - max(excess, 0), _FEWEST_MAP_CELLS)
        for kind, rows in lines(shown, map_cells).items():
            yield _title(kind.replicas)
            yield from rows
            if kind.bottleneck:
                text = Text(f"bottleneck: {kind.bottleneck}", "dim")
                yield Padding(text, (0, 0, 0, 2), expand=False)
        if rest := [replica for kind in kinds if kind not in shown for replica in kind.replicas]:
            share = sum(replica.share for replica in rest if replica.role != "decode")
            cards = sum(len(replica.ranks) for replica in rest)
            more = f"{len(rest):,} more replica{'s' * (len(rest) > 1)}"
            on = f"{cards:,} card{'s' * (cards > 1)}"
            yield Text(f"{more} on {on}, {share:.0%} of requests: see --html or --json")
        legend = Text("  ").join(Text(f"{glyph} {part}", colour) for glyph, part, colour in _PARTS)
        yield Text("  Layers, cards (+ more hosts), GiB a card: ", "dim") + legend


def _kinds(plan: Plan) -> list[_Kind]:
    named = {replica.name: replica for replica in plan.replicas}
    kinds = [
        _Kind([named.pop(name) for name in bottleneck.replicas if name in named], bottleneck.reason)
        for bottleneck in plan.bottlenecks
    ]
    return [kind for kind in kinds if kind.replicas] + [_Kind([r], "") for r in named.values()]


def _busiest(rows: dict[_Kind, list[Text]]) -> list[_Kind]:
    """As many as fit, and at least one of each role, in the plan's order."""

    def height(kinds: Iterable[_Kind]) -> int:
        return sum(2 + len(rows[kind]) for kind in kinds)

    if height(rows) <= _WHOLE_PLAN_ROWS:
        return list(rows)
    ranked = sorted(rows, key=lambda kind: -kind.share)
    shown = list({kind.replicas[0].role: kind for kind in reversed(ranked)}.values())
    for kind in ranked:
        more = {*shown, kind}
        if len(more) > _MOST_KINDS or height(more) > _MOST_ROWS:
            break
        shown.append(kind)
    return [kind for kind in rows if kind in shown]


def _aligned(rows: dict[_Kind, list[list[Text]]]) -> dict[_Kind, list[Text]]:
    columns = zip(*(row for some in rows.values() for row in some), strict=True)
    widths = [max(map(len, cells)) for cells in columns]

    def line(row: Sequence[Text]) -> Text:
        cells = (cell + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True))
        return Text("  ") + Text(" ").join(cells)

    return {kind: list(map(line, some)) for kind, some in rows.items()}


def _title(replicas: Sequence[Replica]) -> Text:
    first, limits = replicas[0], replicas[0].limits
    name = span_of([replica.name for replica in replicas])
    parts = [
        f"{sum(replica.share for replica in replicas):.0%}"
        + f" {first.role}" * (first.role != "both")
    ]
    parts.append(first.weights if first.kv == first.weights else f"{first.weights}, {first.kv} KV")
    if speculation := first.speculation:
        parts.append(f"{speculation.draft.rpartition('/')[2]} drafts {speculation.tokens}")
    parts += [
        f"{limits.max_sequences} seqs",
        f"{limits.microbatches}×{limits.max_batch_tokens} tokens/step",  # noqa: RUF001
        f"{_short(limits.kv_tokens)} KV",
        f"{_short(limits.max_context)} context",
    ]
    return Text.assemble((name, "bold"), " ", " · ".join(parts))


def _short(tokens: int) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if tokens >= size:
            return f"{tokens / size:.{int(tokens < 10 * size)}f}{unit}"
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
            layout = [f"TP{degree}"] * (degree > 1) + [f"PP{len(stages)}"] * (len(stages) > 1)
            yield [
                _layer_map(stages, total, colours[name], map_cells),
                Text("" if index else f"{start}-{end - 1}" if end - start > 1 else str(start)),
                Text(" ".join([name, *layout]), colours[name]),
                Text(_few(_card_list(same, stages if len(replicas) == 1 else []))),
                _memory_bar(fullest),
                Text(f"{_gib(fullest.used_bytes)}/{_gib(fullest.usable_bytes)}", "dim"),
            ]


def _card_list(ranks: Sequence[Rank], stages: Sequence[Stage]) -> list[str]:
    """By host. Stages whose cards are not neighbours stay apart, so that their pairing shows."""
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
