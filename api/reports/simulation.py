"""A simulation's figures, laid out for a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import Group
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import facts_table, figures_table, format_ms
from mixfleet.common.units import format_duration
from mixfleet.planner.plan.losses import survivors
from mixfleet.planner.plan.placement import Stage
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.metrics import Simulation

MAX_REPLICA_ROWS = 10
MAX_LINKS = 3
FEW_REQUESTS = 20


def simulation_report(plan: Plan, run: Simulation, without: Sequence[str] = ()) -> Group:
    lost = f", without {', '.join(without)}" if without else ""
    title = Text.assemble(
        ("Simulated", "bold"), f"  {plan.model.source} on {plan.fleet.name}{lost}"
    )
    plan = replace(plan, replicas=tuple(survivors(plan.replicas, without)))
    facts = facts_table(_facts(plan, run))
    return Group(title, "", facts, "", _latencies(run), "", _busy_shares(plan, run))


def simulation_warnings(run: Simulation) -> Iterator[str]:
    if not run.stable:
        yield (
            "queues kept growing, so this load is more than the plan holds. "
            "Time to first token would be higher still in a longer run."
        )
    if run.requests < FEW_REQUESTS:
        yield (
            f"rates and percentiles from fewer than {FEW_REQUESTS} requests are mostly chance. "
            "Send more to see what the plan holds."
        )
    if run.rejected:
        yield (
            f"{run.rejected:,} of {run.requests:,} requests are longer than any replica holds, "
            "and are left out of every figure. Plan with a higher --max-context to serve them."
        )


def _facts(plan: Plan, run: Simulation) -> Iterator[tuple[str, str]]:
    measured = "in steady state" if run.steady_state else "from first to last"
    yield "Requests", f"{run.requests:,}, with rates over {run.measured_s:,.1f} s {measured}"
    if run.replicas_simulated < len(plan.replicas):
        yield "Replicas", f"{run.replicas_simulated:,} stand for all {len(plan.replicas):,}"
    if run.offered_requests_per_s:
        yield "Offered", f"{run.offered_requests_per_s:,.2f} requests/s"
    tokens = f"{run.output_tokens_per_s:,.0f} output tokens/s"
    yield "Served", f"{run.requests_per_s:,.2f} requests/s, {tokens}"
    if run.goodput_requests_per_s is not None:
        yield "Goodput", f"{run.goodput_requests_per_s:,.2f} requests/s within the targets"
        yield "Targets", _verdict(run)
    per_card = f"{run.tokens_per_gpu_s:,.1f} tokens per GPU-second"
    if plan.idle:
        per_card += ", idle cards included"
    yield "Efficiency", f"MFU {run.mfu:.1%}, MBU {run.mbu:.1%}, {per_card}"
    hits = f"{run.prefix_hit_rate:.0%} prefix hits"
    if any(replica.host_kv_tokens for replica in plan.replicas):
        hits += f" ({run.host_hit_rate:.0%} from host memory)"
    yield "KV cache", f"{run.preemptions:,} preemptions, {hits}"
    if busiest := sorted(run.link_busy.items(), key=lambda item: -item[1])[:MAX_LINKS]:
        yield "Busiest links", ", ".join(f"{link} {busy:.0%}" for link, busy in busiest)


def _verdict(run: Simulation) -> str:
    targets = run.targets
    figures = (
        f"p{targets.percentile:g} {name} {format_ms(ms)} of {format_duration(target_s)}"
        for name, ms, target_s in (
            ("TTFT", run.ttft_ms_at_percentile, targets.ttft_s),
            ("TPOT", run.tpot_ms_at_percentile, targets.tpot_s),
        )
        if target_s
    )
    queues = "" if run.stable else ", with growing queues"
    return f"{'met' if run.targets_met else 'missed'}: {', '.join(figures)}{queues}"


def _latencies(run: Simulation) -> Table:
    table = figures_table("Latency", "p50", "p99")
    for name, *milliseconds in (
        ("Time to first token", run.ttft_ms_p50, run.ttft_ms_p99),
        ("Time per output token", run.tpot_ms_p50, run.tpot_ms_p99),
        ("Gap between tokens", run.itl_ms_p50, run.itl_ms_p99),
    ):
        if any(milliseconds):  # answers of one token have no gaps
            table.add_row(name, *map(format_ms, milliseconds))
    return table


def _busy_shares(plan: Plan, run: Simulation) -> Table:
    """How busy each stage is. The cards of a stage work in step, so they have one figure."""

    simulated = [replica for replica in plan.replicas if replica.ranks[0].id in run.card_busy]
    table = Table(
        "Replica", "Busy share of each stage", box=None, pad_edge=False, header_style="dim"
    )
    for replica in simulated[:MAX_REPLICA_ROWS]:
        stages = (f"{_cards(s)} {run.card_busy[s.cards[0].id]:.0%}" for s in replica.stages)
        table.add_row(replica.name, " > ".join(stages))
    if more := len(simulated[MAX_REPLICA_ROWS:]):
        table.add_row("", Text(f"and {more:,} more; --json lists every card", "dim"))
    return table


def _cards(stage: Stage) -> str:
    """a100/0,1 for a100/0 and a100/1."""
    return ",".join([stage.cards[0].id, *(rank.id.rpartition("/")[2] for rank in stage.cards[1:])])
