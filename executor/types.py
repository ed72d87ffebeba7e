"""What a front end sees of a running plan: token ids in, token ids out."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from mixfleet.common.errors import MixfleetError

NOT_FINITE = -1  # in place of a token whose logits held a NaN or an infinity

if TYPE_CHECKING:
    from mixfleet.planner.plan.schema import Plan

State = Literal["loading", "ready", "draining", "failed"]
FailureKind = Literal["replica", "kv_transfer", "refused", "request"]


class UnavailableError(MixfleetError):
    """The request cannot be taken now, but may be later."""


class GenerationError(MixfleetError):
    """An accepted request failed, for instance because no replica came back to finish it."""


@dataclass(frozen=True)
class Grammar:
    lark: str  # in llguidance's dialect
    end_ids: frozenset[int]  # the only tokens that may follow a finished text
    cache_salt: str = ""  # a compiled grammar is reused only for the same one


@dataclass(frozen=True)
class LogitsOptions:
    """Changes to the logits before the draw."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # it alone minds the prompt as well as the output
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: Grammar | None = None

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int | None = None  # any integer
    logits_options: LogitsOptions | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report, if any are wanted

    @property
    def plain(self) -> bool:
        return self.logits_options is None and self.logprobs is None


class Logprobs(NamedTuple):
    """The logprobs at one position, before penalties, masks and temperature."""

    chosen: float
    best: tuple[tuple[int, float], ...]  # tokens, the likeliest first


@dataclass(frozen=True)
class Generation:
    """One sequence to generate: a request, or one of its choices."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: frozenset[int] = frozenset()
    open_ended: bool = False  # the client set no `max_tokens`, so any context limit may end it
    cache_salt: str = ""  # it shares cached prefixes only with requests that have the same
    parent: str | None = None  # names the request, if that has several choices


class Tokens(NamedTuple):
    """New output of one request. A stop token is included."""

    ids: Sequence[int]
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    logprobs: Sequence[Logprobs] = ()  # for each id, if they were asked for
    more_ready: bool = False  # the next tokens have come already


@dataclass(frozen=True)
class WorkerStatus:
    card: str
    pid: int  # on its own host
    log: str | None = None  # the file there that takes all that it prints


@dataclass(frozen=True)
class ReplicaStatus:
    """One replica's entry in /status."""

    name: str
    state: State
    running: int
    waiting: int
    kv_tokens_in_use: int  # leaves out pages that only the prefix cache holds
    steps: int
    preemptions: int
    workers: tuple[WorkerStatus, ...]
    error: str | None = None  # its last failure, until it is ready again
    kv_tokens: int = 0  # that its pages hold in all
    speed: float = 1.0  # what the router multiplies its share by; less if it has slowed down
    # Requests that its server has from others, such as another gateway:
    others_running: int = 0
    others_waiting: int = 0
    hand_off_error: str | None = None  # why its last KV transfer failed, until one succeeds
    external: bool = False  # something else runs its server, so `restarts` counts its failures
    # Totals since the start:
    restarts: int = 0
    drafted_tokens: int = 0  # that the model checked
    accepted_tokens: int = 0  # of those
    host_hit_tokens: int = 0  # of prefixes that were loaded from host memory
    hand_offs: int = 0  # completed; these three are counted on the prefill replica
    hand_off_s: float = 0.0  # from each one's first token until its decode replica could go on
    hand_off_failures: int = 0  # whose prompt was then computed again
    # By card, and up to a second old. Waiting for the stage before does not count.
    busy_s: Mapping[str, float] = field(default_factory=dict)
    measured_step_s: float = 0.0  # `busy_s` of the stages' leaders
    predicted_step_s: float = 0.0  # the cost model's time for the same steps and stages
    useful_flops: float = 0.0  # without recomputation, rejected drafts or the draft model
    bytes_read: float = 0.0  # of the model's weights and KV


# The numbers of a `ReplicaStatus` that go on adding up when its replica restarts.
STATUS_TOTALS = (
    *("steps", "preemptions", "drafted_tokens", "accepted_tokens", "useful_flops", "bytes_read"),
    *("hand_offs", "hand_off_s", "hand_off_failures", "measured_step_s", "predicted_step_s"),
    "host_hit_tokens",
)


@dataclass(frozen=True)
class Failure:
    """One cause, and how often it came in a spell. The times are Unix time."""

    kind: FailureKind
    cause: str
    count: int
    first_at: float
    last_at: float


class Backend(Protocol):
    """A running plan, as the HTTP server uses it."""

    @property
    def checkpoint(self) -> Path:
        """The local folder with the model's tokenizer and generation config."""

    @property
    def plan(self) -> "Plan":
        """The one in force."""

    @property
    def max_context(self) -> int:
        """The most prompt and output tokens that one request may have."""

    @property
    def held(self) -> int:
        """How many accepted requests wait for a replica to take them."""

    @property
    def failures(self) -> Iterable[Failure]:
        """Those of its replicas and their KV transfers."""

    def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        """Stream one request, up to the `Tokens` that has a finish reason.

        The call itself raises `UnavailableError`, or `InputError` for a request that no replica
        could ever hold. The stream raises `GenerationError`, or `InputError` where the request's
        grammar leads nowhere. Closing or cancelling it aborts the request and frees its pages, and
        a stream that is never started holds nothing.
        """

    def status(self) -> Sequence[ReplicaStatus]: ...
