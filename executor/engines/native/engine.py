"""The native engine: our own workers, under one driver a replica."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Self

from mixfleet.common.threads import unblocked
from mixfleet.executor.checkpoints import Checkpoints, fetch_tokenizer
from mixfleet.executor.engines.native.driver import Driver
from mixfleet.executor.engines.native.kv_transfer.coordinator import KvTransfer
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.native.worker_group import WorkerGroup
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.launch.base import Launcher
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan


class NativeReplica(Driver):
    """The native engine's `ReplicaHandle`: a driver that can start a KV transfer to another."""

    def hand_off(self, inflight: InflightRequest, choose: Callable[[], Self | None]) -> None:
        KvTransfer(inflight, self, choose)


class NativeEngine:
    """Fetches each host's layers, and makes replicas out of our own workers."""

    def __init__(self, launcher: Launcher, corpus: Corpus | None) -> None:
        self._launcher, self._corpus = launcher, corpus
        self._devices: dict[str, str] = {}  # by card
        self._checkpoints: dict[str, Checkpoints] = {}  # by card, as a host's share may vary
        self._secret = secrets.token_bytes(32)

    def require_runnable(self, plan: Plan) -> None:
        require_runnable(plan)

    async def find_cards(self, plan: Plan) -> None:
        self._devices.update(await self._launcher.find_cards(plan))

    async def fetch(self, plan: Plan) -> Path:
        by_host = await self._launcher.fetch(plan)
        for rank in (rank for replica in plan.replicas for rank in replica.ranks):
            self._checkpoints[rank.id] = by_host[plan.fleet.cards[rank.id].host]
        return await unblocked(lambda: fetch_tokenizer(plan.model))

    def instance(self, plan: Plan, replica: Replica) -> NativeReplica:
        workers = WorkerGroup(
            plan, replica, self._launcher, self._devices, self._checkpoints, self._secret
        )
        return NativeReplica(plan, replica, workers, self._corpus)
