"""vLLM as the engine of a deployment."""

from collections.abc import Sequence
from pathlib import Path

from mixfleet.common.threads import unblocked
from mixfleet.executor.checkpoints import Checkpoints, fetch_tokenizer
from mixfleet.executor.engines.forwarding import ChooseParsers
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.executor.engines.vllm.processes import VllmProcesses, users_flags
from mixfleet.executor.engines.vllm.replica import VllmReplica
from mixfleet.executor.launch.base import Launcher
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan


class VllmEngine:
    """Fetches the whole model to each host, and makes replicas out of vLLM servers."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._devices: dict[str, str] = {}  # by card
        self._checkpoints: dict[str, Checkpoints] = {}  # by host, each with the whole model
        self._choose_parsers: ChooseParsers = lambda *_: ()
        self._parser_flags: Sequence[str] = ()

    def use_parsers(self, choose: ChooseParsers) -> None:
        self._choose_parsers = choose

    def require_runnable(self, plan: Plan) -> None:
        require_runnable(plan, "vllm")
        users_flags()

    async def find_cards(self, plan: Plan) -> None:
        for id, device in (await self._launcher.find_cards(plan)).items():
            if device != "cpu":
                self._devices[id] = self._launcher.selector(id)

    async def fetch(self, plan: Plan) -> Path:
        for host, files in (await self._launcher.fetch(plan)).items():
            if files.draft or host not in self._checkpoints:  # another replica may draft there
                self._checkpoints[host] = files
        tokenizer = await unblocked(lambda: fetch_tokenizer(plan.model))
        self._parser_flags = await unblocked(lambda: self._choose_parsers(plan.model, tokenizer))
        return tokenizer

    def instance(self, plan: Plan, replica: Replica) -> VllmReplica:
        servers = VllmProcesses(
            plan, replica, self._launcher, self._devices, self._checkpoints, self._parser_flags
        )
        return VllmReplica(plan.fleet, replica, servers)
