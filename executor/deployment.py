"""A plan whose replicas we start and keep running. This module does not import torch."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.control.replica_set import HostLiveness, context_of
from mixfleet.executor.control.running_plan import TICK_S, RunningPlan
from mixfleet.executor.control.stragglers import StragglerDetector
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.registry import engine_for
from mixfleet.executor.launch.base import Launcher
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.launch.process import in_process
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.replanning import replan

log = logging.getLogger(__name__)


class Deployment(RunningPlan):
    """Runs a plan, as the `Backend` of a server. Use it with `async with`.

    Entering checks the plan and the cards, fetches the weights, and returns when every replica is
    ready. Leaving ends every request and every process. Use it from one event loop.

    `corpus` is token sequences that replicas with n-gram speculation also draft from.
    """

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher | None = None,
        *,
        corpus: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self._wanted = plan  # which is not the one in force while a host is gone
        self._missing: frozenset[str] = frozenset()  # the hosts that `plan` does without
        self._launcher = launcher or LocalLauncher()
        drafts = None if corpus is None else Corpus(corpus, plan.model.architecture.vocab)
        super().__init__(plan, engine_for(plan, self._launcher, drafts))
        self._changing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        plan = self.plan
        try:
            self._engine.require_runnable(plan)
            await self._engine.find_cards(plan)
            self.checkpoint = await self._engine.fetch(plan)
            with _progress_bar(sum(len(replica.ranks) for replica in plan.replicas)) as on_loaded:
                await self._replicas.start(plan, on_loaded)
        except BaseException:
            await self.__aexit__()
            raise
        self._tasks = [asyncio.create_task(each()) for each in (self._tick, self._follow_hosts)]
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await super().__aexit__()
        finally:
            await self._launcher.close()

    async def move_to(self, plan: Plan) -> None:
        """Replace the replicas that differ, in turn, and drop no request.

        If one of the new replicas cannot start, this goes back to the old plan and raises.
        """
        self._require_same_model(plan)
        self._engine.require_runnable(plan)
        async with self._changing:
            missing = self._missing & plan.fleet.hosts_by_name.keys()
            before, target = self.plan, await _without(plan, missing)
            try:
                await self._roll(target, insist=False)
            except MixfleetError:
                await self._roll(before, insist=True)
                raise
            self._wanted, self._missing = plan, missing

    async def _roll(self, plan: Plan, *, insist: bool) -> None:
        self.max_context = min(context_of(self.plan), context_of(plan))
        self._rolling = True
        try:
            await self._replicas.move_to(plan, insist=insist)
        finally:
            self._rolling = False
        self.plan, self.max_context, self._stragglers = plan, context_of(plan), StragglerDetector()

    async def _follow_hosts(self) -> None:
        liveness = HostLiveness()
        while True:
            await asyncio.sleep(TICK_S)
            async with self._changing:
                try:
                    fleet = self._wanted.fleet
                    absent = fleet.hosts_by_name.keys() - await self._launcher.alive_hosts(fleet)
                    missing = liveness.settled(absent, self._missing, time.monotonic())
                    if missing != self._missing:
                        await self._do_without(missing)
                except MixfleetError as error:
                    log.error("The plan stays as it is: %s", error)

    async def _do_without(self, missing: frozenset[str]) -> None:
        """Plan without these hosts.

        A loss starts from the plan in force, and a return from the one that was wanted.
        """
        before, self._missing = self._missing, missing
        for hosts, change in ((missing - before, "Gone"), (before - missing, "Back")):
            if hosts:
                log.warning("%s: host %s.", change, ", ".join(sorted(hosts)))
        basis = self._wanted if before - missing else self.plan
        await self._roll(await _without(basis, missing), insist=True)
        names = ", ".join(replica.name for replica in self.plan.replicas)
        log.warning("The replicas are now %s.", names)


async def _without(plan: Plan, hosts: frozenset[str]) -> Plan:
    in_use = {plan.fleet.cards[r.id].host for replica in plan.replicas for r in replica.ranks}
    return await in_process(partial(replan, plan, hosts)) if hosts & in_use else plan


@contextmanager
def _progress_bar(cards: int) -> Iterator[OnLoaded]:
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task(f"Loading {cards} card{'s' if cards > 1 else ''}", total=cards)
        shares: dict[str, float] = {}

        def on_loaded(card: str, share: float) -> None:
            shares[card] = share
            progress.update(bar, completed=sum(shares.values()))

        yield on_loaded
