"""Serves a plan for long enough to answer the user's prompts."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from mixfleet.common.errors import InputError
from mixfleet.executor.checkpoints import fetch_checkpoint, fetch_tokenizer
from mixfleet.executor.control.replica_set import context_of
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.executor.launch.base import Launcher
from mixfleet.executor.launch.devices import Device, list_devices
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.types import Generation, SamplingParams
from mixfleet.hardware_profiles.cards import same_card
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.workload.prompts import ChatTokenizer, Prompt, prompt_ids

Item = TypeVar("Item")


def tracked(items: Sequence[Item], activity: str) -> Iterable[Item]:
    """The items, with a progress bar on standard error as they are taken."""
    return track(items, escape(activity), console=Console(stderr=True))


@dataclass(frozen=True)
class Example:
    """A prompt with its token ids, and those of the answer once it has one."""

    prompt: Prompt
    asked: tuple[int, ...]
    answer: tuple[int, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.asked + self.answer


class SampleRun:
    """Runs a plan on a sample of prompts, for `validate` and `tune-draft`.

    Making one refuses what the native engine would. Nothing is downloaded until it is needed.
    `devices` are where this process computes as each of the plan's cards.
    """

    def __init__(
        self,
        plan: Plan,
        load_tokenizer: Callable[[Path], ChatTokenizer],
        launcher: Launcher | None = None,
    ) -> None:
        require_runnable(plan)
        self.plan, self._launcher = plan, launcher or LocalLauncher()
        self.devices: Mapping[str, str] = asyncio.run(self._launcher.find_cards(plan))
        self._notes: list[str] = []
        if not isinstance(self._launcher, LocalLauncher):
            self.devices, note = stand_ins(plan, asyncio.run(list_devices()))
            self._notes.append(note)
        self.fetch = cache(fetch_checkpoint)
        self._load_tokenizer = load_tokenizer
        self._context = context_of(plan)

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        return self._load_tokenizer(fetch_tokenizer(self.plan.model))

    def encode(self, prompts: Sequence[Prompt]) -> tuple[list[Example], list[str]]:
        """Each distinct prompt that leaves room for an answer, and notes for the report."""
        distinct: dict[tuple[int, ...], Example] = {}
        for prompt in prompts:
            asked = tuple(prompt_ids(prompt, self.tokenizer))
            distinct.setdefault(asked, Example(prompt, asked))
        examples = [each for each in distinct.values() if len(each.asked) < self._context]
        too_long = f"leave no room for an answer in the plan's {self._context:,} tokens"
        if not examples:
            raise InputError(f"All the prompts {too_long}. Plan again with --max-context.")
        left_out = {
            "repeat another": len(prompts) - len(distinct),
            too_long: len(distinct) - len(examples),
        }
        notes = [f"Left out prompts that {why}: {n:,}." for why, n in left_out.items() if n]
        return examples, notes + self._notes

    def answer(self, examples: Sequence[Example], max_tokens: int) -> list[Example]:
        """Answer greedily, from the whole plan as it is served. Its cards are freed afterwards."""

        async def one(backend: Deployment, example: Example) -> Example:
            room = min(max_tokens, self._context - len(example.asked))
            asked = Generation(
                example.asked, room, SamplingParams(temperature=0), self.tokenizer.eos_ids
            )
            answer = [token async for tokens in backend.generate(asked) for token in tokens.ids]
            return replace(example, answer=tuple(answer))

        async def every() -> list[Example]:
            async with Deployment(self.plan, self._launcher) as backend:
                tasks = [asyncio.create_task(one(backend, example)) for example in examples]
                try:
                    return [await task for task in tracked(tasks, "Answering")]
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)

        return asyncio.run(every())


def require_companion(plan: Plan, model: Model, purpose: str) -> None:
    """Raise InputError unless a draft or a reference runs here, on the plan's own token ids."""
    theirs, ours = model.architecture.vocab, plan.model.architecture.vocab
    if theirs != ours:
        raise InputError(
            f"The {purpose} {model.source} has a vocabulary of {theirs:,}, "
            f"and the plan's model one of {ours:,}."
        )
    if reason := native_refusal(model.architecture):
        raise InputError(f"The {purpose} {model.source} cannot run: {reason}.")


def stand_ins(plan: Plan, present: Sequence[Device]) -> tuple[dict[str, str], str]:
    """A device of this machine for each card of a plan on a cluster, and a note on them.

    It is one of the card's type, any other, or the CPU. A replay holds one layer at a time, so
    ranks may share a device. Those of a stage take turns.
    """
    usable = sorted((d for d in present if d.free_bytes), key=lambda device: -device.free_bytes)
    devices, pairs = {}, set()
    for stage in (stage for replica in plan.replicas for stage in replica.stages):
        for turn, rank in enumerate(stage.cards):
            card = plan.fleet.cards[rank.id].type
            alike = [d for d in usable if d.platform == card.platform and same_card(d.name, card)]
            choices = [] if card.device == "cpu" else alike or usable
            device = choices[turn % len(choices)] if choices else None
            devices[rank.id] = device.torch_name if device else "cpu"
            pairs.add(f"{device.name if device else 'the CPU'} for {card.name}")
    used = ", ".join(sorted(pairs))
    return devices, f"The answers came from the cluster. The rest ran on this machine: {used}."
