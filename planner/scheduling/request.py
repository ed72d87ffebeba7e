"""What a scheduler is given, and what it hands out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort"]
# "out": to be prefilled and then leased. "leased": that is done. "in": its KV is on its way here.
HandOff = Literal["out", "leased", "in"]


class Request:
    """One sequence. Callers may read its fields; only the scheduler writes them.

    Requests share cached pages only if their `salt` is equal. With None, it shares with nobody,
    and no time goes on hashing it.
    """

    __slots__ = (
        "cached_tokens",
        "computed",
        "finish_reason",
        "hand_off",
        "id",
        "keys",
        "max_length",
        "pages",
        "pages_sent",
        "preemptions",
        "prompt_tokens",
        "published",
        "quiet_length",
        "salt",
        "stop_token_ids",
        "tokens",
    )

    def __init__(
        self,
        id: int,
        prompt: Iterable[int],
        max_tokens: int,
        stop_token_ids: Iterable[int] = (),
        salt: int | str | None = 0,
    ) -> None:
        self.id = id
        self.tokens = list(prompt)  # then the output, with the stop token if one ended it
        self.prompt_tokens = len(self.tokens)
        self.max_length = self.prompt_tokens + max_tokens
        self.stop_token_ids = frozenset(stop_token_ids)
        self.salt = salt
        self.finish_reason: FinishReason | None = None
        self.hand_off: HandOff | None = None
        self.cached_tokens = 0  # of the prompt, found in the prefix cache when first admitted
        self.preemptions = 0
        # Tokens whose KV was written, or will be by a step in flight. Never a draft. It is one more
        # than the known tokens while a step that runs ahead has the next.
        self.computed = 0
        self.pages: list[int] = []  # room for every known token while it runs, else empty
        self.pages_sent = 0
        self.published = 0  # pages offered to the prefix cache
        self.keys: list[bytes] = []
        self.quiet_length = 0  # up to which it can grow with no new page and without ending

    @property
    def sampling(self) -> bool:
        """Whether a step in flight will bring its next token."""
        return self.computed >= len(self.tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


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

    Most of a step is requests that are one token behind. They are kept as columns, because the
    simulator needs no more than their positions, and a record for each would triple its time.
    """

    id: int  # counts from 0
    forget: list[int]  # ids of ended or preempted requests; apply this before `work`
    decodes: list[Request]
    positions: list[int]  # of each decode's one token
    drafts: dict[Request, Sequence[int]]  # that follow it, for the decodes that have any
    new_pages: dict[Request, list[int]]  # for the few decodes that start a page
    chunks: list[Work]
    sampled: list[Request]  # those whose work samples, in the order of `work`
    awaited: Sequence[int] = ()  # the last decodes take these outputs of the step before

    @property
    def tokens(self) -> list[int]:
        """Each decode's. A negative one, `~n`, stands for output n of the step before."""
        known = zip(
            self.decodes[: len(self.decodes) - len(self.awaited)], self.positions, strict=False
        )
        return [request.tokens[at] for request, at in known] + [~row for row in self.awaited]

    @cached_property
    def work(self) -> list[Work]:
        """Decodes, then chunks. A request appears at most once."""
        decodes = []
        for request, at, token in zip(self.decodes, self.positions, self.tokens, strict=True):
            drafts, pages = self.drafts.get(request, ()), self.new_pages.get(request, ())
            decodes.append(Work(request, at, [token, *drafts], True, pages, False, len(drafts)))
        return decodes + self.chunks
