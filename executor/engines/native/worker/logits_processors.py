"""Changes logits as requests ask before a token is drawn, and reads their logprobs.

All that it knows of a request follows from the request's tokens. So preemption, a KV transfer or a
move to another replica changes nothing, and each draft is judged as if those before it were kept.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher
from numpy.typing import NDArray
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.common.threads import in_background
from mixfleet.executor.engines.native.messages import Admission, Sampled, StepMessage
from mixfleet.executor.model.batch import Ints, offsets
from mixfleet.executor.model.devices import download, upload
from mixfleet.executor.model.layers.sampler import GREEDY_BELOW
from mixfleet.executor.types import NOT_FINITE, Grammar, LogitsOptions, Logprobs
from mixfleet.executor.vocabulary import (
    configured_end_ids,
    load_vocabulary,
    matcher_for,
    trouble_of,
)

BANNED = -3e38  # finite, as the sampler takes an infinity for an overflow in the model

Sparse = Mapping[int, Mapping[int, float]]  # by row and token


@dataclass
class LogitEdits:
    """Changes to a batch of logits, by row. Each kind takes a few operations for all its rows."""

    biases: dict[int, Mapping[int, float]] = field(default_factory=dict)
    counts: dict[int, Mapping[int, float]] = field(default_factory=dict)  # 0 for the prompt's
    penalties: dict[int, LogitsOptions] = field(default_factory=dict)  # for the rows of `counts`
    masks: dict[int, bytes] = field(default_factory=dict)  # a bit for each token that is allowed
    reaches: dict[int, float] = field(default_factory=dict)  # below the best logit

    def apply(self, logits: Tensor) -> None:
        """Change float32 logits in place, in vLLM's order. What is not finite stays so."""
        if self.biases:
            where, biases = _entries(self.biases, logits)
            logits[where] += upload(biases, logits.device)
        if self.counts:
            self._penalise(logits)
        if self.masks:
            self._mask(logits)
        if self.reaches:
            rows = indices(self.reaches, logits)
            reaches = upload(np.fromiter(self.reaches.values(), np.float32), logits.device)
            scores = logits[rows]
            logits[rows] = _ban(scores, scores < (scores.amax(1) - reaches)[:, None])

    def _penalise(self, logits: Tensor) -> None:
        where, counts = _entries(self.counts, logits)
        by_row = [
            (each.presence_penalty, each.frequency_penalty, each.repetition_penalty)
            for each in self.penalties.values()
        ]
        sizes = [len(tokens) for tokens in self.counts.values()]
        presence, frequency, repetition = np.array(by_row, np.float32).repeat(sizes, 0).T
        costs = presence * (counts > 0) + frequency * counts
        factors, costs = upload(np.stack([repetition, costs]), logits.device)
        scores = logits[where]
        logits[where] = torch.where(scores > 0, scores / factors, scores * factors) - costs

    def _mask(self, logits: Tensor) -> None:
        vocab = logits.shape[1]
        size = -(-vocab // 8)  # a model's vocabulary is often padded past its tokenizer's
        packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in self.masks.values())
        bytes_ = upload(np.frombuffer(packed, np.uint8).reshape(-1, size, 1), logits.device)
        bits = bytes_ >> torch.arange(8, dtype=torch.uint8, device=logits.device)
        rows = indices(self.masks, logits)
        logits[rows] = _ban(logits[rows], bits.bitwise_and_(1).flatten(1)[:, :vocab] == 0)


def indices(values: Iterable[int], into: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.int64), into.device)


def _entries(sparse: Sparse, logits: Tensor) -> tuple[tuple[Tensor, Tensor], NDArray[np.float32]]:
    rows = np.repeat(list(sparse), [len(row) for row in sparse.values()])
    tokens = indices(chain.from_iterable(sparse.values()), logits)
    values = chain.from_iterable(row.values() for row in sparse.values())
    return (upload(rows, logits.device), tokens), np.fromiter(values, np.float32)


def _ban(scores: Tensor, banned: Tensor) -> Tensor:
    return scores.masked_fill_(banned & scores.isfinite(), BANNED)


LEAST_LOGPROB = -9999.0  # OpenAI's, for JSON has no infinity
# A mask usually takes under a millisecond, but an ambiguous grammar's can take ever longer, and the
# whole batch waits for it. What masks take beyond these times may add up to `MASK_EXCESS_S`:
MASK_S_IN_A_REQUEST = 0.025  # over one request's answer
MASK_S_IN_A_STEP = 0.002  # over the requests of one step that have the same grammar
MASK_EXCESS_S = 0.5
# One mask of a large grammar can take seconds, so it runs on a thread that can be left behind.
LARGE_GRAMMAR_CHARS, MASK_DEADLINE_S = 2**14, 0.75
_TOO_SLOW = "it takes too long to work out which tokens it allows. Simplify the schema"


class LogitsProcessor:
    """Tracks the running requests that change their logits or want logprobs."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._requests: dict[int, _Request] = {}
        # Left to the first grammar, this could stop the heartbeat for long enough to be fatal.
        with suppress(InputError):  # a request that needs it will be told
            load_vocabulary(checkpoint, configured_end_ids(checkpoint))

    def advance(self, step: StepMessage) -> "StepProcessing | None":
        """Take in a step, and give its processing. None if none of its requests needs any."""
        for id in step.forget:
            self._requests.pop(id, None)
        for chunk in step.chunks:
            if (admission := chunk.admission) and not admission.sampling.plain:
                self._requests[chunk.request] = _Request(admission, self._checkpoint)
        if not self._requests:
            return None
        ids = (chunk.request for chunk in step.chunks if chunk.outputs)
        ours = {id: self._requests[id] for id in ids if id in self._requests}
        return StepProcessing(step, ours) if ours else None


class StepProcessing:
    """Processes one step's logits. It must be finished before a request's next is sampled."""

    def __init__(self, step: StepMessage, requests: dict[int, "_Request"]) -> None:
        self._chunks, self._requests = step.chunks, requests
        self._alternatives = max(request.alternatives or 0 for request in requests.values())
        self._readings: list[list[Callable[[], Tensor]]] = []
        self._failures: dict[int, str] = {}
        self._excess_s = defaultdict[Grammar, float](float)

    def sample(self, logits: Tensor, outputs: Ints, draw: Callable[[Tensor], Tensor]) -> Tensor:
        """Edit the logits, draw tokens, and read any logprobs.

        `logits` has as many rows for each of the step's chunks as `outputs` says.
        """
        changes, read = LogitEdits(), list[int]()
        for chunk, first, count in zip(self._chunks, offsets(outputs), outputs, strict=True):
            if count and (request := self._requests.get(chunk.request)):
                rows = range(first, first + count)
                read += rows if request.alternatives is not None else ()
                drafts = chunk.tokens[len(chunk.tokens) - count + 1 :]
                request.steer(changes, rows, drafts)
                try:
                    if request.masks:
                        masks = request.masks.along(drafts, self._excess_s)
                        changes.masks.update(zip(rows, masks, strict=False))
                except InputError as error:
                    self._failures[chunk.request] = f"The output's format failed: {error}"
        logits, read_rows = logits.float(), indices(read, logits)
        logprobs = logits[read_rows].log_softmax(1).clamp_(min=LEAST_LOGPROB)
        changes.apply(logits)
        tokens = draw(logits)
        if read:
            chosen = logprobs.gather(1, tokens[read_rows, None].clamp(min=0))
            self._readings.append([*map(download, (chosen, *logprobs.topk(self._alternatives)))])
        return tokens

    def finish(self, sampled: Sampled) -> None:
        """Take in the tokens that were kept, and add the logprobs and failures."""
        readings = (
            Logprobs(chosen, tuple(zip(best, values, strict=True)))
            for part in self._readings
            for (chosen,), values, best in zip(*(each().tolist() for each in part), strict=True)
        )
        chunks = (chunk for chunk in self._chunks if chunk.outputs)
        for chunk, tokens in zip(chunks, sampled.tokens, strict=True):
            if request := self._requests.get(chunk.request):
                request.gain(tokens)
                if request.alternatives is not None:
                    sampled.logprobs[chunk.request] = [
                        Logprobs(each.chosen, each.best[: request.alternatives])
                        for each in islice(readings, chunk.outputs)
                    ][: len(tokens)]
        sampled.failures = self._failures


class _Request:
    def __init__(self, admission: Admission, checkpoint: Path) -> None:
        sampling, known, prompt = admission.sampling, admission.known, admission.prompt_tokens
        self.alternatives = sampling.logprobs
        self._options = logits_options = sampling.logits_options or LogitsOptions()
        self._bias = dict(logits_options.logit_bias)
        self._reach: float | None = None  # how far below the best a logit may be
        if logits_options.min_p and sampling.temperature >= GREEDY_BELOW:
            self._reach = -sampling.temperature * math.log(logits_options.min_p)
        seen = (
            known[:prompt] if logits_options.repetition_penalty != 1 else ()
        )  # the others ignore it
        self._counts = Counter(dict.fromkeys(seen, 0))  # in the output
        self.masks = logits_options.grammar and _Masks(logits_options.grammar, checkpoint)
        self.gain(known[prompt:])

    def gain(self, tokens: Sequence[int]) -> None:
        if NOT_FINITE in tokens:  # the driver ends it, but its next step may be under way
            return
        self._counts.update(tokens)
        if self.masks:
            self.masks.unread += tokens

    def steer(self, changes: LogitEdits, rows: range, drafts: list[int]) -> None:
        logits_options = self._options
        for kept, row in enumerate(rows):
            if self._bias:
                changes.biases[row] = self._bias
            if logits_options.penalises:
                counts = self._counts.copy()
                counts.update(drafts[:kept])
                changes.counts[row], changes.penalties[row] = counts, logits_options
            if self._reach is not None:
                changes.reaches[row] = self._reach


class _Masks:
    """One request's place in its grammar."""

    def __init__(self, grammar: Grammar, checkpoint: Path) -> None:
        self._grammar, self._checkpoint = grammar, checkpoint
        self.unread: list[int] = []
        self._excess_s = 0.0

    @cached_property
    def _matcher(self) -> LLMatcher:
        return _compiled(self._grammar, self._checkpoint).deep_copy()

    def along(self, drafts: Sequence[int], step_excess_s: dict[Grammar, float]) -> list[bytes]:
        """A bit for each token that may come next, and after each draft that could be kept.

        Raises InputError if the grammar leads nowhere, or holds up the batch for too long.
        """
        if max(self._excess_s, step_excess_s[self._grammar]) > MASK_EXCESS_S:
            raise InputError(_TOO_SLOW)
        tokens = max(len(self.unread), 1) + len(drafts)
        compute = partial(self._compute, self._matcher, drafts)
        if len(self._grammar.lark) < LARGE_GRAMMAR_CHARS:
            masks, spent_s = compute()
        else:
            try:
                deadline_s = MASK_DEADLINE_S + tokens * MASK_S_IN_A_REQUEST
                masks, spent_s = in_background(compute).result(deadline_s)
            except TimeoutError:
                self._excess_s = step_excess_s[self._grammar] = math.inf
                raise InputError(_TOO_SLOW) from None
        step_excess_s[self._grammar] += spent_s - tokens * MASK_S_IN_A_STEP
        self._excess_s = max(0.0, self._excess_s + spent_s - tokens * MASK_S_IN_A_REQUEST)
        return masks

    def _compute(self, matcher: LLMatcher, drafts: Sequence[int]) -> tuple[list[bytes], float]:
        """The masks, and the processor time that they took."""
        started_s = time.thread_time()
        matcher.consume_tokens(self.unread)
        self.unread = []
        masks = [matcher.compute_bitmask()]
        for draft in drafts:
            if draft in self._grammar.end_ids or not _allows(masks[-1], draft):
                break
            matcher.consume_token(draft)
            masks.append(matcher.compute_bitmask())
        matcher.rollback(len(masks) - 1)
        if trouble := trouble_of(matcher):
            raise InputError(trouble)
        return masks, time.thread_time() - started_s


@lru_cache(maxsize=16)
def _compiled(grammar: Grammar, checkpoint: Path) -> LLMatcher:
    """A matcher at the grammar's start, to copy. Compiling holds up a step, so choices share it."""
    return matcher_for(grammar.lark, load_vocabulary(checkpoint, grammar.end_ids))


def _allows(mask: bytes, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
