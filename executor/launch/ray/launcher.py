"""The launcher for many hosts: each rank runs on the Ray node that is its host.

A driver reaches each of its workers by a TCP connection of their own, made with the run's secret.
"""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from importlib.metadata import version
from itertools import permutations, product
from pathlib import Path
from typing import Any, TypeVar

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import in_background, unblocked
from mixfleet.executor.checkpoints import Checkpoints, FetchReport, HostFiles, files_by_host, stock
from mixfleet.executor.launch.auth_socket import Address, enter
from mixfleet.executor.launch.base import ConnectedWorker, Program, Worker
from mixfleet.executor.launch.ray.agent import Agent
from mixfleet.executor.launch.ray.matching import Matcher, RayNode
from mixfleet.executor.launch.ray.nodes import GoneError, RayCluster, outcome
from mixfleet.hardware_profiles.fleet import Card, Fleet, Host
from mixfleet.planner.plan.placement import Rank, Replica
from mixfleet.planner.plan.schema import Plan

ANSWER_S = 180.0  # the slowest call imports torch and opens every card
ENDING_S = 5.0  # for word that a killed process has ended


class RemoteHost:
    """The front's handle on one host's agent."""

    address: Address  # on the host's interface, once the agent is open

    def __init__(self, host: Host, node: RayNode, agent: Any) -> None:
        self.host, self.node, self.agent = host, node, agent
        self.gone = False

    def send(self, method: str, *arguments: object) -> Future[Any]:
        """Call a method of the `Agent`, and do not wait."""
        reference = getattr(self.agent, method).remote(*arguments)
        result = outcome(reference, f"Host {self.host.name}")
        result.add_done_callback(self._notice)
        return result

    async def ask(self, method: str, *arguments: object, within_s: float | None = ANSWER_S) -> Any:
        try:
            async with asyncio.timeout(within_s):
                return await asyncio.wrap_future(self.send(method, *arguments))
        except TimeoutError:
            raise MixfleetError(
                f"Host {self.host.name} has not answered in {within_s:.0f} s."
            ) from None

    def _notice(self, result: Future[Any]) -> None:
        self.gone |= isinstance(result.exception(), GoneError)


class RemoteProcess:
    """The front's handle on a process that an agent has started."""

    def __init__(self, host: RemoteHost, pid: int, log: str) -> None:
        self._host, self.pid, self.log = host, pid, log
        self.last_words = ""
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        asyncio.wrap_future(host.send("wait", pid)).add_done_callback(self._hear)

    def kill(self) -> None:
        if not self._ending.done():
            self._host.send("kill", self.pid)
            # Ray takes a minute to give up on a silent node, and nothing should wait for that.
            silent = f"was given up, as host {self._host.host.name} does not answer"
            self._ending.get_loop().call_later(ENDING_S, self._end, silent)

    async def wait(self) -> str:
        return await asyncio.shield(self._ending)

    async def frozen(self) -> int | None:
        pid: int | None = None
        with suppress(GoneError):  # `wait` tells of that
            pid = await self._host.ask("frozen", self.pid, within_s=None)
        return pid

    def _hear(self, status: asyncio.Future[tuple[str, str]]) -> None:
        lost = (f"was lost with host {self._host.host.name}", "")
        how, self.last_words = lost if status.exception() else status.result()
        self._end(how)

    def _end(self, how: str) -> None:
        if not self._ending.done():
            self._ending.set_result(how)


log = logging.getLogger(__name__)

Result = TypeVar("Result")

QUIET_FETCH_S = 10.0


class RayLauncher:
    """The `Launcher` for a Ray cluster."""

    def __init__(self, address: str) -> None:
        self._cluster, self._secret = RayCluster(address), secrets.token_bytes(32)
        self._joined: asyncio.Future[RayCluster] | None = None
        self._hosts: dict[str, RemoteHost] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._host_of: dict[str, str] = {}  # each card's
        self._selectors: dict[str, str] = {}

    async def alive_hosts(self, fleet: Fleet) -> set[str]:
        matcher = await self._matcher()
        return await unblocked(
            lambda: {host.name for host in fleet.hosts if len(matcher.candidates(host)) == 1}
        )

    async def find_cards(self, plan: Plan) -> Mapping[str, str]:
        ranks: defaultdict[str, dict[Card, Rank]] = defaultdict(dict)
        for replica in plan.replicas:
            for rank in replica.ranks:
                card = plan.fleet.cards[rank.id]
                ranks[card.host][card], self._host_of[card.id] = rank, card.host
        hosts = await self._open(plan.fleet.hosts_by_name[name] for name in ranks)
        found = await _all(
            remote.ask("find_cards", ranks[name], {card.id for card in remote.host.cards})
            for name, remote in hosts.items()
        )
        await _all(
            hosts[caller].ask("reach", name, hosts[name].address)
            for caller, name in sorted(set(_conversations(plan)))
        )
        for selectors in await _all(remote.ask("selectors") for remote in hosts.values()):
            self._selectors |= selectors
        return {card: device for devices in found for card, device in devices.items()}

    def selector(self, card: str) -> str:
        return self._selectors[card]

    async def fetch(self, plan: Plan) -> Mapping[str, Checkpoints]:
        shares = files_by_host(plan)
        hosts = await self._open(plan.fleet.hosts_by_name[name] for name in shares)
        fetched = await _all(_fetch(hosts[name], share) for name, share in shares.items())
        checkpoints = dict(zip(shares, fetched, strict=True))
        # A folder in the Hub's cache is named for its commit. One of the user's is the same on all.
        if len(kinds := {Path(c.model).name: host for host, c in checkpoints.items()}) > 1:
            held = ", ".join(f"{host} has {commit}" for commit, host in kinds.items())
            raise InputError(f"The hosts have different revisions of {plan.model.source}: {held}.")
        return checkpoints

    def address(self, host: str) -> str:
        return self._hosts[host].address[0]

    async def free_port(self, host: str) -> int:
        return int(await self._hosts[host].ask("free_port"))

    async def meeting_place(self, replica: Replica) -> str:
        host = self._host_of[replica.ranks[0].id]
        return f"tcp://{self.address(host)}:{await self.free_port(host)}"

    async def start(self, card: str) -> Worker:
        remote = self._hosts[self._host_of[card]]
        door = await remote.ask("open_door")
        try:
            connection = await unblocked(lambda: enter(door, self._secret))
        except OSError as error:
            raise MixfleetError(
                f"The front cannot reach host {remote.host.name} at {door[0]}, port {door[1]}, "
                f"to start {card}: {error}."
            ) from error
        try:
            process = RemoteProcess(remote, *await remote.ask("start_worker", card, door[1]))
            return await ConnectedWorker.over(connection, process)
        except BaseException:
            connection.close()  # which ends the worker, if it has started
            raise

    async def run(
        self, host: str, name: str, command: Sequence[str], environment: Mapping[str, str]
    ) -> Program:
        remote = self._hosts[host]
        return RemoteProcess(remote, *await remote.ask("run", name, command, environment))

    async def close(self) -> None:
        hosts, joined, self._hosts, self._joined = self._hosts, self._joined, {}, None
        closing = (host.ask("close", within_s=ENDING_S) for host in hosts.values())
        await asyncio.gather(*closing, return_exceptions=True)
        if joined and joined.done() and not joined.exception():
            await unblocked(self._cluster.__exit__)

    async def _matcher(self) -> Matcher:
        if not self._joined:
            self._joined = asyncio.wrap_future(in_background(self._cluster.__enter__))
        cluster = await asyncio.shield(self._joined)
        return Matcher(await unblocked(cluster.nodes))

    async def _open(self, hosts: Iterable[Host]) -> dict[str, RemoteHost]:
        wanted, matcher = list(hosts), await self._matcher()
        nodes = await unblocked(lambda: matcher.match(wanted))
        opened = await _all(self._open_one(host, nodes[host.name]) for host in wanted)
        return {remote.host.name: remote for remote in opened}

    async def _open_one(self, host: Host, node: RayNode) -> RemoteHost:
        """Connect to a host's agent.

        One that has come back, or whose agent died, gets a new one.
        """
        async with self._opening[host.name]:
            if remote := self._hosts.get(host.name):
                if remote.node == node and not remote.gone:
                    if host.interface != remote.host.interface:
                        raise InputError(f"A new interface for host {host.name} takes a restart.")
                    remote.host = host
                    return remote
                self._cluster.remove(remote.agent)
            agent = self._cluster.place(node, Agent, node.address, self._secret)
            remote = RemoteHost(host, node, agent)
            remote.address = await remote.ask("open", host, version("mixfleet"))
            self._hosts[host.name] = remote
            return remote


async def _fetch(remote: RemoteHost, share: HostFiles) -> Checkpoints:
    """Have a host download its files. We see no progress bars, so a long wait is announced."""
    news = f"Host {remote.host.name} is downloading its weights."
    announcement = asyncio.get_running_loop().call_later(QUIET_FETCH_S, log.warning, "%s", news)
    try:
        checkpoints: Checkpoints = await remote.ask("fetch", share, within_s=None)
    finally:
        announcement.cancel()
    return checkpoints


def _conversations(plan: Plan) -> Iterator[tuple[str, str]]:
    """Each host, with each other host that one of its ranks may connect to."""
    cards = plan.fleet.cards
    hosts = {each.name: {cards[rank.id].host for rank in each.ranks} for each in plan.replicas}
    for replica in plan.replicas:
        yield from permutations(hosts[replica.name], 2)
        for target in replica.hands_off_to:
            pairs = product(hosts[replica.name], hosts.get(target, ()))
            yield from ((one, other) for one, other in pairs if one != other)


async def _all(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Await them all at once. The first failure ends the wait for the others."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def stock_hosts(
    address: str, fleet: Fleet, shares: Mapping[str, HostFiles]
) -> dict[str, list[FetchReport]]:
    """Have every host download its own files, all at once, for `mixfleet fetch --ray`."""
    with RayCluster(address) as cluster:
        nodes = Matcher(cluster.nodes()).match(fleet.hosts_by_name[name] for name in shares)
        names = {cluster.call(nodes[name], stock, share): name for name, share in shares.items()}
        return {names[call]: call.result() for call in as_completed(names)}
