"""What `validate` and `tune-draft` share: a plan, and the prompts to try it on."""

import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli.output import note

if TYPE_CHECKING:
    from mixfleet.executor.tools.validate.sample import SampleRun
    from mixfleet.planner.plan.schema import Plan
    from mixfleet.planner.workload.prompts import Prompt

PromptsPath = Annotated[
    Path, typer.Option("--prompts", metavar="FILE", help="Text, JSON Lines or chat transcripts.")
]
MaxPrompts = Annotated[
    int, typer.Option(metavar="N", min=1, help="Of a longer file, take a random sample.")
]
AnswerTokens = Annotated[int, typer.Option(metavar="N", min=1, help="The longest answer.")]


def sample_prompts(path: Path, most: int, seed: int = 0) -> list["Prompt"]:
    from mixfleet.planner.workload.prompts import read_prompts

    prompts = read_prompts(path)
    if len(prompts) <= most:
        return prompts
    note(f"Taking {most:,} of the {len(prompts):,} prompts at random; --max-prompts sets how many.")
    return random.Random(seed).sample(prompts, most)


def start(plan: "Plan", ray: str | None) -> "SampleRun":
    from mixfleet.api.http.text.tokenizer import Tokenizer
    from mixfleet.executor.launch.ray import launcher_for
    from mixfleet.executor.tools.validate.sample import SampleRun

    return SampleRun(plan, Tokenizer, None if ray is None else launcher_for(ray))
