"""Serves a plan for long enough to answer the user's prompts."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.checkpoints import fetch_checkpoint, fetch_tokenizer
from mixfleet.executor.control.replica_set import context_of
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.engines.base import ScoresTexts
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.executor.launch.base import Launcher
from mixfleet.executor.launch.devices import Device, list_devices
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.types import Generation, Logprobs, SamplingParams
from mixfleet.hardware_profiles.cards import same_card
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.workload.prompts import ChatTokenizer, Prompt, prompt_ids

Item = TypeVar("Item")


def tracked(items: Sequence[Item], activity: str) -> Iterable[Item]:
    """The items, with a progress bar on standard error as they are taken."""
    return track(items, escape(activity), console=Console(stderr=True))


@dataclass(frozen=True)
class TopLogprobs:
    """What a server reports of a text. Row `n` predicts token `n + 1`."""

    actual: NDArray[np.float32]  # of the token that follows
    ids: NDArray[np.int64]  # [rows, count] of the likeliest tokens
    logprobs: NDArray[np.float32]

    @classmethod
    def of(cls, rows: Sequence[Logprobs]) -> "TopLogprobs":
        best = np.array([row.best for row in rows])
        actual = np.array([row.chosen for row in rows], np.float32)
        return cls(actual, best[..., 0].astype(np.int64), best[..., 1].astype(np.float32))


@dataclass(frozen=True)
class Example:
    """A prompt with its token ids, and those of the answer once it has one."""

    prompt: Prompt
    asked: tuple[int, ...]
    answer: tuple[int, ...] = ()
    scores: Mapping[str, TopLogprobs] = field(default_factory=dict, compare=False)  # by replica

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.asked + self.answer


class SampleRun:
    """Runs a plan on a sample of prompts, for `validate` and `tune-draft`.

    Making one refuses what its engine would. Nothing is downloaded until it is needed.
    `devices` are where this process computes as each of the plan's cards.
    """

    def __init__(
        self,
        plan: Plan,
        load_tokenizer: Callable[[Path], ChatTokenizer],
        launcher: Launcher | None = None,
    ) -> None:
        require_runnable(plan, plan.engine.server)
        self.plan, self._launcher = plan, launcher or LocalLauncher()
        self.devices: Mapping[str, str] = asyncio.run(self._launcher.find_cards(plan))
        self._notes: list[str] = []
        if not isinstance(self._launcher, LocalLauncher):
            self.devices, note = stand_ins(plan, asyncio.run(list_devices()))
            self._notes.append(note)
        self.fetch = cache(fetch_checkpoint)
        self._load_tokenizer = load_tokenizer
        # Whether the engine's own servers score texts, because our decoder is not what it runs.
        self.served_scores = plan.engine.server != "native"
        self._context = context_of(plan)
        if self.served_scores:
            self._context -= 1  # a text is scored as the prompt of a request for one more token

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

    def answer(
        self, examples: Sequence[Example], max_tokens: int, scorers: Sequence[Replica] = ()
    ) -> list[Example]:
        """Answer greedily, from the whole plan as it is served. Its cards are freed afterwards.

        Each of `scorers` then scores every text that its context holds.
        """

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
                    answered = [await task for task in tracked(tasks, "Answering")]
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
                if not scorers:
                    return answered
                return [await _scored(backend, e, scorers) for e in tracked(answered, "Scoring")]

        return asyncio.run(every())


async def _scored(backend: Deployment, example: Example, scorers: Sequence[Replica]) -> Example:
    scores: dict[str, TopLogprobs] = {}
    most = int(capabilities_of(backend.plan.engine).max_logprobs)
    for replica in scorers:
        if len(example.tokens) < replica.limits.max_context:
            if not isinstance(handle := backend.handle_of(replica.name), ScoresTexts):
                raise MixfleetError(f"Replica {replica.name} failed while it was scoring texts.")
            scores[replica.name] = TopLogprobs.of(await handle.score(example.tokens, most))
    return replace(example, scores=scores)


def require_companion(plan: Plan, model: Model, purpose: str) -> None:
    """Raise InputError unless a draft or a reference takes the plan's own token ids."""
    theirs, ours = model.architecture.vocab, plan.model.architecture.vocab
    if theirs != ours:
        raise InputError(
            f"The {purpose} {model.source} has a vocabulary of {theirs:,}, "
            f"and the plan's model one of {ours:,}."
        )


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
