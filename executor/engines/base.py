"""What an engine provides. Routing, replay, restarts and changes of plan are built on it."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.types import Logprobs, ReplicaStatus
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan

OnLoaded = Callable[[str, float], None]  # takes a card, and the share of its weights that it has


class ReplicaHandle(Protocol):
    """One life of a replica. It is never used again once it has failed: a new one is made."""

    @property
    def ready(self) -> asyncio.Event:
        """Set once it can take requests."""

    @property
    def up(self) -> bool:
        """Whether it serves: true from `ready` until it fails or is stopped."""

    async def run(self, on_loaded: OnLoaded) -> str:
        """Start its processes, and serve until it fails: "the worker on a/0 was ended by...".

        A death or a freeze must be noticed within 10 s. Failing to start may also raise a
        MixfleetError. However this ends, cancelled too, `up` is then false, every process has been
        killed, and every unfinished request has had `interrupt` called.
        """

    async def reap(self) -> None:
        """After `run`, wait until its processes have gone and its cards are free."""

    def start(self, request: InflightRequest) -> None:
        """Generate what follows its `prompt` and `output`, up to `remaining` tokens.

        Report through its `gain`, or `fail` if the request itself is at fault. Put the way to abort
        it in its `holdings`, and report nothing once that has been called.
        """

    def hand_off(self, request: InflightRequest, choose: Callable[[], Self | None]) -> None:
        """Prefill a request here, and send it on to the decode replica that `choose` gives.

        If the KV transfer cannot be made, set `request.unsplit` and interrupt it.
        """

    def status(self) -> ReplicaStatus:
        """Report its state, with totals that leave out earlier starts of the replica."""


@runtime_checkable
class ScoresTexts(Protocol):
    """A replica that can also say how likely it finds a given text."""

    async def score(self, tokens: Sequence[int], alternatives: int) -> Sequence[Logprobs]:
        """The logprobs of each token but the first. Raises MixfleetError if the replica fails."""


class Engine(Protocol):
    """Makes the replicas of one engine. The deployment closes the launcher that it is given."""

    def require_runnable(self, plan: Plan) -> None:
        """Raise InputError if it could not run the plan on any cards."""

    async def find_cards(self, plan: Plan) -> None:
        """Raise InputError if a card in use is absent or too full.

        This and `fetch` are called with the whole plan at first, and with a plan of one replica
        before each later start of that replica, while the others run.
        """

    async def fetch(self, plan: Plan) -> Path:
        """Bring the weights to the plan's hosts. Gives a local folder with the tokenizer."""

    def instance(self, plan: Plan, replica: Replica) -> ReplicaHandle:
        """Make a handle for the replica. Nothing starts until that is run."""
