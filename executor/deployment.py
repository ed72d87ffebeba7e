"""A plan whose replicas we start and keep running. This module does not import torch."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence, Set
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
from mixfleet.planner.plan.placement import cards_of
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
        self.missing_hosts: frozenset[str] = frozenset()  # the hosts that `plan` does without
        self._launcher = launcher or LocalLauncher()
        drafts = None if corpus is None else Corpus(corpus, plan.model.architecture.vocab)
        super().__init__(plan, engine_for(plan, self._launcher, drafts))
        self.changing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        try:
            await self.prepare()
            with progress_bar(len(self.plan.cards_in_use)) as on_loaded:
                await self.start(on_loaded)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.stop()
        finally:
            await self._launcher.close()

    async def prepare(self) -> None:
        """Check the plan and the cards, and fetch the weights."""
        self._engine.require_runnable(self.plan)
        await self._engine.find_cards(self.plan)
        self.checkpoint = await self._engine.fetch(self.plan)

    async def start(self, on_loaded: OnLoaded) -> None:
        await self._replicas.start(self.plan, on_loaded)
        self._tasks = [asyncio.create_task(each()) for each in (self._tick, self._follow_hosts)]

    async def stop(self) -> None:
        """End its requests and replicas, and leave the launcher to others."""
        await super().__aexit__()

    @property
    def cards_held(self) -> set[str]:
        return {rank.id for each in self._replicas.supervisors for rank in each.replica.ranks}

    async def on_live_hosts(self, plan: Plan) -> Plan:
        return await _without(plan, self.missing_hosts & plan.fleet.hosts_by_name.keys())

    def want(self, plan: Plan) -> None:
        """Take this as the plan to return to whenever all its hosts are there."""
        self._wanted = plan
        self.missing_hosts &= frozenset(plan.fleet.hosts_by_name)

    async def vacate(self, cards: Set[str], plan: Plan) -> None:
        """Stop the replicas on these cards, ahead of a `roll`. Requests may wait until that."""
        self._rolling = True
        leaving = [each for each in self._replicas.supervisors if cards_of(each.replica) & cards]
        await self._replicas.retire(leaving, plan)

    async def roll(self, plan: Plan, *, insist: bool) -> None:
        """Replace the replicas that differ, in turn. Hold `changing` meanwhile."""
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
            async with self.changing:
                try:
                    fleet = self._wanted.fleet
                    absent = fleet.hosts_by_name.keys() - await self._launcher.alive_hosts(fleet)
                    missing = liveness.settled(absent, self.missing_hosts, time.monotonic())
                    if missing != self.missing_hosts:
                        await self._do_without(missing)
                except MixfleetError as error:
                    log.error("The plan stays as it is: %s", error)

    async def _do_without(self, missing: frozenset[str]) -> None:
        """Plan without these hosts.

        A loss starts from the plan in force, and a return from the one that was wanted.
        """
        before, self.missing_hosts = self.missing_hosts, missing
        for hosts, change in ((missing - before, "Gone"), (before - missing, "Back")):
            if hosts:
                log.warning("%s: host %s.", change, ", ".join(sorted(hosts)))
        basis = self._wanted if before - missing else self.plan
        await self.roll(await _without(basis, missing), insist=True)
        names = ", ".join(replica.name for replica in self.plan.replicas)
        log.warning("The replicas are now %s.", names)
        if self.plan.dropped_targets:
            log.warning("They cannot meet the latency targets, which are dropped for now.")


async def _without(plan: Plan, hosts: frozenset[str]) -> Plan:
    in_use = {host for replica in plan.replicas for host in replica.hosts}
    return await in_process(partial(replan, plan, hosts)) if hosts & in_use else plan


@contextmanager
def progress_bar(cards: int) -> Iterator[OnLoaded]:
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task(f"Loading {cards} card{'s' if cards > 1 else ''}", total=cards)
        shares: dict[str, float] = {}

        def on_loaded(card: str, share: float) -> None:
            shares[card] = share
            progress.update(bar, completed=sum(shares.values()))

        yield on_loaded
