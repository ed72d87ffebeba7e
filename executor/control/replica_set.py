"""Tracks which replicas run and which hosts are alive, and rolls from one plan to the next."""

import asyncio
import logging
from collections.abc import Iterable, Set
from dataclasses import replace

from mixfleet.executor.control.dispatcher import LONGEST_WAIT_S, Dispatcher
from mixfleet.executor.control.failures import FailureLog
from mixfleet.executor.control.supervisor import Supervisor
from mixfleet.executor.engines.base import Engine, OnLoaded
from mixfleet.planner.plan.placement import Replica, cards_of, workers_of
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.scheduler import longest_request

log = logging.getLogger(__name__)

DRAIN_S = 30.0  # for a replica's requests to finish there, before they go on elsewhere


class ReplicaSet:
    """The supervisors of a plan's replicas."""

    def __init__(self, engine: Engine, dispatcher: Dispatcher) -> None:
        self._engine, self._dispatcher = engine, dispatcher
        self.supervisors: list[Supervisor] = []
        self.failures = FailureLog()  # also of replicas that have left the plan

    async def start(self, plan: Plan, on_loaded: OnLoaded) -> None:
        """Start all the replicas at once, and raise the first failure."""
        starting = [self._add(plan, replica, on_loaded, on_trial=True) for replica in plan.replicas]
        self._dispatcher.arrange(starting, as_planned=True)
        await _until_ready(starting)

    async def move_to(self, plan: Plan, *, insist: bool) -> None:
        """Replace in turn the replicas that the new plan does not share with the old.

        If one cannot start, this raises and leaves the move half made. With `insist` it goes on
        instead, and that replica keeps trying.
        """
        arriving, leaving = self._adopt(plan)

        def in_the_way(replica: Replica) -> list[Supervisor]:
            return [each for each in leaving if cards_of(each.replica) & cards_of(replica)]

        def serving_cards(replica: Replica) -> int:
            return sum(len(each.replica.ranks) for each in in_the_way(replica) if each.up)

        while arriving:
            # All that stop no work start together. Otherwise, the one that stops the least.
            turn = [replica for replica in arriving if not serving_cards(replica)]
            turn = turn or [min(arriving, key=serving_cards)]
            blocking = {each for replica in turn for each in in_the_way(replica)}
            await self.retire(blocking, plan)
            leaving = [each for each in leaving if each not in blocking]
            arriving = [replica for replica in arriving if replica not in turn]
            starting = [self._add(plan, replica, None, on_trial=not insist) for replica in turn]
            self._dispatcher.arrange(self.supervisors, as_planned=False)
            if insist:
                await asyncio.wait([each.started for each in starting])
            else:
                await _until_ready(starting)
        await self.retire(leaving, plan)
        self._route_as_planned(plan, self.supervisors)

    def switch_to(self, plan: Plan, renewed: Set[Replica] = frozenset()) -> list[Supervisor]:
        """Route by this plan at once, though its replicas may not be up. Returns those to `retire`.

        `renewed` is the `workers_of` replicas that must not be kept, though both plans have them.
        """
        arriving, leaving = self._adopt(plan, renewed)
        for replica in arriving:
            self._add(plan, replica, None, on_trial=False)
        self._route_as_planned(plan, [each for each in self.supervisors if each not in leaving])
        self.supervisors += leaving
        return leaving

    async def retire(self, leaving: Iterable[Supervisor], plan: Plan) -> None:
        """Drain and stop these replicas, which `plan` does without."""

        async def retire(each: Supervisor) -> None:
            log.warning("Replica %s is being drained and stopped.", each.replica.name)
            # A request that the new plan could not hold has to finish where it is.
            movable = longest_request(each.replica.limits) <= context_of(plan)
            await each.drain(DRAIN_S if movable else LONGEST_WAIT_S)
            await each.stop()
            self.supervisors.remove(each)

        await asyncio.gather(*map(retire, leaving))

    async def stop(self) -> None:
        await asyncio.gather(*(each.stop() for each in self.supervisors))

    def _route_as_planned(self, plan: Plan, supervisors: Iterable[Supervisor]) -> None:
        order = {replica.name: index for index, replica in enumerate(plan.replicas)}
        self.supervisors = sorted(supervisors, key=lambda each: order[each.replica.name])
        self._dispatcher.arrange(self.supervisors, as_planned=True)

    def _adopt(
        self, plan: Plan, renewed: Set[Replica] = frozenset()
    ) -> tuple[list[Replica], list[Supervisor]]:
        """Give the plan's names and shares to those that stay. Returns who comes, and who goes."""
        arriving = {workers_of(replica): replica for replica in plan.replicas}
        names, leaving = {replica.name for replica in plan.replicas}, []
        for each in self.supervisors:
            workers = workers_of(each.replica)
            if workers not in renewed and (same := arriving.pop(workers, None)):
                each.plan, each.replica = plan, same
                continue
            while each.replica.name in names:
                each.replica = replace(each.replica, name=f"{each.replica.name}-leaving")
            names.add(each.replica.name)
            leaving.append(each)
        self._dispatcher.arrange(self.supervisors, as_planned=False)
        return list(arriving.values()), leaving

    def _add(
        self, plan: Plan, replica: Replica, on_loaded: OnLoaded | None, *, on_trial: bool
    ) -> Supervisor:
        notice = self._dispatcher.notice
        added = Supervisor(
            self._engine, plan, replica, notice, self.failures, on_loaded, on_trial=on_trial
        )
        self.supervisors.append(added)
        return added


def context_of(plan: Plan) -> int:
    """The most prompt and output tokens that one request may have."""
    return max(longest_request(replica.limits) for replica in plan.replicas)


async def _until_ready(starting: Iterable[Supervisor]) -> None:
    for outcome in asyncio.as_completed([each.started for each in starting]):
        if failure := await outcome:
            raise failure


GONE_S, BACK_S = 30.0, 10.0


class HostLiveness:
    """Decides which hosts to plan without. One that reboots or flaps is not worth a new plan."""

    def __init__(self) -> None:
        self._since_s: dict[str, float] = {}  # for hosts that are not as the plan takes them to be

    def settled(self, absent: Set[str], missing: frozenset[str], now_s: float) -> frozenset[str]:
        """The hosts to do without from now on, given those that are `missing` so far."""
        self._since_s = {host: self._since_s.get(host, now_s) for host in missing ^ absent}
        due = {
            host
            for host, since_s in self._since_s.items()
            if now_s - since_s >= (GONE_S if host in absent else BACK_S)
        }
        for host in due:
            del self._since_s[host]
        return missing ^ due
