"""A plan's replicas behind one router, whoever starts them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, Self, TypeVar

from mixfleet.common.errors import InputError
from mixfleet.executor.control.dispatcher import Dispatcher
from mixfleet.executor.control.replica_set import ReplicaSet, context_of
from mixfleet.executor.control.stragglers import StragglerDetector
from mixfleet.executor.engines.base import Engine, ReplicaHandle
from mixfleet.executor.engines.forwarding import (
    ChooseParsers,
    Forwarded,
    ForwardedOutput,
    ForwardedRequest,
    ForwardingEngine,
)
from mixfleet.executor.engines.preflight import require_valid
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.types import Generation, ReplicaStatus, Tokens, UnavailableError
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import AnyPlan, IdleCard, JointPlan, Plan

TICK_S = 2.0


class RunningPlan(ABC):
    """The `Backend` of a server. Use it with `async with`, from one event loop."""

    checkpoint: Path

    def __init__(self, plan: Plan, engine: Engine) -> None:
        self.plan = plan  # in force
        self.max_context = context_of(plan)
        self._engine = engine
        self._dispatcher = Dispatcher()
        self._replicas = ReplicaSet(engine, self._dispatcher)
        self.failures = self._replicas.failures
        self._rolling = False  # between two plans by choice, so that requests may wait for it
        self._stragglers = StragglerDetector()
        self._speeds: dict[str, float] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @abstractmethod
    async def __aenter__(self) -> Self:
        """Find the `checkpoint`, start the replicas, and put `_tick` among the tasks."""

    async def __aexit__(self, *_: object) -> None:
        self._dispatcher.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._replicas.stop()

    @property
    def held(self) -> int:
        return self._dispatcher.held

    def status(self) -> Sequence[ReplicaStatus]:
        return [
            replace(each.status(), speed=self._speeds.get(each.replica.name, 1.0))
            for each in self._replicas.supervisors
        ]

    def handle_of(self, name: str) -> ReplicaHandle | None:
        """The replica of that name, if it is up."""
        supervisors = self._replicas.supervisors
        return next((s.instance for s in supervisors if s.replica.name == name and s.up), None)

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
        self._require_a_replica(request)
        return request.stream(self._dispatcher.place)

    @property
    def forwards(self) -> bool:
        """Whether its engine takes whole requests, by `forward`."""
        return isinstance(self._engine, ForwardingEngine)

    def use_parsers(self, choose: ChooseParsers) -> None:
        """Say how the answers to forwarded requests are to be parsed. Call it before entering."""
        if isinstance(self._engine, ForwardingEngine):
            self._engine.use_parsers(choose)

    def forward(self, forwarded: Forwarded) -> AsyncGenerator[ForwardedOutput, None]:
        plan = self.plan
        vocab = plan.model.architecture.vocab
        require_valid(forwarded, capabilities_of(plan.engine), vocab, self.max_context)
        request = ForwardedRequest(forwarded, vocab, plan.workload.output_tokens)
        self._require_a_replica(request)
        return request.outputs(self._dispatcher.place)

    def _require_a_replica(self, request: InflightRequest) -> None:
        if not (self._rolling or self._dispatcher.can_take(request.least_context)):
            raise UnavailableError("No replica that could take this request is up.")

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._dispatcher.give_up_on_the_stranded(between_plans=self._rolling)
            self._dispatcher.keep_shares_fair()
            self._speeds = {} if self._rolling else self._stragglers.speeds(self.status(), TICK_S)
            self._dispatcher.set_speeds(self._speeds)
            for supervisor in self._replicas.supervisors:
                supervisor.record_failed_transfers()

    def require_movable(self, new: Plan) -> None:
        """Refuse a plan that cannot run, or of another model or engine: open requests go on."""
        for what, was, now in (
            ("model", self.plan.model.source, new.model.source),
            ("revision", self.plan.model.revision, new.model.revision),
            ("engine", self.plan.engine.name, new.engine.name),
        ):
            if was != now:
                raise InputError(
                    f"The new plan's {what} is {now}, not {was}. That takes a restart."
                )
        self._engine.require_runnable(new)


Model = TypeVar("Model", bound=RunningPlan, covariant=True)


class RunningModels(ABC, Generic[Model]):
    """A `RunningPlan` for each of a plan's models. Use it with `async with`."""

    def __init__(self, plan: AnyPlan, backends: Sequence[Model]) -> None:
        self._whole, self.backends = plan, backends

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *_: object) -> None: ...

    @property
    def plan(self) -> AnyPlan:
        """The one in force, in which any model may be doing without a host."""
        plans = tuple(each.plan for each in self.backends)
        if not isinstance(self._whole, JointPlan):
            return plans[0]
        whole = replace(self._whole, models=plans)
        reasons, in_use = {card.id: card.reason for card in whole.idle}, whole.cards_in_use
        idle = (card for card in whole.fleet.cards if card not in in_use)
        changed = "its model has been planned again"
        return replace(whole, idle=tuple(IdleCard(c, reasons.get(c, changed)) for c in idle))

    def _in_own_order(self, new: AnyPlan) -> list[Plan]:
        """The new plan of each backend. Raises InputError unless they are the same models."""
        names, plans = [each.plan.name for each in self.backends], {p.name: p for p in new.models}
        if plans.keys() != set(names):
            was, now = (", ".join(p.served_name for p in e.models) for e in (self.plan, new))
            raise InputError(f"The new plan's models are {now}, not {was}. That takes a restart.")
        return [plans[name] for name in names]


async def all_of(calls: Iterable[Awaitable[None]]) -> None:
    """Await them all at once. At the first failure, the others are cancelled and waited for."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
