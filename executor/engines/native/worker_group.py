"""One replica's workers, which start, fail and end as a unit."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping

from mixfleet.common.errors import InputError
from mixfleet.executor.checkpoints import Checkpoints
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.native.messages import (
    ARCHITECTURE,
    REPORTS,
    Assignment,
    Copied,
    Copy,
    Drop,
    Expect,
    Failed,
    Heartbeat,
    Lost,
    ModelFiles,
    Ready,
    Received,
    Sampled,
    Ship,
    Starting,
    StepMessage,
    Warned,
    frame,
)
from mixfleet.executor.engines.watchdog import HEARTBEAT_S, Watchdog, step_deadline_s
from mixfleet.executor.launch.auth_socket import Address
from mixfleet.executor.launch.base import Launcher, Worker
from mixfleet.executor.types import WorkerStatus
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.scheduler import runs_ahead

log = logging.getLogger(__name__)

Outcome = Sampled | Received | Lost | Copied


class WorkerGroup:
    """Starts a replica's workers and talks to them. `devices` and `checkpoints` are by card."""

    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        launcher: Launcher,
        devices: Mapping[str, str],
        checkpoints: Mapping[str, Checkpoints],
        secret: bytes,
    ) -> None:
        self._plan, self._replica, self._launcher, self._secret = plan, replica, launcher, secret
        self._devices = {rank.id: devices[rank.id] for rank in replica.ranks}
        self._checkpoints = checkpoints
        self._workers: dict[str, Worker] = {}
        self._watchdog = Watchdog(
            (rank.id for rank in replica.ranks), step_deadline_s(replica, plan.fleet)
        )
        self._steps_in_flight = 0
        self._copying: Counter[int] = Counter()  # the ranks that have yet to make each copy
        self.ahead = runs_ahead(replica, plan.fleet)
        self.busy_s = {rank.id: 0.0 for rank in replica.ranks}
        self.addresses: dict[str, Address] = {}  # at which its cards take KV transfers
        self.ready = asyncio.Event()

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        started = ((card, self._workers.get(card)) for card in self._devices)
        return tuple(WorkerStatus(card, each.pid, each.log) for card, each in started if each)

    def send(self, step: StepMessage) -> None:
        self.tell(step)
        self._steps_in_flight += 1

    def copy(self, order: Copy) -> None:
        """Have every rank make a copy. One `Copied` is passed on, when the last has."""
        self.tell(order)
        self._copying[order.id] = len(self._devices)

    def tell(self, order: StepMessage | Ship | Expect | Drop | Copy) -> None:
        framed = frame(order)
        for worker in self._workers.values():
            worker.send(framed)

    async def run(self, on_loaded: OnLoaded, on_outcome: Callable[[str, Outcome], None]) -> str:
        """Start the workers, and pass on their reports until one fails. Then end them all."""
        rendezvous = await self._launcher.meeting_place(self._replica)

        async def work(card: str) -> str:
            worker = self._workers[card] = await self._launcher.start(card)
            worker.send(frame(self._assignment(card, rendezvous)))
            return await self._listen(card, on_loaded, on_outcome)

        tasks = [asyncio.create_task(each) for each in (self._watch(), *map(work, self._devices))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task in done).result()
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # the first failure has said enough
            for worker in self._workers.values():
                worker.kill()

    async def reap(self) -> None:
        await asyncio.gather(*(worker.wait() for worker in self._workers.values()))

    def _assignment(self, card: str, rendezvous: str) -> Assignment:
        plan, replica, folders = self._plan, self._replica, self._checkpoints[card]
        model, draft = _files(plan.model, folders.model), None
        if replica.uses_draft_model and card == replica.stages[-1].cards[0].id:
            assert plan.draft_model and folders.draft
            draft = _files(plan.draft_model, folders.draft)
        address = self._launcher.address(plan.fleet.cards[card].host)
        return Assignment(
            card,
            replica,
            model,
            draft,
            self._devices,
            rendezvous,
            address,
            self._secret,
            self.ahead,
        )

    async def _listen(
        self, card: str, on_loaded: OnLoaded, on_outcome: Callable[[str, Outcome], None]
    ) -> str:
        worker, watchdog = self._workers[card], self._watchdog
        while (message := await worker.receive()) is not None:
            watchdog.heard(card)
            match report := REPORTS.decode(message):
                case Sampled():
                    self._steps_in_flight -= 1
                    watchdog.progressed()
                    on_outcome(card, report)
                case Received() | Lost():
                    on_outcome(card, report)
                case Copied(id):
                    self._copying[id] -= 1
                    if not self._copying[id]:
                        del self._copying[id]
                        watchdog.progressed()
                        on_outcome(card, report)
                case Heartbeat(busy_s):
                    self.busy_s[card] = busy_s
                case Starting(activity, loaded):
                    watchdog.starting(card, activity)
                    on_loaded(card, loaded)
                case Ready(address):
                    if address:
                        self.addresses[card] = address
                    watchdog.ready(card)
                    if watchdog.all_ready:
                        self.ready.set()
                case Warned(text):
                    log.warning("%s: %s", card, text)
                case Failed(reason, bad_input=True):
                    raise InputError(reason)
                case Failed(reason, traceback=traceback):
                    # A dead rank breaks its neighbours' links. Give the cause time to be reported.
                    await asyncio.sleep(HEARTBEAT_S / 2)
                    if traceback:
                        log.error("The worker on %s raised:\n%s", card, traceback)
                    return f"the worker on {card} reports: {reason}"
        return f"the worker on {card} {await worker.wait()} (its log is {worker.log})"

    async def _watch(self) -> str:
        while not (
            trouble := self._watchdog.tick(busy=bool(self._steps_in_flight or self._copying))
        ):
            await asyncio.sleep(HEARTBEAT_S)
        return trouble


def _files(model: Model, folder: str) -> ModelFiles:
    return ModelFiles(ARCHITECTURE.dump_json(model.architecture), folder)
