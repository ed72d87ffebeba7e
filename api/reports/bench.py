"""A run of `bench`, for a terminal or as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from statistics import fmean

from rich.console import Group
from rich.table import Table
from rich.text import Text

from mixfleet.api.bench.run import Bench
from mixfleet.api.reports.formatting import counted, facts_table, figures_table, format_ms
from mixfleet.common.units import format_duration
from mixfleet.planner.plan.file import plan_to_document

MAX_CAUSES = 3
NOTABLE_LAG_S = 0.1
LENGTH_TOLERANCE = 0.1
FAR_FROM_PREDICTED = 1.25  # as a factor, either way


_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "requests_per_s": ("Requests/s", "{:,.2f}".format),
    "output_tokens_per_s": ("Output tokens/s", "{:,.1f}".format),
    "ttft_ms_p50": ("Time to first token, p50", format_ms),
    "ttft_ms_p99": ("Time to first token, p99", format_ms),
    "tpot_ms_p50": ("Time per output token, p50", format_ms),
    "tpot_ms_p99": ("Time per output token, p99", format_ms),
    "itl_ms_p50": ("Gap between tokens, p50", format_ms),
    "itl_ms_p99": ("Gap between tokens, p99", format_ms),
    "mfu": ("MFU", "{:.1%}".format),
    "tokens_per_gpu_s": ("Tokens per GPU-second", "{:,.1f}".format),
    "prefix_hit_rate": ("Prefix hits", "{:.0%}".format),
}


def bench_document(run: Bench) -> dict[str, object]:
    return {
        "figures": "measured",
        **asdict(run.measured),
        "url": run.url,
        "model": run.model,
        "clients": run.load.clients,
        "offered_requests_per_s": run.load.offered_requests_per_s,
        "predicted": _predicted(run) if run.predicted else None,
        "planned": asdict(run.planned) if run.planned else None,
        "seed": run.seed,
        "plan": plan_to_document(run.plan) if run.plan else None,
    }


def _predicted(run: Bench) -> dict[str, float | None]:
    """The simulated figures. Answers of one token have no gaps: None, not the simulator's zero."""
    figures = {key: getattr(run.predicted, key) for key in _ROWS}
    return {key: (value or None) if "_ms_" in key else value for key, value in figures.items()}


def bench_report(run: Bench) -> Group:
    title = Text.assemble(("Measured", "bold"), f"  {run.model} at {run.url}")
    facts = facts_table(_facts(run))
    legend = ["", "Predicted: the same requests, simulated."] if run.predicted else []
    if run.planned:
        legend.append("Plan: the same rate, simulated in steady state.")
    return Group(title, "", facts, "", _figures(run), *(Text(line, "dim") for line in legend))


def bench_warnings(run: Bench) -> Iterator[str]:
    requests, measured = run.load.requests, run.measured
    for noun, asked, got in (
        ("prompts", fmean(r.input_tokens for r in requests), measured.input_tokens_mean),
        ("answers", fmean(r.output_tokens for r in requests), measured.output_tokens_mean),
    ):
        if got and not measured.failed and abs(got / asked - 1) > LENGTH_TOLERANCE:
            yield f"the endpoint's {noun} averaged {got:,.0f} tokens, not the load's {asked:,.0f}."
    if far := _far_from_predicted(run):
        yield (
            f"{far}. To correct the predictions, save a run with `mixfleet bench ... --json > "
            "run.json`, run `mixfleet calibrate run.json -o ours.yaml`, and plan again with "
            "`--engine ours.yaml`."
        )
    if run.speculates:
        yield (
            "this plan speculates, and answers to random prompts tend to loop, which flatters "
            "drafts. Expect less on real traffic."
        )
    if run.late_s > NOTABLE_LAG_S:
        yield (
            f"this client fell up to {format_duration(run.late_s)} behind, "
            "so the load was not quite as asked. Run it on a less busy machine."
        )


def _far_from_predicted(run: Bench) -> str | None:
    """Describe a figure that shows the cards to be much slower or faster than the plan has them."""
    if not run.predicted or run.measured.failed or run.speculates:
        return None
    figures = {"output_tokens_per_s": "throughput", "tpot_ms_p50": "time per output token"}
    if run.load.clients == 1:  # else it is mostly queueing, which magnifies small errors
        figures["ttft_ms_p50"] = "time to first token"
    for key, name in figures.items():
        measured, predicted = getattr(run.measured, key), getattr(run.predicted, key)
        if (
            measured
            and predicted
            and max(measured / predicted, predicted / measured) > FAR_FROM_PREDICTED
        ):
            return f"the {name} is {measured / predicted:.2f} times the prediction"
    return None


def bench_failure(run: Bench) -> str:
    measured = run.measured
    causes = islice(measured.errors.items(), MAX_CAUSES)
    lines = [f"{count:,} x {cause}" for cause, count in causes]
    if (more := len(measured.errors) - MAX_CAUSES) > 0:
        lines.append(f"and {more:,} more; --json lists every cause")
    head = f"{measured.failed:,} of {measured.requests:,} requests failed, and are left out:"
    return "\n  ".join([head, *lines])


def _facts(run: Bench) -> Iterator[tuple[str, str]]:
    load, measured = run.load, run.measured
    if load.clients:
        yield "Load", counted(load.clients, "closed-loop client")
    elif rate := load.offered_requests_per_s:
        yield "Load", f"{rate:,.2f} requests/s offered"
    if load.turns > 1:
        yield "Sessions", f"{len(load.requests) // load.turns:,} of {load.turns:,} turns"
    failed = f", of which {measured.failed:,} failed" if measured.failed else ""
    yield "Requests", f"{measured.requests:,} in {measured.measured_s:,.1f} s{failed}"
    if measured.input_tokens_mean and measured.output_tokens_mean:
        lengths = f"{measured.input_tokens_mean:,.0f} in, {measured.output_tokens_mean:,.0f} out"
        yield "Mean tokens", lengths


def _figures(run: Bench) -> Table:
    others = ["Predicted", "Ratio"] if run.predicted else []
    if run.planned:
        others.append("Plan")
    table = figures_table("", "Measured", *others)
    for key, (label, show) in _ROWS.items():
        if (measured := getattr(run.measured, key)) is None:
            continue
        cells = [show(measured)]
        if run.predicted:
            predicted = getattr(run.predicted, key)
            cells += [show(predicted), f"{measured / predicted:.2f}" if predicted else ""]
        if planned := getattr(run.planned, key, None):
            cells.append(show(planned))
        table.add_row(label, *cells)
    return table
