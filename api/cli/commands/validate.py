"""`mixfleet validate`"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from mixfleet.api.cli import sample_run
from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.options import ModelName, PlanPath, RayAddress, finite
from mixfleet.api.cli.output import JsonFlag, Result, print_results


def _threshold(text: str, most: float | None = None) -> Any:
    panel = "Thresholds, past which it exits 1"
    return typer.Option(
        metavar="F", min=0, max=most, callback=finite, help=text, rich_help_panel=panel
    )


def command(
    plan_path: PlanPath,
    prompts_path: sample_run.PromptsPath,
    model: ModelName = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The original of a checkpoint published quantized."),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A draft model to measure; by default the plan's."),
    ] = None,
    max_prompts: sample_run.MaxPrompts = 64,
    answer_tokens: sample_run.AnswerTokens = 128,
    min_agreement: Annotated[float, _threshold("Top-1 agreement, from 0 to 1.", 1)] = 0.9,
    max_kl: Annotated[float, _threshold("Mean KL divergence, in nats.")] = 0.05,
    max_perplexity_rise: Annotated[float, _threshold("As a share: 0.05 is 5%.")] = 0.05,
    ray: RayAddress = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a plan's quality and draft acceptance on your own prompts."""
    require_serve_extra("Validating")
    from mixfleet.planner.models.sources import load_model
    from mixfleet.planner.plan.file import load_plan
    from mixfleet.planner.plan.schema import model_plan

    plan, prompts = load_plan(plan_path), sample_run.sample_prompts(prompts_path, max_prompts)
    plans = [model_plan(plan, model)] if model or reference or draft else plan.models
    original, drafter = (None if name is None else load_model(name) for name in (reference, draft))
    results = {}
    for each in plans:
        run = sample_run.start(each, ray)

        from mixfleet.api.reports.validation import validation_report
        from mixfleet.executor.tools.validate.validate import Thresholds, validate

        found = validate(
            run,
            prompts,
            Thresholds(min_agreement, max_kl, max_perplexity_rise),
            answer_tokens=answer_tokens,
            reference=original,
            draft=drafter,
        )
        document = {"figures": "measured", "passed": not found.failures, **asdict(found)}
        results[each.served_name] = Result(document, validation_report(found))
    print_results(as_json, results)
    if not all(result.document["passed"] for result in results.values()):
        raise typer.Exit(1)
