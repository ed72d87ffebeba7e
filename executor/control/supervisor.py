"""Keeps one replica running: when an instance of it fails, another starts after a pause."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.control.failures import FailureLog
from mixfleet.executor.engines.base import Engine, OnLoaded, ReplicaHandle
from mixfleet.executor.types import STATUS_TOTALS, ReplicaStatus, State
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan

log = logging.getLogger(__name__)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0  # it doubles with each failure in a row
STEADY_S = 30.0  # a replica that has served this long has put its failures behind it
REAP_S = 30.0  # a process on a host that is gone may never be seen to end
DRAIN_POLL_S = 0.05
_LOAD = ("running", "waiting", "others_running", "others_waiting", "kv_tokens_in_use")


class Supervisor:
    """Starts one replica, and starts it again whenever it fails.

    `on_change` is called whenever `up` may have changed.

    With `on_loaded`, the first life reports to it, and its cards and weights have been found.
    If it is `on_trial`, whoever made it reports a failure of its first start, and stops it.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        replica: Replica,
        on_change: Callable[["Supervisor"], None],
        failures: FailureLog,
        on_loaded: OnLoaded | None = None,
        *,
        on_trial: bool = False,
    ) -> None:
        self.plan, self.replica = plan, replica  # a new plan may rename it, or change its share
        self.instance: ReplicaHandle | None = None
        # The end of its first start: None if it became ready.
        self.started: asyncio.Future[MixfleetError | None] = asyncio.Future()
        self._engine, self._on_change, self._failures = engine, on_change, failures
        self._state: State = "loading"
        self._ready_s: float | None = None  # when this life became ready
        self._past = ReplicaStatus(replica.name, "loading", 0, 0, 0, 0, 0, ())  # earlier lives
        self._failed_transfers = 0  # that are in `failures`
        self._task = asyncio.create_task(self._keep_running(on_loaded, on_trial))

    @property
    def up(self) -> bool:
        return self._state == "ready" and self.instance is not None and self.instance.up

    @property
    def loading(self) -> bool:
        return self._state == "loading"

    def status(self) -> ReplicaStatus:
        status = past = self._past
        if self.instance:
            now = self.instance.status()
            totals: Any = {name: getattr(past, name) + getattr(now, name) for name in STATUS_TOTALS}
            busy_s = {card: s + past.busy_s.get(card, 0.0) for card, s in now.busy_s.items()}
            error = now.error if now.error and self.loading else past.error
            status = replace(now, busy_s=busy_s, error=error, restarts=past.restarts, **totals)
        state = "failed" if self._state == "ready" and not self.up else self._state
        name, kv_tokens = self.replica.name, self.replica.limits.kv_tokens
        return replace(status, name=name, state=state, kv_tokens=kv_tokens)

    def record_failed_transfers(self) -> None:
        """Add the KV transfers that have failed since the last call to the failures."""
        status = self.status()
        if count := status.hand_off_failures - self._failed_transfers:
            self._failed_transfers += count
            cause = status.hand_off_error or "the server's log has the cause"
            text = f"A KV transfer from replica {status.name} failed: {cause}."
            self._failures.add("kv_transfer", text, count)

    async def drain(self, within_s: float) -> None:
        """Take no more requests, and wait this long at most for those it has."""
        if self.up:
            self._enter("draining")
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while (status := self.status()).running or status.waiting:
                    await asyncio.sleep(DRAIN_POLL_S)

    async def stop(self) -> None:
        """Stop the replica, and wait until its cards are free. Its requests go elsewhere."""
        if not self._task.cancelling():
            self._task.cancel()
        await asyncio.wait([self._task])
        self.started.cancel()
        await self._reap()

    async def _keep_running(self, on_loaded: OnLoaded | None, on_trial: bool) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            failure = await self._live(on_loaded)
            if self._ready_s is not None and time.monotonic() - self._ready_s > STEADY_S:
                pause_s = FIRST_PAUSE_S
            self._past = replace(self._past, error=str(failure))
            self._failures.add("replica", str(failure))
            if not self.started.done():
                self.started.set_result(failure)
            if not on_trial or self._ready_s is not None:
                log.error("%s It will be tried again in %g s.", failure, pause_s)
            await self._reap()
            await asyncio.sleep(pause_s)
            pause_s, on_loaded, on_trial = min(2 * pause_s, LONGEST_PAUSE_S), None, False
            self._past = replace(self._past, restarts=self._past.restarts + 1)

    async def _live(self, on_loaded: OnLoaded | None) -> MixfleetError:
        self._ready_s = None
        try:
            alone = replace(self.plan, replicas=(self.replica,))
            if not on_loaded:
                await self._engine.find_cards(alone)
            self._enter("loading")
            if not on_loaded:
                await self._engine.fetch(alone)
            self.instance = self._engine.instance(self.plan, self.replica)
            announcing = asyncio.create_task(self._announce(self.instance))
            try:
                return self._failure(await self.instance.run(on_loaded or (lambda *_: None)))
            finally:
                announcing.cancel()
        except MixfleetError as error:
            kind = InputError if isinstance(error, InputError) else MixfleetError
            return kind(f"Replica {self.replica.name} cannot start: {error}")
        except Exception as error:  # a fault of ours must not leave a replica down for good
            log.exception("The driver of replica %s failed.", self.replica.name)
            return self._failure(f"its driver raised {error!r}")
        finally:
            # One that was told to stop has not failed, and is listed until its workers have gone.
            self._enter("draining" if self._task.cancelling() else "failed")

    async def _announce(self, instance: ReplicaHandle) -> None:
        await instance.ready.wait()
        if self._past.error:
            log.warning("Replica %s is ready again.", self.replica.name)
        self._ready_s, self._past = time.monotonic(), replace(self._past, error=None)
        self._enter("ready")
        if not self.started.done():
            self.started.set_result(None)

    async def _reap(self) -> None:
        if self.instance:
            with suppress(TimeoutError):
                async with asyncio.timeout(REAP_S):
                    await self.instance.reap()
            idle: Any = dict.fromkeys(_LOAD, 0)
            self._past = replace(self.status(), workers=(), **idle)
            self.instance = None

    def _enter(self, state: State) -> None:
        self._state = state
        self._on_change(self)

    def _failure(self, reason: str) -> MixfleetError:
        return MixfleetError(f"Replica {self.replica.name} failed: {reason.rstrip('.')}.")
