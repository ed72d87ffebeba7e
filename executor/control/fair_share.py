"""Keeps a request with many choices (`n`, or a list of prompts) from crowding out the others.

An engine serves sequences first come, first served, so 128 choices would take every slot of a
replica. Instead, one choice of a request runs like any other request. Its siblings run only while
all such choices together leave a quarter of the replica's slots and KV cache free, and have no
more than one prompt, or one step's worth, left to prefill. The rest wait in the dispatcher.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mixfleet.executor.control.supervisor import Supervisor
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica

SHARE = 0.75  # of a replica's slots and KV cache


@dataclass
class _Usage:
    """What requests with several choices hold on one replica, and may hold."""

    max_sequences: float = 0.0
    max_kv_tokens: float = 0.0
    max_prefill_tokens: int = 0
    outputs: dict[InflightRequest, int] = field(
        default_factory=dict
    )  # the tokens expected of each, in all
    prompts: Counter[int] = field(default_factory=Counter)  # the choices that share each
    kv_tokens: int = 0
    prefills: dict[InflightRequest, int] = field(default_factory=dict)
    prefill_tokens: int = 0

    def kv_cost(self, request: InflightRequest) -> int:
        prompt = request.generation.prompt
        own = PAGE_TOKENS + len(request.output) + request.expected_output
        return own if id(prompt) in self.prompts else own + len(prompt)

    def prefill_cost(self, request: InflightRequest) -> int:
        """The tokens that it adds to the prefill.

        One whose prompt a sibling brought pays for hashing.
        """
        prompt = request.generation.prompt
        if id(prompt) in self.prompts:
            return min(len(prompt), PAGE_TOKENS) + len(prompt) // PAGE_TOKENS + len(request.output)
        return len(prompt) + len(request.output)


class FairShare:
    """Counts what requests with several choices hold on each replica."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        """`on_room` is called whenever a choice that was held back might start."""
        self._on_room = on_room
        self._usage: dict[Supervisor, _Usage] = {}
        self._running: Counter[str] = Counter()  # by parent request

    def arrange(self, supervisors: Sequence[Supervisor]) -> None:
        """Take the limits from these replicas. A prefill replica has its part of its decoders'."""
        replicas = {each.replica.name: each.replica for each in supervisors}
        feeders = Counter(name for replica in replicas.values() for name in replica.hands_off_to)

        def decoders(replica: Replica) -> list[tuple[Replica, float]]:
            present = [name for name in replica.hands_off_to if name in replicas]
            return [(replicas[name], 1 / feeders[name]) for name in present] or [(replica, 1.0)]

        self._usage = {each: self._usage.get(each, _Usage()) for each in supervisors}
        for supervisor, usage in self._usage.items():
            parts = decoders(supervisor.replica)
            usage.max_sequences = SHARE * sum(r.limits.max_sequences * part for r, part in parts)
            usage.max_kv_tokens = SHARE * sum(r.limits.kv_tokens * part for r, part in parts)
            usage.max_prefill_tokens = supervisor.replica.limits.max_batch_tokens

    def running_siblings(self, request: InflightRequest) -> int:
        parent = request.generation.parent
        return self._running[parent] if parent else 0

    def has_room(self, supervisor: Supervisor, request: InflightRequest) -> bool:
        """Whether this replica can take one more choice of a request that is already running."""
        usage = self._usage[supervisor]
        if len(usage.outputs) + 1 > usage.max_sequences:
            return False
        if usage.kv_tokens + usage.kv_cost(request) > usage.max_kv_tokens:
            return False
        prefill_tokens = usage.prefill_tokens + usage.prefill_cost(request)
        return not usage.prefills or prefill_tokens <= usage.max_prefill_tokens

    def hold(self, supervisor: Supervisor, request: InflightRequest) -> None:
        """Count a request that has been placed on this replica, until it leaves."""
        if not (parent := request.generation.parent):
            return
        usage, prompt = self._usage[supervisor], request.generation.prompt
        usage.kv_tokens += usage.kv_cost(request)
        usage.prefills[request] = usage.prefill_cost(request)
        usage.prefill_tokens += usage.prefills[request]
        usage.outputs[request] = len(request.output) + request.expected_output
        usage.prompts[id(prompt)] += 1
        self._running[parent] += 1

        def prefilled() -> None:
            usage.prefill_tokens -= usage.prefills.pop(request, 0)
            self._on_room()

        def release() -> None:
            usage.kv_tokens -= PAGE_TOKENS + usage.outputs.pop(request)
            usage.prompts[id(prompt)] -= 1
            if not usage.prompts[id(prompt)]:
                del usage.prompts[id(prompt)]
                usage.kv_tokens -= len(prompt)
            self._running[parent] -= 1
            if not self._running[parent]:
                del self._running[parent]
            prefilled()

        request.on_output.append(prefilled)
        request.holdings.callback(release)

    def over_share(self) -> Iterator[InflightRequest]:
        """The newest choices, where answers have grown past the share of KV.

        The caller interrupts each before it asks for the next.
        """
        for usage in self._usage.values():
            for request, counted in usage.outputs.items():
                usage.outputs[request] = len(request.output) + request.expected_output
                usage.kv_tokens += usage.outputs[request] - counted
            unwritten = sum(request.expected_output for request in usage.outputs)
            for request in reversed(list(usage.outputs)):
                if usage.kv_tokens - unwritten <= usage.max_kv_tokens:
                    break
                if request.resumable and not request.ended and self.running_siblings(request) > 1:
                    unwritten -= request.expected_output
                    yield request
