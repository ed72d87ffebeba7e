"""A plan for several models on one screen: how the fleet is divided, and then each model."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import card_counts, figures_table, format_figure
from mixfleet.api.reports.plan import (
    add_idle_rows,
    blockers,
    plan_report,
    summary_table,
)
from mixfleet.planner.explain.purchases import format_price, purchase_words
from mixfleet.planner.plan.schema import AnyPlan, JointPlan, Plan


def any_plan_report(plan: AnyPlan, fleet_file: str, *, verbose: bool = False) -> RenderableType:
    if isinstance(plan, Plan):
        return plan_report(plan, fleet_file=fleet_file, verbose=verbose)
    common = common_notes(plan)
    parts: list[RenderableType] = [Text(note, "bold red") for note in blockers(plan)]
    for each in models_with_objective(plan):
        parts += [plan_report(each, verbose=verbose, in_joint_plan=common), ""]
    return Group(*parts, *_overview(plan), _summary(plan, common, verbose))


def models_with_objective(plan: JointPlan) -> list[Plan]:
    """Each model's plan under the common objective, by which it is compared with today's."""
    return [replace(each, objective=plan.objective) for each in plan.models]


def common_notes(plan: JointPlan) -> list[str]:
    """The notes that every model has, which are given once."""
    return [note for note in plan.models[0].notes if all(note in p.notes for p in plan.models)]


def shortfalls(plan: JointPlan) -> list[str]:
    """A sentence for each model that holds less than its rate."""
    return [
        f"{each.name} falls short: it holds {format_figure(each.predicted.requests_per_s)} of "
        f"the {each.rate:g} requests/s asked for."
        for each in plan.models
        if each.headroom < 1
    ]


def _baseline_lines(plan: JointPlan) -> Iterator[str]:
    for name, baseline in plan.baselines.items():
        if baseline.reason:
            yield f"{name} cannot run: {baseline.reason}"
        elif plan.objective == "cost" and baseline.price_per_hour is not None:
            price = f"{format_price(baseline.price_per_hour)} an hour"
            yield f"{name} costs {price}, for a headroom of {format_figure(baseline.headroom)}"
        else:
            gain = f"{plan.headroom / baseline.headroom:.2f}×"  # noqa: RUF001
            yield f"{gain} {name}, whose headroom is {format_figure(baseline.headroom)}"


def _overview(plan: JointPlan) -> Iterator[RenderableType]:
    cards = f"{len(plan.cards_in_use):,} of {len(plan.fleet.cards):,} cards"
    goal = ", least cost" if plan.objective == "cost" else ""
    yield Text.assemble(
        ("All models", "bold"), " on ", (plan.fleet.name, "bold"), f": {cards}{goal}"
    )
    table = figures_table("Model", "Asked, req/s", "Holds", "Headroom", "A host lost")
    table.add_column("Cards")
    for each in plan.models:
        loss = each.worst_loss
        table.add_row(
            each.name,
            format_figure(each.rate or 0),
            format_figure(each.predicted.requests_per_s),
            Text(format_figure(each.headroom), "bold red" if each.headroom < 1 else ""),
            ""
            if not loss
            else f"{'' if loss.simulated else '~'}{format_figure(loss.requests_per_s)}",
            card_counts(plan.fleet, sorted(each.cards_in_use)),
        )
    yield table
    yield from (Text(sentence, "bold red") for sentence in shortfalls(plan))


def _summary(plan: JointPlan, common: list[str], verbose: bool) -> Table:
    table, headroom = summary_table(), format_figure(plan.headroom)
    meaning = "all the rates can grow together by that factor"
    if plan.headroom < 1:
        meaning = "that share of all the rates is held"
    table.add_row("Headroom", Text.assemble((headroom, "bold"), f", simulated: {meaning}"))
    for index, purchase in enumerate(plan.purchases):
        holds = f"a headroom of {format_figure(purchase.holds)}"
        table.add_row("Or" if index else "To buy", f"{purchase_words(purchase)}: {holds}")
    if plan.price_per_hour is not None:
        table.add_row("Price", f"{format_price(plan.price_per_hour)} an hour")
    if plan.baselines:
        table.add_row("Baselines", "\n".join(_baseline_lines(plan)))
    if verbose:
        solver = plan.solver
        figures = f"a headroom of {format_figure(solver.objective)} by its own formulas"
        share = solver.objective / solver.bound
        bound = f"{share:.0%} of the upper bound, {format_figure(solver.bound)}"
        table.add_row("Solver", f"{figures}: {bound}.\nThe bound covers: {solver.family}")
    add_idle_rows(table, plan)
    if notes := [*plan.notes, *common]:
        table.add_row("Notes", Text(" ".join(notes), "dim"))
    return table
