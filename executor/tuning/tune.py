"""From prompts to a folder with a tuned draft, and its acceptance before and after."""

import asyncio
import json
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mixfleet.executor.inventory import list_devices
from mixfleet.executor.model.devices import DTYPES, claim, free_bytes
from mixfleet.executor.prompts import Prompt
from mixfleet.executor.tuning.folder import DraftFolder
from mixfleet.executor.tuning.training import Schedule, state_bytes, train
from mixfleet.executor.validation.acceptance import Acceptance, model_acceptance
from mixfleet.executor.validation.trial import Example, Trial, require_companion
from mixfleet.hardware_profiles.errors import InputError
from mixfleet.hardware_profiles.outputs import Output, OutputKind
from mixfleet.hardware_profiles.units import format_bytes
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.sources import load_model

TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "*.jinja")
_HELD_OUT_MARK = {"held_out_by": "mixfleet tune-draft"}  # tells the file from the user's own


def _is_held_out(text: str) -> bool:
    start = json.dumps(_HELD_OUT_MARK).removesuffix("}")
    return all(line.startswith(start) for line in text.splitlines())


HELD_OUT_PROMPTS = OutputKind("a file of held-out prompts", _is_held_out, private=True)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    model: str
    folder: str
    training_prompts: int
    training_tokens: int  # of the answers
    held_out_prompts: int
    before: Acceptance
    after: Acceptance
    notes: tuple[str, ...]


def tune_draft(
    trial: Trial,
    prompts: Sequence[Prompt],
    draft: Model,
    folder: Path,
    *,
    answer_tokens: int,
    held_out_share: float,
    schedule: Schedule,
    held_out_file: Output | None = None,
    force: bool = False,
) -> Tuning:
    """Tune the draft and save it in `folder`. Prompts are saved only to `held_out_file`."""
    output = DraftFolder(folder, force)
    output.check(held_out=held_out_file)
    require_companion(trial.plan, draft, "draft model")
    if draft.architecture.quantization:
        raise InputError(f"{draft.source} is quantized, so cannot be tuned. Give its original.")
    device, source = _training_device(trial, draft), trial.fetch(draft)
    examples, notes = trial.encode(prompts)
    if len(examples) < 2:
        raise InputError("Tuning needs at least two distinct prompts, as some are held out.")
    random.Random(schedule.seed).shuffle(examples)
    count = min(max(round(held_out_share * len(examples)), 1), len(examples) - 1)

    folder = folder.resolve()
    with output.filling() as unfinished:
        examples = trial.answer(examples, answer_tokens)
        held_out, training = examples[:count], examples[count:]
        before = model_acceptance(trial, held_out, draft)
        _save_model(train(source, training, schedule, claim(device)), draft, source, unfinished)
        # Read back as serving would, so that the figure is that of the rounded weights.
        after = model_acceptance(trial, held_out, load_model(str(unfinished)))
    if held_out_file:
        held_out_file.write(_prompt_file(held_out))
    return Tuning(
        model=trial.plan.model.source,
        folder=str(folder),
        training_prompts=len(training),
        training_tokens=sum(len(example.answer) for example in training),
        held_out_prompts=len(held_out),
        before=before,
        after=replace(after, draft=str(folder)),
        notes=tuple(notes),
    )


def _training_device(trial: Trial, draft: Model) -> str:
    """The plan's accelerator with the most free memory, or else the CPU.

    Another process looks: opening a card here would take memory that its worker is yet to need.
    """
    accelerators = set(trial.devices.values()) - {"cpu"}
    present = asyncio.run(list_devices()) if accelerators else []
    spare_bytes, device = max(
        ((each.free_bytes, each.torch_name) for each in present if each.torch_name in accelerators),
        default=(free_bytes(torch.device("cpu")), "cpu"),
    )
    needed_bytes = state_bytes(draft.architecture)
    if needed_bytes > spare_bytes:
        raise InputError(
            f"Tuning {draft.source} needs over {format_bytes(needed_bytes)}, and {device} has "
            f"{format_bytes(spare_bytes)} free. Choose a smaller draft."
        )
    return device


def _save_model(tuned: Any, draft: Model, source: Path, folder: Path) -> None:
    tuned.to("cpu", DTYPES[draft.architecture.dtype]).save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # written private, but another user may serve
        shutil.copymode(folder / "config.json", weights)
    for file in (file for pattern in TOKENIZER_FILES for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)


def _prompt_file(examples: Sequence[Example]) -> str:
    rows = ({**_HELD_OUT_MARK, "messages": example.prompt.messages} for example in examples)
    return "".join(f"{json.dumps(row)}\n" for row in rows)
