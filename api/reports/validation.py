"""What `validate` and `tune-draft` found, laid out for a terminal."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.box import SIMPLE_HEAD
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from mixfleet.planner.cost.speculation import WORTHWHILE_SPEEDUP

if TYPE_CHECKING:  # they import torch
    from mixfleet.executor.tools.tune_draft.tune import Tuning
    from mixfleet.executor.tools.validate.metrics import Acceptance, Choice
    from mixfleet.executor.tools.validate.validate import ReplicaCheck, Validation

FEWEST_JUDGED = 200  # fewer leave an acceptance uncertain by more than 0.07
NEGLIGIBLE_KL = 1e-4  # examples below it differ only by rounding


def validation_report(validation: "Validation") -> Group:
    same = validation.reference == validation.model
    against = "its unquantized self" if same else validation.reference
    verdict = [Text.assemble(("Failed", "bold red"), f"  {why}") for why in validation.failures]
    return Group(
        Text.assemble(("Measured", "bold"), f"  {validation.model} against {against}"),
        f"{validation.prompts:,} prompts. Of the {validation.answer_tokens:,} tokens served, "
        f"{validation.served_agreement:.1%} are the reference's choice.",
        "",
        _quality(validation.kinds),
        "",
        *_worst(max(validation.kinds, key=lambda kind: kind.quality.kl)),
        _acceptance({each.draft: each for each in validation.drafts}),
        "",
        advice(validation.drafts),
        "",
        *(Text(note, "dim") for note in validation.notes),
        *(verdict or [Text.assemble(("Passed", "bold green"), "  within every threshold.")]),
    )


def tuning_report(tuning: "Tuning") -> Group:
    helped = tuning.after.acceptance > tuning.before.acceptance
    return Group(
        Text.assemble(("Measured", "bold"), f"  {tuning.before.draft} drafting for {tuning.model}"),
        f"Trained on {tuning.training_prompts:,} answers ({tuning.training_tokens:,} tokens), "
        f"and measured on {tuning.held_out_prompts:,} others.",
        "",
        _acceptance({"Before": tuning.before, "After": tuning.after}),
        "",
        *(Text(note, "dim") for note in tuning.notes),
        f"Saved in {tuning.folder}.",
        advice([tuning.after if helped else tuning.before])
        if helped or _against(tuning.before)
        else "Tuning did not help. Keep the original, or try again with more prompts.",
    )


def advice(drafts: Sequence["Acceptance"]) -> Text:
    """The flags for the draft that would be fastest, if it is worth having."""
    best = max(drafts, key=lambda each: each.predicted_speedup or 0)
    if reason := _against(best):
        return Text(reason)
    flags = f"--speculate {shlex.quote(best.draft)} --acceptance {best.acceptance:.2f}"
    return Text.assemble("Plan with: ", (flags, "bold"))


def _against(draft: "Acceptance") -> str | None:
    if draft.predicted_speedup is None:
        return "Do not speculate: no replica of this plan has room for the draft."
    if draft.judged_tokens < FEWEST_JUDGED:
        return (
            f"Too few drafts were judged to advise on speculation. It takes {FEWEST_JUDGED}: "
            "give more prompts, or raise --max-prompts or --answer-tokens."
        )
    if draft.predicted_speedup < WORTHWHILE_SPEEDUP:
        gain = f"{WORTHWHILE_SPEEDUP - 1:.0%}"
        return f"Do not speculate: drafts would not speed up this plan's decoding by {gain}."
    return None


def _table(label: str, *figures: str) -> Table:
    columns = (Column(name, justify="right") for name in figures)
    first = Column(label, overflow="fold")
    return Table(first, *columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)


def _quality(kinds: Sequence["ReplicaCheck"]) -> Table:
    table = _table("Replicas", "Weights", "KV", "Top-1", "KL", "KL p99", "Perplexity", "Change")
    for kind in kinds:
        quality, others = kind.quality, len(kind.replicas) - 1
        table.add_row(
            f"{kind.replicas[0]} and {others:,} alike" if others else kind.replicas[0],
            ", ".join(kind.weights),
            ", ".join(kind.kv),
            f"{quality.top1_agreement:.1%}",
            f"{quality.kl:.4f}",
            f"{quality.kl_p99:.4f}",
            f"{quality.reference_perplexity:.4g} to {quality.perplexity:.4g}",
            f"{quality.perplexity_change:+.2%}",
        )
    return table


def _worst(kind: "ReplicaCheck") -> Iterator[RenderableType]:
    for example in kind.quality.worst:
        if example.kl < NEGLIGIBLE_KL:
            continue
        yield Text.assemble(
            (example.where, "bold"), f"  mean KL {example.mean_kl:.3g}, and {example.kl:.3g} after"
        )
        # Quoted, so that spaces show and a prompt's control characters never reach the terminal.
        yield Text(repr(example.context), "dim")
        sides = Table("Reference", kind.replicas[0], box=None, padding=(0, 2))
        for pair in zip(example.reference, example.planned, strict=True):
            sides.add_row(*map(_choice, pair))
        yield from (sides, "")


def _choice(choice: "Choice") -> str:
    return f"{choice.probability:6.1%} {choice.token!r}"


def _acceptance(rows: Mapping[str, "Acceptance"]) -> Table:
    measured = "Acceptance", "Drafts a step", "Tokens a step", "Drafts judged"
    table = _table("Draft", *measured, "Predicted, at best")
    for name, each in rows.items():
        table.add_row(
            name,
            f"{each.acceptance:.2f}",
            str(each.tokens),
            f"{each.tokens_per_step:.2f}",
            f"{each.judged_tokens:,}",
            f"{each.predicted_speedup:.2f}x" if each.predicted_speedup else "no room",
        )
    return table
