"""A plan, running: its replicas behind one router. This module does not import torch."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.control.dispatcher import Dispatcher
from mixfleet.executor.control.replica_set import HostLiveness, ReplicaSet, context_of
from mixfleet.executor.control.stragglers import StragglerDetector
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.preflight import require_valid
from mixfleet.executor.engines.registry import engine_for
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.launch.base import Launcher
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.launch.process import in_process
from mixfleet.executor.types import Generation, ReplicaStatus, Tokens, UnavailableError
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.replanning import replan

log = logging.getLogger(__name__)

TICK_S = 2.0


class Deployment:
    """Runs a plan, as the `Backend` of a server. Use it with `async with`.

    Entering checks the plan and the cards, fetches the weights, and returns when every replica is
    ready. Leaving ends every request and every process. Use it from one event loop.

    `corpus` is token sequences that replicas with n-gram speculation also draft from.
    """

    checkpoint: Path

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher | None = None,
        *,
        corpus: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.plan = plan  # in force, which is not the one wanted while a host is gone
        self.max_context = context_of(plan)
        self._wanted = plan
        self._missing: frozenset[str] = frozenset()  # the hosts that `plan` does without
        self._launcher = launcher or LocalLauncher()
        drafts = None if corpus is None else Corpus(corpus, plan.model.architecture.vocab)
        self._engine = engine_for(plan, self._launcher, drafts)
        self._dispatcher = Dispatcher()
        self._replicas = ReplicaSet(self._engine, self._dispatcher)
        self._changing = asyncio.Lock()
        self._rolling = False  # between two plans by choice, so that requests may wait for it
        self._stragglers = StragglerDetector()
        self._speeds: dict[str, float] = {}
        self._tasks: list[asyncio.Task[None]] = []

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
        self._dispatcher.close()
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._replicas.stop()
        finally:
            await self._launcher.close()

    def status(self) -> Sequence[ReplicaStatus]:
        return [
            replace(each.status(), speed=self._speeds.get(each.replica.name, 1.0))
            for each in self._replicas.supervisors
        ]

    def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        vocab = self.plan.model.architecture.vocab
        capabilities, logits_options = (
            capabilities_of(self.plan.engine),
            generation.sampling.logits_options,
        )
        require_valid(generation, capabilities, vocab, self.max_context)
        resumable = capabilities.resumes_grammars or not (logits_options and logits_options.grammar)
        request = InflightRequest(
            generation, vocab, self.plan.workload.output_tokens, resumable=resumable
        )
        if not (self._rolling or self._dispatcher.can_take(request.least_context)):
            raise UnavailableError("No replica that could take this request is up.")
        return request.stream(self._dispatcher.place)

    async def move_to(self, plan: Plan) -> None:
        """Replace the replicas that differ, in turn, and drop no request.

        If one of the new replicas cannot start, this goes back to the old plan and raises.
        """
        _require_same_model(self.plan, plan)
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

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._dispatcher.give_up_on_the_stranded()
            self._dispatcher.keep_shares_fair()
            self._speeds = {} if self._rolling else self._stragglers.speeds(self.status(), TICK_S)
            self._dispatcher.set_speeds(self._speeds)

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


def _require_same_model(old: Plan, new: Plan) -> None:
    """Refuse another model or engine: open requests go on from one plan to the next."""
    for what, was, now in (
        ("model", old.model.source, new.model.source),
        ("revision", old.model.revision, new.model.revision),
        ("engine", old.engine.name, new.engine.name),
    ):
        if was != now:
            raise InputError(f"The new plan's {what} is {now}, not {was}. That takes a restart.")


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
