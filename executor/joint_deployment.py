"""All of a plan's models, whose replicas we start through one launcher and move among the cards."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Self

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.control.running_plan import RunningModels, all_of
from mixfleet.executor.deployment import Deployment, progress_bar
from mixfleet.executor.launch.base import Launcher
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.planner.plan.schema import AnyPlan, Plan


class JointDeployment(RunningModels[Deployment]):
    """Runs a `Deployment` for each model. `corpora` has their n-gram corpora, by model."""

    def __init__(
        self,
        plan: AnyPlan,
        launcher: Launcher | None = None,
        *,
        corpora: Mapping[str, Iterable[Sequence[int]]] | None = None,
    ) -> None:
        self._launcher = launcher or LocalLauncher()
        deployments = (
            Deployment(each, self._launcher, corpus=(corpora or {}).get(each.served_name))
            for each in plan.models
        )
        super().__init__(plan, list(deployments))
        self.load_s = 0.0  # that the replicas took to start
        self._moving = asyncio.Lock()

    async def __aenter__(self) -> Self:
        try:
            for each in self.backends:
                await each.prepare()
            started_s = time.monotonic()
            with progress_bar(len(self.plan.cards_in_use)) as on_loaded:
                await all_of(each.start(on_loaded) for each in self.backends)
            self.load_s = time.monotonic() - started_s
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.gather(*(each.stop() for each in self.backends))
        finally:
            await self._launcher.close()

    @property
    def missing_hosts(self) -> frozenset[str]:
        return frozenset().union(*(each.missing_hosts for each in self.backends))

    async def move_to(self, plan: AnyPlan, *, basis: AnyPlan | None = None) -> bool:
        """Move to this plan, unless it was made from a `basis` that is no longer in force."""
        wanted = dict(zip(self.backends, self._in_own_order(plan), strict=True))
        async with self._moving:
            if basis and basis.replicas != self.plan.replicas:
                return False
            await move_together(wanted)
            self._whole = plan
        return True


async def move_together(wanted: Mapping[Deployment, Plan]) -> None:
    """Replace the replicas that differ, in turn, and drop no request.

    If one of the new replicas cannot start, this goes back to the old plans and raises.
    """
    for each, plan in wanted.items():
        each.require_movable(plan)
    async with AsyncExitStack() as held:
        for each in wanted:
            await held.enter_async_context(each.changing)
        before = {each: each.plan for each in wanted}
        targets = {each: await each.on_live_hosts(plan) for each, plan in wanted.items()}
        try:
            await _roll(targets, insist=False)
        except MixfleetError:
            await _roll(before, insist=True)
            raise
        for each, plan in wanted.items():
            each.want(plan)


async def _roll(targets: Mapping[Deployment, Plan], *, insist: bool) -> None:
    """A model moves once the cards that it needs are free. Those that swap cards move at once."""

    def needed_by_others(deployment: Deployment) -> set[str]:
        return {c for each, p in targets.items() if each is not deployment for c in p.cards_in_use}

    def is_blocked(deployment: Deployment) -> bool:
        others = (each.cards_held for each in targets if each is not deployment)
        return any(targets[deployment].cards_in_use & cards for cards in others)

    pending = list(targets)
    while pending:
        if not (turn := [each for each in pending if not is_blocked(each)]):
            turn = pending
            await all_of(each.vacate(needed_by_others(each), targets[each]) for each in turn)
        rolls = (each.roll(targets[each], insist=insist) for each in turn)
        for outcome in await asyncio.gather(*rolls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        pending = [each for each in pending if each not in turn]
