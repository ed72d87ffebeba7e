"""The scheduler's input and output: requests, and the steps that it makes of them."""

from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from mixfleet.planner.scheduling.kv_pages import extend_hashes

FinishReason = Literal["stop", "length", "abort"]
# A request's part in a KV transfer. "out": it is to be prefilled and then leased. "leased": it is
# prefilled, and keeps its pages for the transfer. "in": its KV is on its way here.
KvTransferState = Literal["out", "leased", "in"]


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Request:
    """One sequence, and its state in a scheduler.

    Callers give the fields up to `salt`. They may read the rest, which only the scheduler writes.
    Requests share cached pages only if their `salt` is equal. With None, a request shares with
    nobody, and no time goes on hashing it.
    """

    id: int
    prompt: InitVar[Iterable[int]]
    max_tokens: InitVar[int]
    stop_token_ids: Iterable[int] = ()
    salt: int | str | None = 0

    tokens: list[int] = field(init=False)  # the prompt, then the output with any stop token
    prompt_tokens: int = field(init=False)
    max_length: int = field(init=False)
    finish_reason: FinishReason | None = None
    hand_off: KvTransferState | None = None
    cached_tokens: int = 0  # of the prompt, found in the prefix cache when first admitted
    loaded_tokens: int = 0  # of those, in host memory
    preemptions: int = 0
    # Tokens whose KV was written, or will be by a step in flight. Never a draft. It is one more
    # than the known tokens while a step that runs ahead has the next.
    num_computed_tokens: int = 0
    # Its page table, vLLM's block table: room for every known token while it runs, else empty.
    pages: list[int] = field(default_factory=list)
    surcharge: int = 0  # more of the pool that it takes, where vLLM's blocks are simulated
    pages_sent: int = 0  # how many of them the workers have been told of
    pages_cached: int = 0  # how many have been offered to the prefix cache
    page_hashes: list[bytes] = field(default_factory=list)
    fast_path_length: int = 0  # up to which it can grow with no new page and without ending

    def __post_init__(self, prompt: Iterable[int], max_tokens: int) -> None:
        self.tokens = list(prompt)
        self.prompt_tokens = len(self.tokens)
        self.max_length = self.prompt_tokens + max_tokens
        self.stop_token_ids = frozenset(self.stop_token_ids)

    @property
    def sampling(self) -> bool:
        """Whether a step in flight will bring its next token."""
        return self.num_computed_tokens >= len(self.tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def hash_pages(self, pages: int, page_tokens: int) -> None:
        """Make `page_hashes` cover its first `pages` pages.

        One that shares with nobody gets a salt of its own, to find its pages after a preemption.
        """
        if len(self.page_hashes) < pages:
            salt = f"own {self.id}" if self.salt is None else str(self.salt)
            extend_hashes(self.page_hashes, self.tokens, pages, salt, page_tokens)


class SideWork(NamedTuple):
    """What a step adds to a request's sliding window or recurrent state."""

    window_pages: Sequence[int] = ()  # to append to the table of its window layers
    slot: int | None = None  # of its state, in its first work
    restore: int | None = None  # the snapshot to copy into that slot first
    snapshots: Sequence[tuple[int, int]] = ()  # to take: the tokens before each, and its slot


class Work(NamedTuple):
    """One request's part of a step. Position p lives in page `table[p // PAGE_TOKENS]`."""

    request: Request
    start: int  # the position of the first token; KV for all before it is in the pages
    tokens: list[int]
    sample: bool  # from the logits of the last `1 + drafts` tokens
    new_pages: Sequence[int]  # to append to the table, which may run ahead of the tokens
    fresh: bool  # workers know nothing of the request: `new_pages` is its whole table
    drafts: int = 0  # how many of `tokens`, at their end, are guesses to be verified


@dataclass
class Step:
    """One forward pass. `id`, `forget` and `work` say all that workers need.

    Most of a step is decodes. They are kept as columns, because the simulator needs no more than
    their positions, and a record for each would triple its time.
    """

    id: int  # counts from 0
    forget: list[int]  # ids of ended or preempted requests; apply this before `work`
    decodes: list[Request]
    positions: list[int]  # of each decode's one token
    drafts: dict[Request, Sequence[int]]  # that follow it, for the decodes that have any
    new_pages: dict[Request, list[int]]  # for the few decodes that start a page
    chunks: list[Work]  # of prefills
    sampled: list[Request]  # those whose work samples, in the order of `work`
    awaited: Sequence[int] = ()  # the last decodes take these outputs of the step before
    side: dict[Request, SideWork] = field(default_factory=dict)

    @property
    def tokens(self) -> list[int]:
        """Each decode's input token. A negative one, `~n`, is output n of the step before."""
        known = zip(
            self.decodes[: len(self.decodes) - len(self.awaited)], self.positions, strict=False
        )
        return [request.tokens[at] for request, at in known] + [~row for row in self.awaited]

    @cached_property
    def work(self) -> list[Work]:
        """Each request's part: decodes, then prefill chunks. A request appears at most once."""
        decodes = []
        for request, at, token in zip(self.decodes, self.positions, self.tokens, strict=True):
            drafts, pages = self.drafts.get(request, ()), self.new_pages.get(request, ())
            decodes.append(Work(request, at, [token, *drafts], True, pages, False, len(drafts)))
        return decodes + self.chunks
