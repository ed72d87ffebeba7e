"""A plan on one screen."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.advice import ANY_FLEET, advice_report
from mixfleet.api.reports.efficiency import predicted_efficiency
from mixfleet.api.reports.formatting import (
    card_counts,
    card_ranges,
    counted,
    format_figure,
    format_ms,
    shell_path,
)
from mixfleet.api.reports.headline import against, cost_against_today
from mixfleet.api.reports.replicas import ReplicaMaps
from mixfleet.common.units import format_duration
from mixfleet.planner.explain.purchases import format_price
from mixfleet.planner.plan.schema import CANNOT_BE_SERVED, AnyPlan, Plan, SolverSummary
from mixfleet.planner.simulator.occupancy import served_share
from mixfleet.planner.workload.traffic import FEWEST_REPLAYED

_MOST_NAMED = 6  # replicas or sets of cards, in a row of the summary


def plan_report(
    plan: Plan,
    *,
    fleet_file: str = ANY_FLEET,
    verbose: bool = False,
    in_joint_plan: Collection[str] | None = None,
) -> RenderableType:
    """What stops the plan being served, and then the plan. `verbose` adds the solver's figures.

    `in_joint_plan` has the notes that the report for several models gives, with the idle cards.
    """
    entry = None if in_joint_plan is None else plan.name
    advice = advice_report(plan.advice, entry, fleet_file) if plan.advice else ()
    if in_joint_plan is not None:
        own = replace(plan, idle=(), notes=tuple(n for n in plan.notes if n not in in_joint_plan))
        return Group(*_heading(plan), ReplicaMaps(plan), _summary(own, verbose), *advice)
    first = (Text(note, "bold red") for note in blockers(plan))
    maps, summary = ReplicaMaps(plan), _summary(plan, verbose)
    return Group(*first, *_heading(plan), "", maps, "", summary, *advice)


def next_step(plan: AnyPlan, saved: Path | None) -> Text:
    """The command to run next, on the file that the plan was saved in."""
    file = shell_path(str(saved or "plan.json"))
    hosts = {host for replica in plan.replicas for host in replica.hosts}
    if blockers(plan):
        command = f"mixfleet simulate {file}"
    elif len(hosts) == 1:
        command = f"mixfleet serve {file}"
    elif all(each.engine.server == "vllm" for each in plan.models):
        command = f"mixfleet export {file} --to compose -o deploy"
    else:
        command = f"mixfleet serve {file} --ray auto"
    return Text.assemble(("Next: ", "bold"), "" if saved else f"add -o {file}, then ", command)


def blockers(plan: AnyPlan) -> list[str]:
    """The notes that say why it cannot be served."""
    notes = (note for each in plan.models for note in each.notes)
    return list(dict.fromkeys(note for note in notes if note.startswith(CANNOT_BE_SERVED)))


def loss_summary(plan: Plan) -> str | None:
    """What is left after the worst loss of hosts."""
    if not (loss := plan.worst_loss):
        return None
    hosts, left = " and ".join(loss.hosts), format_figure(loss.requests_per_s)
    if plan.survive:
        any_hosts = "any one host" if plan.survive == 1 else f"any {plan.survive} hosts"
        intact = format_figure(loss.intact_requests_per_s)
        return f"{left} requests/s hold with {any_hosts} lost, at worst {hosts}; {intact} with none"
    if not loss.max_context:
        return f"without {hosts}, no replica is left"
    if not loss.requests_per_s:
        return f"without {hosts}, the replicas that are left miss the targets"
    text = f"without {hosts}, about {left} requests/s are left"
    text += f" ({loss.requests_per_s / loss.intact_requests_per_s:.0%})"
    if loss.max_context < max(replica.limits.max_context for replica in plan.replicas):
        text += f", of up to {loss.max_context:,} tokens"
    return text


def likely_shortfall(plan: Plan) -> str | None:
    """A warning, if the plan holds what was asked of it but the low end of its range does not."""
    predicted, bursts = plan.predicted, plan.bursts
    needed = plan.rate or (bursts.recorded_requests_per_s if bursts else None)
    if not (plan.likely_range and needed):
        return None
    low = predicted.requests_per_s * plan.likely_range.low / predicted.output_tokens_per_s
    if not low < needed <= predicted.requests_per_s:
        return None
    wanted = f"{plan.rate:g} asked for" if plan.rate else f"{format_figure(needed)} of the trace"
    remedy = "add cards"
    if plan.objective == "cost":
        room = format_figure(needed * predicted.requests_per_s / low)
        remedy = f"plan for about {room} requests/s"
    return (
        f"Real cards may fall short: the likely range goes down to {format_figure(low)} "
        f"requests/s, below the {wanted}. Measure the plan before you rely on it, or {remedy}."
    )


def _current_summary(plan: Plan) -> str | None:
    """What today's deployment holds, and the way from there."""
    moves, today = transition_summary(plan), plan.baselines.get("current")
    if not (moves and today) or today.reason:
        return moves
    price = today.price_per_hour
    cost = "" if price is None else f", for {format_price(price)} an hour"
    return f"holds {format_figure(today.requests_per_s)} requests/s{cost} · {moves}"


def transition_summary(plan: Plan) -> str | None:
    """The replicas to keep, stop and start, on the way from today's deployment."""
    if not (moves := plan.transition):
        return None
    lines, stopped = [], [card_ranges(cards) for cards in moves.stop]
    for verb, names in (("keep", moves.keep), ("stop", stopped), ("start", moves.start)):
        if more := names[_MOST_NAMED:]:
            lines.append(f"{verb} {', '.join(names[:_MOST_NAMED])} and {len(more):,} more")
        elif names:
            lines.append(f"{verb} {', '.join(names)}")
    return " · ".join(lines)


def summary_table() -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    return table


def add_idle_rows(table: Table, plan: AnyPlan) -> None:
    for index, (reason, ids) in enumerate(idle_by_reason(plan).items()):
        which = card_ranges(ids) if len(ids) <= 4 else card_counts(plan.fleet, ids)
        table.add_row("" if index else "Idle", f"{which}: {reason}")


def idle_by_reason(plan: AnyPlan) -> dict[str, list[str]]:
    """The ids of the cards that the plan leaves idle, by the reason for it."""
    idle = defaultdict(list)
    for card in plan.idle:
        idle[card.reason].append(card.id)
    return idle


def bursts_summary(plan: Plan) -> str | None:
    """Whether the trace is held as it was recorded, how much it can grow, and what bursts cost."""
    if not (bursts := plan.bursts) or not (traffic := plan.workload.traffic):
        return None
    recorded = (
        f"As recorded, at a mean of {bursts.recorded_requests_per_s:.3g} requests/s, the trace"
    )
    if not bursts.holds_recorded:
        text = f"{recorded} is NOT held: the plan takes {100 * bursts.growth:.2g}% of that rate."
    elif bursts.growth < 1:
        text = f"{recorded} is held, but the plan promises {100 * bursts.growth:.2g}% of that rate."
    else:
        text = f"{recorded} is held, and can grow to {format_figure(bursts.growth)} times that."
    if bursts.steady_requests_per_s:
        cost = f"{bursts.cost:.0%}" if bursts.cost >= 0.005 else "nothing"
        steady = format_figure(bursts.steady_requests_per_s)
        text += (
            f" Its bursts cost {cost} against steady arrivals, at which {steady} requests/s hold."
        )
    if (served := served_share(traffic, plan.replicas)) < 1:
        text += f" These rates count the {1 - served:.1%} of requests that are too long to serve."
    if len(traffic) < FEWEST_REPLAYED:
        text += " So few requests say little of chance, so random arrivals must hold the rate too."
    if not traffic.is_whole:
        text += (
            f" It is judged by its busiest stretches: {len(traffic):,} of its "
            f"{traffic.recorded_requests:,} requests."
        )
    return text


def reuse_summary(plan: Plan) -> str | None:
    """How much of the prompts is cached, and how long one that misses waits."""
    if not (reuse := plan.reuse):
        return None
    if plan.workload.reuses_prefixes:
        text = f"{reuse.hit_rate:.0%} of prompt tokens hit"
        if any(replica.host_kv_tokens for replica in plan.replicas):
            text += f" ({reuse.host_hit_rate:.0%} in host memory)"
        text += f", of the {reuse.best_hit_rate:.0%} that could."
    else:
        text = (
            f"The {plan.workload.prefix_hit_rate:.0%} that is cached stands for one prefix, common "
            "to all prompts. For sessions, give --turns or a trace with hash_ids."
        )
    return (
        f"{text} A prompt of {reuse.miss_tokens:,} tokens that misses has a TTFT of "
        f"{format_ms(reuse.miss_ttft_ms)}, with no queue."
    )


def _heading(plan: Plan) -> Iterator[Text]:
    workload, targets, cards = plan.workload, plan.targets, len(plan.fleet.cards)
    yield Text.assemble(
        (f"{plan.name}: " if plan.name not in (None, plan.model.source) else "", "bold cyan"),
        (plan.model.source, "bold"),
        " on ",
        (plan.fleet.name, "bold"),
        f": {cards - len(plan.idle):,} of {cards:,} cards, {plan.engine.name} engine",
    )
    lengths = (
        f"{counted(round(workload.input_tokens), 'token')} in, {workload.output_tokens:,.0f} out"
    )
    parts = [f"{lengths} (mean of the trace)" if workload.trace else lengths]
    if sessions := workload.sessions:
        parts = [
            f"{sessions.turns:,} turns, {format_duration(sessions.think_time_s)} apart, of "
            f"{sessions.input_tokens:,} new tokens in and {sessions.output_tokens:,} out"
        ]
    if workload.prefix_hit_rate > 0:
        parts.append(f"{workload.prefix_hit_rate:.0%} cached")
    for name, seconds in (("TTFT", targets.ttft_s), ("TPOT", targets.tpot_s)):
        if seconds:
            parts.append(f"p{targets.percentile:g} {name} ≤ {format_duration(seconds)}")
    if plan.objective != "throughput":
        at_rate = f" at {plan.rate:g} requests/s" if plan.rate else ""
        parts.append(f"least {plan.objective}{at_rate}")
    yield Text(" · ".join(parts), "dim")


def _predicted(plan: Plan) -> Text:
    predicted, efficiency = plan.predicted, predicted_efficiency(plan)
    rate = f"{format_figure(predicted.requests_per_s)} requests/s"
    ttft = f"TTFT {format_ms(predicted.ttft_ms_p50)}, p99 {format_ms(predicted.ttft_ms_p99)}"
    if plan.workload.has_one_token_answers:
        return Text.assemble((rate, "bold"), f" · MFU {efficiency.mfu:.0%}\n{ttft}")
    return Text.assemble(
        (f"{format_figure(predicted.output_tokens_per_s)} tokens/s", "bold"),
        f" at {rate} · {format_figure(efficiency.tokens_per_gpu_s)} a card"
        f"{' in use' if plan.idle else ''} · MFU {efficiency.mfu:.0%}\n{ttft}"
        f" · TPOT {format_ms(predicted.tpot_ms_p50)}, p99 {format_ms(predicted.tpot_ms_p99)}"
        f" · ITL p99 {format_ms(predicted.itl_ms_p99)}",
    )


def _solver_figures(solver: SolverSummary) -> Text:
    text = f"{format_figure(solver.objective)} requests/s by its own formulas, with no headroom"
    if solver.best and solver.best > 1.005 * solver.objective:
        text += f", and {format_figure(solver.best)} for the placement that it rates highest"
    share = solver.objective / solver.bound if solver.bound else 1
    text += f": {share:.0%} of the upper bound, {format_figure(solver.bound)}."
    return Text(f"{text}\nThe bound covers: {solver.family}")


def _baseline_lines(plan: Plan) -> Iterator[str]:
    running = {name: each for name, each in plan.baselines.items() if each.output_tokens_per_s}
    ours, tokens = plan.predicted, plan.workload.output_tokens
    if plan.objective == "latency":  # it is predicted below its capacity, and so are they
        times = (
            f"{name} {format_ms(each.at_same_rate.answer_ms(tokens))}"
            if each.at_same_rate
            else f"{name} holds only {format_figure(each.requests_per_s)} requests/s"
            for name, each in running.items()
        )
        yield " · ".join(
            [f"an answer takes {format_ms(ours.answer_ms(tokens))} at this rate", *times]
        )
    else:
        if plan.objective == "cost" and "current" in running:
            del running["current"]  # it has cards of its own
            cost = cost_against_today(plan)
            yield f"costs {against(cost.plans, cost.todays)} current"
        if gains := " · ".join(
            f"{ours.output_tokens_per_s / each.output_tokens_per_s:.2f}× {name}"  # noqa: RUF001
            for name, each in running.items()
        ):
            yield f"on the same cards, serves {gains}" if plan.objective == "cost" else gains
    yield from (f"{name} cannot run: {b.reason}" for name, b in plan.baselines.items() if b.reason)


def _summary(plan: Plan, verbose: bool) -> Table:
    by_request = plan.workload.has_one_token_answers
    table = summary_table()
    table.add_row("Predicted", _predicted(plan))
    if likely := plan.likely_range:
        unit = "requests/s" if by_request else "tokens/s"
        text = f"{format_figure(likely.low)} to {format_figure(likely.high)} {unit}"
        if likely.unmeasured:
            text += f", with no measurement of {', '.join(likely.unmeasured)}"
        table.add_row("Likely", Text(text))
    if shortfall := likely_shortfall(plan):
        table.add_row("", Text(shortfall, "yellow"))
    if bursts := bursts_summary(plan):
        table.add_row("Traffic", Text(bursts))
    if reuse := reuse_summary(plan):
        table.add_row("Prefixes", Text(reuse))
    if price := plan.price:
        each = f"{format_price(price.per_million_output_tokens)} for a million output tokens"
        if by_request and price.per_thousand_requests is not None:
            each = f"{format_price(price.per_thousand_requests)} for a thousand requests"
        table.add_row("Price", f"{format_price(price.per_hour)} an hour, or {each}")
    if plan.baselines:
        table.add_row("Baselines", "\n".join(_baseline_lines(plan)))
    if moves := _current_summary(plan):
        table.add_row("Current", Text(moves))
    if loss := loss_summary(plan):
        table.add_row("Host loss", Text(loss))
    if verbose:
        table.add_row("Solver", _solver_figures(plan.solver))
    add_idle_rows(table, plan)
    if notes := [note for note in plan.notes if note not in blockers(plan)]:
        table.add_row("Notes", Text(" ".join(notes), "dim"))
    return table
