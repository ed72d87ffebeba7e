"""A plan on one screen."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.names import card_ranges
from mixfleet.api.reports.replicas import ReplicaMaps
from mixfleet.common.units import format_duration
from mixfleet.planner.plan.schema import Advice, Plan


def plan_report(plan: Plan) -> RenderableType:
    return Group(
        *_heading(plan),
        "",
        ReplicaMaps(plan),
        "",
        _summary(plan),
        *(_advice(plan.advice) if plan.advice else []),
    )


def _heading(plan: Plan) -> Iterator[Text]:
    workload, targets, cards = plan.workload, plan.targets, len(plan.fleet.cards)
    yield Text.assemble(
        (plan.model.source, "bold"),
        " on ",
        (plan.fleet.name, "bold"),
        f": {cards - len(plan.idle):,} of {cards:,} cards, {plan.engine.name} engine",
    )
    lengths = f"{workload.input_tokens:,.0f} tokens in, {workload.output_tokens:,.0f} out"
    parts = [f"{lengths} (mean of the trace)" if workload.trace else lengths]
    parts += [f"{workload.prefix_hit_rate:.0%} cached"] * (workload.prefix_hit_rate > 0)
    for name, seconds in (("TTFT", targets.ttft_s), ("TPOT", targets.tpot_s)):
        parts += [f"p{targets.percentile:g} {name} ≤ {format_duration(seconds)}"] if seconds else []
    if plan.objective != "throughput":
        parts += [
            f"least {plan.objective}" + (f" at {plan.rate:g} requests/s" if plan.rate else "")
        ]
    yield Text(" · ".join(parts), "dim")


def _summary(plan: Plan) -> Table:
    predicted, solver = plan.predicted, plan.solver
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", no_wrap=True)
    table.add_column()

    def ms(value: float) -> str:
        return format_duration(value / 1000)

    table.add_row(
        "Predicted",
        Text.assemble(
            (f"{_figure(predicted.output_tokens_per_s)} tokens/s", "bold"),
            f" at {_figure(predicted.requests_per_s)} requests/s"
            f" · {_figure(predicted.tokens_per_gpu_s)} a card · MFU {predicted.mfu:.0%}\n"
            f"TTFT {ms(predicted.ttft_ms_p50)}, p99 {ms(predicted.ttft_ms_p99)}"
            f" · TPOT {ms(predicted.tpot_ms_p50)}, p99 {ms(predicted.tpot_ms_p99)}"
            f" · ITL p99 {ms(predicted.itl_ms_p99)}",
        ),
    )
    if price := plan.price:
        per_million = f"{price.per_million_output_tokens:.3g} for a million output tokens"
        table.add_row("Price", f"{price.per_hour:,.2f} an hour, or {per_million}")
    # A plan for latency is shown below its capacity, so a ratio of throughputs would mislead.
    if plan.baselines and plan.objective != "latency":
        ratios = [
            f"{predicted.output_tokens_per_s / baseline.output_tokens_per_s:.2f}× {name}"  # noqa: RUF001
            for name, baseline in plan.baselines.items()
            if baseline.output_tokens_per_s
        ]
        failed = [
            f"{name} cannot run: {b.reason}" for name, b in plan.baselines.items() if b.reason
        ]
        table.add_row("Baselines", "\n".join(filter(None, [" · ".join(ratios), *failed])))
    share = solver.objective / solver.bound if solver.bound else 1
    table.add_row(
        "Solver",
        f"{_figure(solver.objective)} requests/s in its own model: "
        f"{share:.0%} of the upper bound, {_figure(solver.bound)}",
    )
    reasons: dict[str, list[str]] = defaultdict(list)
    for card in plan.idle:
        reasons[card.reason].append(card.id)
    for index, (reason, ids) in enumerate(reasons.items()):
        types = Counter(plan.fleet.cards[card].type.name for card in ids)
        which = (
            card_ranges(ids) if len(ids) <= 4 else ", ".join(f"{n:,} {t}" for t, n in types.items())
        )
        table.add_row("" if index else "Idle", f"{which}: {reason}")
    if plan.notes:
        table.add_row("Notes", Text(" ".join(plan.notes), "dim"))
    return table


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _advice(advice: Advice) -> Iterator[RenderableType]:
    table = Table("What if", "Predicted throughput", box=None, pad_edge=False)
    for what_if in advice.what_ifs:
        extra = what_if.extra_price_per_hour
        table.add_row(
            what_if.move, f"{what_if.gain:+.0%}" + (f" for {extra:.2f} an hour" if extra else "")
        )
    yield from ("", table, Text(advice.verdict, "bold"))
