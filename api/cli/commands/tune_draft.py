"""`mixfleet tune-draft`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.api.cli import sample_run
from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.options import Force, ModelName, PlanPath, RayAddress, finite
from mixfleet.api.cli.output import JsonFlag, print_result
from mixfleet.common.errors import InputError
from mixfleet.common.outputs import OutputFile

MAX_EPOCHS = 1000


def command(
    plan_path: PlanPath,
    prompts_path: sample_run.PromptsPath,
    draft: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model to start from; by default the plan's draft."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Save the tuned draft here.")
    ] = Path("tuned-draft"),
    save_held_out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the held-out prompts, outside that folder."),
    ] = None,
    force: Force = False,
    max_prompts: sample_run.MaxPrompts = 2000,
    answer_tokens: sample_run.AnswerTokens = 128,
    held_out: Annotated[
        float,
        typer.Option(
            metavar="F", min=0.01, max=0.9, callback=finite, help="The share kept for measuring."
        ),
    ] = 0.2,
    epochs: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_EPOCHS, help="Passes over the answers.")
    ] = 2,
    learning_rate: Annotated[
        float, typer.Option(metavar="F", min=0, max=1, callback=finite, help="Adam's, at its peak.")
    ] = 1e-4,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32, help="Of the split and the order.")
    ] = 0,
    ray: RayAddress = None,
    model: ModelName = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a draft model to the answers that the plan's model gives to your prompts."""
    require_serve_extra("Tuning")
    from mixfleet.planner.models.sources import config_file, load_model
    from mixfleet.planner.plan.file import load_model_plan

    plan, prompts = (
        load_model_plan(plan_path, model),
        sample_run.sample_prompts(prompts_path, max_prompts, seed),
    )
    student = plan.draft_model if draft is None else load_model(draft)
    if student is None:
        raise InputError(
            "The plan has no draft model. Name a small one of the same family with --draft."
        )

    from mixfleet.api.reports.validation import tuning_report
    from mixfleet.executor.tools.tune_draft.folder import DraftFolder
    from mixfleet.executor.tools.tune_draft.tune import HELD_OUT_PROMPTS, Schedule, tune_draft

    files = {"the plan": plan_path, "the prompts": prompts_path}
    configs = {"the plan's model": config_file(plan.model), "the draft": config_file(student)}
    checkpoints = {name: config.parent for name, config in configs.items() if config}
    held_out_file = OutputFile(save_held_out, HELD_OUT_PROMPTS, force) if save_held_out else None
    DraftFolder(output, force).check(files | checkpoints, held_out_file)
    if held_out_file:
        held_out_file.check(files | configs)
    tuning = tune_draft(
        sample_run.start(plan, ray),
        prompts,
        student,
        output,
        answer_tokens=answer_tokens,
        held_out_share=held_out,
        schedule=Schedule(epochs, learning_rate, seed),
        held_out_file=held_out_file,
        force=force,
    )
    print_result(as_json, {"figures": "measured", **asdict(tuning)}, tuning_report(tuning))
