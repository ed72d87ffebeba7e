"""vLLM servers that something else runs, of which we know only the URLs."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.forwarding import ChooseParsers
from mixfleet.executor.engines.vllm.client import BrokenError, ModelCard, VllmClient
from mixfleet.executor.engines.vllm.replica import POLL_S, VllmReplica
from mixfleet.executor.engines.watchdog import SILENCE_S, step_deadline_s
from mixfleet.executor.types import WorkerStatus
from mixfleet.planner.plan.placement import Replica, workers_of
from mixfleet.planner.plan.schema import Plan


def require_vllm(plan: Plan) -> None:
    if plan.engine.server != "vllm":
        raise InputError(
            f"The gateway stands in front of vLLM, and this plan is for {plan.engine.name}. "
            "Plan again with --engine vllm, or run it with `mixfleet serve`."
        )


class RemoteEngine:
    """Makes replicas out of servers that it neither starts nor stops."""

    def __init__(self, key: str | None, tokenizer: Path) -> None:
        self._key, self._tokenizer = key, tokenizer
        self._urls: dict[Replica, str] = {}  # by `workers_of`, as a new plan may rename a replica

    def locate(self, plan: Plan, urls: Mapping[str, str]) -> set[Replica]:
        """Take in the URL of each replica, by name. Returns the `workers_of` those that moved."""
        before = self._urls
        self._urls = before | {workers_of(each): urls[each.name] for each in plan.replicas}
        return {workers for workers, url in before.items() if self._urls[workers] != url}

    def use_parsers(self, choose: ChooseParsers) -> None:
        """The servers have those that they were exported with."""

    def require_runnable(self, plan: Plan) -> None:
        require_vllm(plan)

    async def find_cards(self, plan: Plan) -> None:
        """The cards are the concern of whoever runs the servers."""

    async def fetch(self, plan: Plan) -> Path:
        return self._tokenizer

    def instance(self, plan: Plan, replica: Replica) -> VllmReplica:
        server = RemoteServer(plan, replica, self._urls[workers_of(replica)], self._key)
        return VllmReplica(plan.fleet, replica, server)


class RemoteServer:
    """A `VllmServer` that may be absent, wedged, or not the one that was planned."""

    workers: tuple[WorkerStatus, ...] = ()

    def __init__(self, plan: Plan, replica: Replica, url: str, key: str | None) -> None:
        self._plan, self._replica, self._url, self._key = plan, replica, url, key

    async def start(self) -> VllmClient:
        return VllmClient(self._url, self._key)

    async def until_ready(self, client: VllmClient, on_delay: Callable[[str], None]) -> None:
        """Wait for as long as it is absent. One that answers must be as planned, and run a step."""
        deadline_s = step_deadline_s(self._replica, self._plan.fleet)
        while True:
            try:
                async with asyncio.timeout(SILENCE_S):
                    await client.check_health()
                    break
            except TimeoutError:
                cause = "it does not answer"
            except BrokenError as error:
                cause = str(error)
            on_delay(f"Replica {self._replica.name} waits for {self._url}: {cause}.")
            await asyncio.sleep(POLL_S)
        try:
            async with asyncio.timeout(deadline_s):
                if (cards := await client.models()) is None:
                    client.model = self._plan.model.source
                    await client.check_completion()
                else:
                    client.model = self._served_name(cards)
                    await client.check_step(deadline_s)
        except TimeoutError:
            raise BrokenError(f"vLLM has finished no step for {deadline_s:.0f} s") from None

    async def watch(self) -> str:
        return await asyncio.Future[str]()  # all that can be known shows over HTTP

    async def explain(self, failure: str) -> str:
        return f"at {self._url}, {failure}"

    def kill(self) -> None:
        pass

    async def reap(self) -> None:
        pass

    def _served_name(self, cards: Sequence[ModelCard]) -> str:
        """Its name for the plan's model. Raises BrokenError if it cannot serve as planned."""
        planned = self._plan.model.source
        card = next((card for card in cards if planned in (card.id, card.root)), None)
        if card is None:
            served = ", ".join(repr(card.id) for card in cards) or "no model"
            raise BrokenError(
                f"vLLM serves {served}, and the plan is for {planned!r}. Correct the routes, or "
                "start the server from this plan's export"
            )
        context = self._replica.limits.max_context
        if card.max_model_len and card.max_model_len < context:
            raise BrokenError(
                f"vLLM's context is {card.max_model_len:,} tokens, and the plan needs {context:,}. "
                f"Start it with --max-model-len {context}"
            )
        return card.id
