"""A plan whose vLLM servers something else runs, such as systemd, Compose or Kubernetes."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from mixfleet.executor.control.replica_set import context_of
from mixfleet.executor.control.running_plan import RunningModels, RunningPlan, all_of
from mixfleet.executor.engines.vllm.remote import RemoteEngine
from mixfleet.executor.engines.vllm.replica import POLL_S
from mixfleet.executor.types import ReplicaStatus
from mixfleet.planner.plan.schema import AnyPlan, Plan

FIRST_CONTACT_S = 2.0  # for servers that are up to be found so, before requests are refused


class Gateway(RunningPlan):
    """Routes requests among the servers at `urls`, which are by replica.

    Entering does not need any of them to be up, and leaving stops none. `key` is the servers' API
    key, and `tokenizer` a folder with the model's tokenizer and configs.
    """

    def __init__(
        self, plan: Plan, urls: Mapping[str, str], key: str | None, tokenizer: Path
    ) -> None:
        self._remote = RemoteEngine(key, tokenizer)
        super().__init__(plan, self._remote)
        self.checkpoint, self._first_urls = tokenizer, urls

    async def __aenter__(self) -> Self:
        try:
            await self.move_to(self.plan, self._first_urls)
        except BaseException:
            await self.__aexit__()
            raise
        self._tasks = [asyncio.create_task(each()) for each in (self._tick, self._share_load)]
        return self

    async def move_to(self, plan: Plan, urls: Mapping[str, str]) -> None:
        """Route by a new plan, or to new URLs. Servers that it lacks finish their requests."""
        self.require_movable(plan)
        leaving = self._replicas.switch_to(plan, renewed=self._remote.locate(plan, urls))
        self.plan, self.max_context = plan, context_of(plan)
        self._rolling = True
        try:
            contacts = [each.started for each in self._replicas.supervisors]
            await asyncio.wait(contacts, timeout=FIRST_CONTACT_S)
        finally:
            self._rolling = False
        await self._replicas.retire(leaving, plan)

    def status(self) -> Sequence[ReplicaStatus]:
        """A server that has failed stays so until it is back: nothing here is loading it."""
        statuses = []
        for each in super().status():
            lost = each.state == "loading" and each.restarts
            statuses.append(replace(each, external=True, state="failed" if lost else each.state))
        return statuses

    async def _share_load(self) -> None:
        """Keep telling the router what other gateways have put on each server.

        A router that saw only its own part of the load would send too much to the largest replica.
        """
        while True:
            await asyncio.sleep(POLL_S)
            self._dispatcher.observe_others(self.status())


class JointGateway(RunningModels[Gateway]):
    """A `Gateway` for each of a plan's models. `tokenizers` has their folders, by model."""

    def __init__(
        self,
        plan: AnyPlan,
        urls: Mapping[str, str],
        key: str | None,
        tokenizers: Mapping[str, Path],
    ) -> None:
        gateways = [Gateway(each, urls, key, tokenizers[each.served_name]) for each in plan.models]
        super().__init__(plan, gateways)

    async def __aenter__(self) -> Self:
        async def enter(gateway: Gateway) -> None:
            await gateway.__aenter__()

        try:
            await all_of(map(enter, self.backends))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(each.__aexit__() for each in self.backends))

    async def move_to(self, plan: AnyPlan, urls: Mapping[str, str]) -> None:
        """Route by a new plan, if every model can."""
        pairs = list(zip(self.backends, self._in_own_order(plan), strict=True))
        for gateway, own in pairs:
            gateway.require_movable(own)
        self._whole = plan
        await all_of(gateway.move_to(own, urls) for gateway, own in pairs)
