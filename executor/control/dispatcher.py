"""Puts each request on the replicas that the router picks, and again if it is interrupted there.

A request that no replica can take just now waits here, and so do the further choices of one that
has its fair share. A suspect waits until no other suspect runs: the request that kills replicas is
then told apart from those that only shared a step with it.
"""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mixfleet.executor.control.fair_share import FairShare
from mixfleet.executor.control.supervisor import Supervisor
from mixfleet.executor.engines.base import ReplicaHandle
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.types import ReplicaStatus
from mixfleet.planner.scheduling.router import Route, Router

# How long a request waits with no replica to take it: while one is on its way, and otherwise.
LONGEST_WAIT_S, HOPELESS_WAIT_S = 600.0, 90.0
SPARE_SHARE = 1e-6  # of a replica that the plan gives no requests, for when nothing else is up


class Dispatcher:
    """Places requests on replicas, and holds those that must wait."""

    def __init__(self) -> None:
        self._waiting: dict[
            InflightRequest, float
        ] = {}  # each with the last time a replica could take it
        self._on_trial: InflightRequest | None = None
        self._closed = self._retry_due = False
        self._fair_share = FairShare(self._retry_soon)
        self.arrange((), as_planned=True)

    def arrange(self, supervisors: Sequence[Supervisor], *, as_planned: bool) -> None:
        """Route among these from now on. Between two plans, no replica hands off to another."""
        self._supervisors = {each.replica.name: each for each in supervisors}
        self._planned = Router(each.replica for each in supervisors if as_planned)
        # Any replica can run both phases. Those of a split do so when the other side is down.
        self._fallback = Router(
            replace(each.replica, role="both", hands_off_to=(), share=_capacity(each))
            for each in supervisors
        )
        self._fair_share.arrange(supervisors)
        for each in supervisors:
            self.notice(each)

    def notice(self, supervisor: Supervisor) -> None:
        """Tell the routers whether this replica is up now."""
        if self._supervisors.get(name := supervisor.replica.name) is supervisor:
            self._planned.set_up(name, supervisor.up)
            self._fallback.set_up(name, supervisor.up)
            self._retry_soon()

    def set_speeds(self, speeds: Mapping[str, float]) -> None:
        for name, speed in speeds.items():
            self._planned.set_speed(name, speed)
            self._fallback.set_speed(name, speed)

    def observe_others(self, statuses: Sequence[ReplicaStatus]) -> None:
        requests = {each.name: (each.others_running, each.others_waiting) for each in statuses}
        self._planned.observe_others(requests)
        self._fallback.observe_others(requests)

    @property
    def held(self) -> int:
        """How many requests wait here, and so are in no replica's counts."""
        return len(self._waiting)

    def can_take(self, tokens: int) -> bool:
        return self._fallback.can_take(tokens)

    def place(self, request: InflightRequest) -> None:
        if request.ended:
            return
        if self._closed:
            request.fail("The server has been shut down.")
        elif self._fair_share.running_siblings(request):  # it takes turns with the others that wait
            self._wait(request)
            self._retry_soon()
        elif not self._start(request):
            self._wait(request)

    def keep_shares_fair(self) -> None:
        """Make choices wait again where they have grown past their share. Call it regularly."""
        for request in self._fair_share.over_share():
            request.interrupt("its request is over its share of the KV cache", suspect=False)

    def give_up_on_the_stranded(self, *, between_plans: bool = False) -> None:
        """Fail the requests that no replica could take for too long. Call it regularly."""
        hopeful = between_plans or any(each.loading for each in self._supervisors.values())
        limit_s = LONGEST_WAIT_S if hopeful else HOPELESS_WAIT_S
        for request, since_s in list(self._waiting.items()):
            if self.can_take(request.least_context):
                self._waiting[request] = time.monotonic()
            elif time.monotonic() - since_s > limit_s:
                request.fail(f"No replica could take this request for {limit_s:.0f} s.")

    def close(self) -> None:
        """Fail every request from now on, instead of holding or moving it."""
        self._closed = True
        for request in list(self._waiting):
            self.place(request)

    def _wait(self, request: InflightRequest) -> None:
        self._waiting[request] = time.monotonic()
        request.holdings.callback(self._waiting.pop, request, None)

    def _start(self, request: InflightRequest) -> bool:
        """Put the request on a replica, or return False if it has to wait."""
        if request.suspect and self._on_trial:
            return False
        planned, supervisors = self._planned, self._supervisors
        route = None
        if not (request.unsplit or request.suspect):
            route = self._claim(planned, request)
            if not route and planned.can_take(self._context_for(request)):
                return False  # only its fair share holds it back
        as_planned = route is not None
        if not (route := route or self._claim(self._fallback, request)):
            return False
        supervisor = supervisors[route.replica]
        assert supervisor.instance
        request.context, request.can_move, request.on_interrupt = (
            route.longest,
            self.can_take,
            self.place,
        )
        self._fair_share.hold(supervisor, request)
        if request.suspect:
            self._on_trial = request
            request.on_cleared = lambda: self._end_trial(request)
            request.holdings.callback(self._end_trial, request)

        def decoder() -> ReplicaHandle | None:
            name = planned.choose_decoder(route)
            if not (name and supervisors[name].up):
                return None
            request.context = route.longest
            return supervisors[name].instance

        if as_planned and supervisor.replica.role == "prefill":
            supervisor.instance.hand_off(request, decoder)
        else:
            supervisor.instance.start(request)
        return True

    def _context_for(self, request: InflightRequest) -> int:
        """The context to look for: room for its likely output, or else the most that is up."""
        likely = max(request.length + request.expected_output, request.least_context)
        if self.can_take(likely):
            return likely
        return max(request.least_context, self._fallback.available_context)

    def _claim(self, router: Router, request: InflightRequest) -> Route | None:
        def has_room(name: str) -> bool:
            return self._fair_share.has_room(self._supervisors[name], request)

        while route := router.route(
            request.prompt,
            self._context_for(request) - len(request.prompt),
            cache_salt=request.generation.cache_salt,
            allowed=has_room if self._fair_share.running_siblings(request) else None,
        ):
            supervisor = self._supervisors[route.replica]
            if supervisor.up:
                request.holdings.callback(router.release, route)
                request.on_output.append(lambda: router.first_token(route))
                return route
            router.release(route)  # it has failed, and its supervisor has yet to say so
            self.notice(supervisor)
        return None

    def _end_trial(self, request: InflightRequest) -> None:
        if self._on_trial is request:
            self._on_trial = None
            self._retry_soon()

    def _retry_soon(self) -> None:
        if self._waiting and not self._retry_due:  # not from inside the driver that has reported
            self._retry_due = True
            asyncio.get_running_loop().call_soon(self._retry)

    def _retry(self) -> None:
        """Start what can start. The request with the fewest choices running goes first."""
        self._retry_due = False
        by_request: defaultdict[object, deque[InflightRequest]] = defaultdict(deque)
        for request in self._waiting:
            if not request.ended:
                by_request[request.generation.parent or request].append(request)
        running = self._fair_share.running_siblings
        turns = [
            (running(requests[0]), age, requests)
            for age, requests in enumerate(by_request.values())
        ]
        heapq.heapify(turns)
        while turns:
            count, age, requests = heapq.heappop(turns)
            if self._start(request := requests.popleft()):
                self._waiting.pop(request, None)
                if requests:
                    heapq.heappush(turns, (count + 1, age, requests))


def _capacity(supervisor: Supervisor) -> float:
    """A replica's planned requests a second, by which the replicas of two plans compare."""
    rate = supervisor.plan.predicted.requests_per_s or 1.0
    return max(supervisor.replica.share, SPARE_SHARE) * rate
