"""Tunes a draft model on the served model's answers, and measures it before and after.

A greedy draft is accepted when it equals the target's token, so the loss is the cross-entropy of
the target's answers, and the target need not be in memory.
"""

import asyncio
import json
import math
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.outputs import OutputFile, OutputKind
from mixfleet.common.units import format_bytes
from mixfleet.executor.launch.devices import list_devices
from mixfleet.executor.model.devices import DTYPES, claim, free_bytes
from mixfleet.executor.tools.tune_draft.folder import DraftFolder
from mixfleet.executor.tools.validate.metrics import Acceptance, model_acceptance
from mixfleet.executor.tools.validate.sample import Example, SampleRun, require_companion, tracked
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.architecture import Architecture, Model
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.workload.prompts import Prompt

EXAMPLES_PER_UPDATE = 4  # taken one at a time, so that memory does not grow with it
WARM_UP_SHARE = 0.1
CHECKPOINTING_TOKENS = 512  # past this, layers' activations are recomputed and not kept
WINDOW_TOKENS = 4096  # of a longer example, only the end is learned from
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "*.jinja")
_HELD_OUT_MARK = {"held_out_by": "mixfleet tune-draft"}  # tells the file from the user's own


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    seed: int


def state_bytes(draft: Architecture) -> int:
    """The memory that training a draft takes, in float32.

    Layers also have a gradient and Adam's two moments; the vocabulary is frozen.
    """
    trained = sum(tensor.parameters for layer in draft.layers for tensor in layer.tensors)
    frozen = draft.vocab * draft.hidden * (1 if draft.tied else 2)
    return (4 * trained + frozen) * torch.float32.itemsize


def train(
    source: Path, examples: Sequence[Example], schedule: Schedule, device: torch.device
) -> Any:
    """The checkpoint in `source`, tuned, as a transformers model in float32."""
    disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(schedule.seed)
    model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.to(device).train()
    # A few thousand answers meet too little of the vocabulary to improve it.
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    if max(len(example.tokens) for example in examples) > CHECKPOINTING_TOKENS:
        renamed = getattr(model, "activation_checkpointing_enable", None)  # in later transformers
        (renamed or model.gradient_checkpointing_enable)()
    _fit(model, _updates(examples, schedule), schedule.learning_rate)
    return model


def _updates(examples: Sequence[Example], schedule: Schedule) -> list[list[Example]]:
    shuffler = random.Random(schedule.seed)
    order = [e for _ in range(schedule.epochs) for e in shuffler.sample(examples, len(examples))]
    return [order[n : n + EXAMPLES_PER_UPDATE] for n in range(0, len(order), EXAMPLES_PER_UPDATE)]


def _fit(model: Any, updates: Sequence[Sequence[Example]], learning_rate: float) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, fused=True)
    warm_up = math.ceil(WARM_UP_SHARE * len(updates))
    for index, update in enumerate(tracked(updates, "Training")):
        answer_tokens = sum(len(example.answer) for example in update)
        for example in update:
            (_loss(model, example) / answer_tokens).backward()
        if not torch.nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
            raise MixfleetError("The training diverged. Try a lower --learning-rate.")
        share = min((index + 1) / warm_up, 1) * (1 - index / len(updates))
        optimizer.param_groups[0]["lr"] = learning_rate * share
        optimizer.step()
        optimizer.zero_grad()


def _loss(model: Any, example: Example) -> Any:
    """The cross-entropy of an example's answer, summed over its tokens."""
    tokens = torch.tensor(example.tokens[-WINDOW_TOKENS:], device=model.device)
    count = min(len(example.answer), len(tokens) - 1)
    logits = model(tokens[None, :-1], use_cache=False, logits_to_keep=count).logits[0]
    return cross_entropy(logits, tokens[-count:], reduction="sum")


def _is_held_out(text: str) -> bool:
    start = json.dumps(_HELD_OUT_MARK).removesuffix("}")
    return all(line.startswith(start) for line in text.splitlines())


HELD_OUT_PROMPTS = OutputKind("a file of held-out prompts", _is_held_out, private=True)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The result of `tune_draft`: acceptance on the held-out prompts, before and after."""

    model: str
    folder: str
    training_prompts: int
    training_tokens: int  # of the answers
    held_out_prompts: int
    before: Acceptance
    after: Acceptance
    notes: tuple[str, ...]


def tune_draft(
    run: SampleRun,
    prompts: Sequence[Prompt],
    draft: Model,
    folder: Path,
    *,
    answer_tokens: int,
    held_out_share: float,
    schedule: Schedule,
    held_out_file: OutputFile | None = None,
    force: bool = False,
) -> Tuning:
    """Tune the draft and save it in `folder`. Prompts are saved only to `held_out_file`."""
    output = DraftFolder(folder, force)
    output.check(held_out=held_out_file)
    require_companion(run.plan, draft, "draft model")
    if reason := native_refusal(draft.architecture):
        raise InputError(f"The draft model {draft.source} cannot be tuned: {reason}.")
    if draft.architecture.quantization:
        raise InputError(f"{draft.source} is quantized, so cannot be tuned. Give its original.")
    device, source = _training_device(run, draft), run.fetch(draft)
    examples, notes = run.encode(prompts)
    if len(examples) < 2:
        raise InputError("Tuning needs at least two distinct prompts, as some are held out.")
    random.Random(schedule.seed).shuffle(examples)
    count = min(max(round(held_out_share * len(examples)), 1), len(examples) - 1)

    folder = folder.resolve()
    with output.filling() as unfinished:
        examples = run.answer(examples, answer_tokens)
        held_out, training = examples[:count], examples[count:]
        before = model_acceptance(run, held_out, draft)
        _save_model(train(source, training, schedule, claim(device)), draft, source, unfinished)
        # Read back as serving would, so that the figure is that of the rounded weights.
        after = model_acceptance(run, held_out, load_model(str(unfinished)))
    if held_out_file:
        held_out_file.write(_prompt_file(held_out))
    return Tuning(
        model=run.plan.model.source,
        folder=str(folder),
        training_prompts=len(training),
        training_tokens=sum(len(example.answer) for example in training),
        held_out_prompts=len(held_out),
        before=before,
        after=replace(after, draft=str(folder)),
        notes=tuple(notes),
    )


def _training_device(run: SampleRun, draft: Model) -> str:
    """The plan's accelerator with the most free memory, or else the CPU.

    Another process looks: opening a card here would take memory that its worker is yet to need.
    """
    accelerators = set(run.devices.values()) - {"cpu"}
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
