"""An estimate, laid out for a terminal."""

from collections.abc import Iterator

from rich.console import Group
from rich.text import Text

from mixfleet.api.reports.formatting import facts_table, format_ms
from mixfleet.common.units import format_bytes
from mixfleet.planner.estimate.estimate import Estimate


def estimate_report(estimate: Estimate) -> Group:
    stages = len(estimate.layers_per_stage)
    title = Text.assemble(
        ("Predicted", "bold"),
        f"  {estimate.model} on {estimate.tp * stages}x {estimate.card}, "
        f"TP {estimate.tp} x PP {stages}, {estimate.engine}",
    )
    facts = facts_table(_facts(estimate))
    return Group(title, "", facts, "", *(Text(note, "dim") for note in estimate.notes))


def _facts(estimate: Estimate) -> Iterator[tuple[str, str]]:
    if estimate.fits:
        yield "Fits", "yes"
    else:
        remedy = " Try more cards, or smaller --weights." if estimate.running == 0 else ""
        yield "Fits", f"no: {estimate.reason}.{remedy}"
    weights = ", ".join(map(format_bytes, estimate.weights_bytes_per_rank))
    yield "Weights per rank", f"{weights} in {estimate.weights}"
    if len(estimate.layers_per_stage) > 1:
        yield "Layers per stage", ", ".join(map(str, estimate.layers_per_stage))
    yield "KV cache", f"{estimate.kv_tokens:,} tokens in {estimate.kv}"
    if estimate.ttft_ms is not None and estimate.itl_ms is not None:
        limit = ", all that the cache holds; the rest wait" if estimate.kv_limited else ""
        yield "Requests at once", f"{estimate.running:,}{limit}"
        yield "Throughput", f"{estimate.output_tokens_per_s:,.1f} output tokens/s"
        ttft = {
            "static": "for the whole batch",
            "clients": "on average, with queueing",
            "queued": f"on average, in a queue of {estimate.requests:,}",
        }[estimate.mode]
        yield "Time to first token", f"{format_ms(estimate.ttft_ms)} {ttft}"
        yield "Gap between tokens", f"{format_ms(estimate.itl_ms)} on average"
