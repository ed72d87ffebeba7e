"""What `validate` measures: a replica's quality against the reference, and draft acceptance."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.engines.native.speculation.ngrams import NgramLookup
from mixfleet.executor.tools.validate.reference import TransformersReplay
from mixfleet.executor.tools.validate.replay import LayerLayout, LayerwiseReplay, Replay
from mixfleet.executor.tools.validate.sample import Example, SampleRun, TopLogprobs
from mixfleet.planner.cost.speculation import best_speedup
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.architecture import Architecture, Model
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import MTP, NGRAM, Formats, Speculation
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.workload.prompts import ChatTokenizer

WORST_EXAMPLES = 3
CONTEXT_TOKENS, CHOICES = 24, 3  # shown of each
LARGEST_LOSS = 700.0  # whose exponential is still a float
SMALLEST_TAIL = 1e-7  # of probability, below which float32 sums tell nothing
USUAL_DEPTH = 4  # draft tokens a step, for a plan that does not speculate

Drafter = Callable[[Sequence[int], int], Sequence[int]]  # from a text and a depth, to its drafts


@dataclass(frozen=True)
class Predictions:
    """One model's predictions of each of an example's tokens but the first."""

    losses: NDArray[np.float32]  # minus the log of that token's probability
    best: NDArray[np.int64]  # [tokens, CHOICES]
    best_probabilities: NDArray[np.float32]


@dataclass(frozen=True)
class Compared:
    """Both models' predictions of one example, and their KL divergence at each token."""

    example: Example
    reference: Predictions
    planned: Predictions
    kl: NDArray[np.float32]

    @property
    def answer_rows(self) -> slice:
        return slice(len(self.example.asked) - 1, None)


@dataclass(frozen=True)
class Choice:
    token: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The place in one example where the two models differ most."""

    where: str
    mean_kl: float  # over the example
    context: str
    kl: float
    reference: tuple[Choice, ...]
    planned: tuple[Choice, ...]


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near a replica comes to the reference.

    Perplexity is over the prompts alone, since any model finds its own answers likely.
    """

    tokens: int
    top1_agreement: float
    kl: float  # the mean, from the reference, in nats
    kl_p99: float
    reference_perplexity: float
    perplexity: float
    perplexity_change: float  # as a share
    worst: tuple[Divergence, ...]


def compare(example: Example, logprobs: Iterable[tuple[Tensor, Tensor]]) -> Compared:
    """Compare the reference's logprobs for one example with the planned model's, chunk by chunk."""
    ours, theirs, kl, done = [], [], [], 1
    for expected, found in logprobs:
        for name, logs in {"the reference": expected, "the planned model": found}.items():
            if not logs.isfinite().all():
                raise MixfleetError(f"{example.prompt.where}: {name} gives NaN or infinite logits.")
        following = torch.tensor(example.tokens[done : done + len(found)])[:, None]
        theirs.append(_digest(expected, following))
        ours.append(_digest(found, following))
        kl.append((expected - found).mul_(expected.exp()).sum(1).clamp_(min=0))
        done += len(found)
    return Compared(example, _joined(theirs), _joined(ours), torch.cat(kl).numpy())


def replayed_logprobs(
    reference: Iterable[Tensor], planned: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Both models' logprobs, from their logits in matching chunks."""
    for expected, found in zip(reference, planned, strict=True):
        yield expected.log_softmax(1), found.log_softmax(1)


def served_logprobs(
    example: Example, reference: Iterable[Tensor], served: TopLogprobs
) -> Iterator[tuple[Tensor, Tensor]]:
    """The reference's logprobs, and a server's, filled out from the few that it reports.

    The probability that it leaves over goes to the other tokens in the reference's proportions,
    though none gets more than the least of its likeliest. So differences within that tail are
    missed, and the KL divergence is a little below the true one.
    """
    following, done = torch.tensor(example.tokens[1:]), 0
    for logits in reference:
        expected, rows = logits.log_softmax(1), slice(done, done + len(logits))
        best = torch.from_numpy(served.logprobs[rows])
        found = torch.full_like(expected, -math.inf)
        found.scatter_(1, torch.from_numpy(served.ids[rows]), best)
        found.scatter_(1, following[rows, None], torch.from_numpy(served.actual[rows, None]))
        known = found != -math.inf
        left_over = (1 - found.exp().sum(1, keepdim=True)).clamp(min=SMALLEST_TAIL).log()
        tail = expected.masked_fill(known, -math.inf).log_softmax(1) + left_over
        yield expected, torch.where(known, found, tail.minimum(best[:, -1:]))
        done += len(logits)


def summarize(compared: Sequence[Compared], tokenizer: ChatTokenizer) -> Quality:
    counted = list(zip(compared, _first_new_rows([c.example for c in compared]), strict=True))
    kl = np.concatenate([c.kl[first:] for c, first in counted])
    agrees = [(c.reference.best == c.planned.best)[first:, 0] for c, first in counted]
    prompts = [(c, slice(first, c.answer_rows.start)) for c, first in counted]
    reference = _perplexity([c.reference.losses[rows] for c, rows in prompts])
    planned = _perplexity([c.planned.losses[rows] for c, rows in prompts])
    worst = sorted(counted, key=lambda each: -each[0].kl[each[1] :].mean())[:WORST_EXAMPLES]
    return Quality(
        tokens=len(kl),
        top1_agreement=float(np.concatenate(agrees).mean()),
        kl=float(kl.mean()),
        kl_p99=float(np.percentile(kl, 99)),
        reference_perplexity=reference,
        perplexity=planned,
        perplexity_change=planned / reference - 1,
        worst=tuple(_divergence(each, first, tokenizer) for each, first in worst),
    )


def served_agreement(compared: Sequence[Compared]) -> float:
    """The share of the tokens really served that the reference would have chosen too."""
    agrees = [c.reference.best[c.answer_rows, 0] == c.example.answer for c in compared]
    return float(np.concatenate(agrees).mean())


def _digest(logs: Tensor, following: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    best = logs.topk(CHOICES)
    return -logs.gather(1, following)[:, 0], best.indices, best.values.exp()


def _joined(digests: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Predictions:
    return Predictions(*(torch.cat(parts).numpy() for parts in zip(*digests, strict=True)))


def _first_new_rows(examples: Sequence[Example]) -> list[int]:
    """Each example's first row after a shared prefix, lest a system prompt outweigh the rest."""
    firsts: dict[tuple[int, ...], int] = {}
    before: tuple[int, ...] = ()
    for asked in sorted(example.asked for example in examples):
        firsts[asked], before = max(shared_length(before, asked) - 1, 0), asked
    return [firsts[example.asked] for example in examples]


def _perplexity(losses: Sequence[NDArray[np.float32]]) -> float:
    total, count = sum(float(each.sum()) for each in losses), sum(map(len, losses))
    return math.exp(min(total / max(count, 1), LARGEST_LOSS))


def _divergence(compared: Compared, first: int, tokenizer: ChatTokenizer) -> Divergence:
    row = first + int(compared.kl[first:].argmax())

    def choices(model: Predictions) -> tuple[Choice, ...]:
        pairs = zip(model.best[row].tolist(), model.best_probabilities[row].tolist(), strict=True)
        return tuple(Choice(tokenizer.decode([id]) or f"<token {id}>", p) for id, p in pairs)

    return Divergence(
        where=compared.example.prompt.where,
        mean_kl=float(compared.kl[first:].mean()),
        context=tokenizer.decode(compared.example.tokens[: row + 1][-CONTEXT_TOKENS:]),
        kl=float(compared.kl[row]),
        reference=choices(compared.reference),
        planned=choices(compared.planned),
    )


@dataclass(frozen=True)
class Acceptance:
    """How often a draft's tokens would be accepted, and what that would gain."""

    draft: str
    acceptance: float  # the chance that one more draft token is accepted
    tokens: int  # drafted in each step, as in a plan's `speculation`
    tokens_per_step: float
    judged_tokens: int
    predicted_speedup: float | None = None  # of the plan's decoding at best; None without room


def ngram_acceptance(plan: Plan, examples: Sequence[Example]) -> Acceptance:
    measured = measure(NGRAM, examples, (NgramLookup().draft for _ in examples), _depth(plan))
    return _priced(measured, plan, None)


def _replay_draft(run: SampleRun, examples: Sequence[Example], draft: Model) -> Replay:
    """Run a draft model as it would be served: on the card that samples, in its formats."""
    if native_refusal(shape := draft.architecture):
        return TransformersReplay(draft, run.fetch(draft), examples)
    stage = next(replica for replica in run.plan.replicas if replica.role != "prefill").stages[-1]
    kv = stage.dtype if run.served_scores else stage.kv  # another engine has other KV formats
    formats = Formats(dtype=stage.dtype, weights=shape.quantization or stage.dtype, kv=kv)
    layout = LayerLayout(formats, ((split_stage(shape, [1])[0], run.devices[stage.cards[0].id]),))
    layouts = [layout] * len(shape.layers)
    return LayerwiseReplay(shape, run.fetch(draft), layouts, examples, "Running the draft")


def model_acceptance(run: SampleRun, examples: Sequence[Example], draft: Model) -> Acceptance:
    replay, shape = _replay_draft(run, examples, draft), draft.architecture

    def drafter(index: int) -> Drafter:
        asked = len(examples[index].asked)
        guesses = [t for rows in replay.logits(index, asked - 1) for t in rows.argmax(1).tolist()]
        # Each guess follows the true text. So does a real draft, up to its first mistake.
        return lambda text, depth: guesses[len(text) - asked :][:depth]

    drafters = map(drafter, range(len(examples)))
    return _priced(measure(draft.source, examples, drafters, _depth(run.plan)), run.plan, shape)


def mtp_acceptance(plan: Plan, examples: Sequence[Example], replay: LayerwiseReplay) -> Acceptance:
    def drafter(example: Example, drafts: Sequence[list[int]]) -> Drafter:
        return lambda text, depth: drafts[len(text) - len(example.asked) - 1]

    drafters = map(drafter, examples, replay.mtp_drafts(depth := _depth(plan)))
    return _priced(measure(MTP, examples, drafters, depth), plan, None)


def measure(
    draft: str, examples: Sequence[Example], drafters: Iterable[Drafter], depth: int
) -> Acceptance:
    """Step through the answers as speculative decoding does, and count the accepted drafts.

    The planner counts on `depth` drafts in every step, so a missing one counts as rejected.
    """
    accepted = judged = steps = gained = 0
    for example, drafter in zip(examples, drafters, strict=True):
        tokens, known = example.tokens, len(example.asked) + 1  # the prefill gives one
        while truth := tokens[known : known + depth]:
            drafts = drafter(tokens[:known], depth)
            right = shared_length(drafts, truth)
            accepted += right
            judged += min(right + 1, len(truth))
            gain = min(right + 1, len(tokens) - known)
            steps, gained, known = steps + 1, gained + gain, known + gain
    return Acceptance(draft, accepted / max(judged, 1), depth, gained / max(steps, 1), judged)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of two sequences' common prefix."""
    most = min(len(one), len(other))
    return next((index for index in range(most) if one[index] != other[index]), most)


def _priced(measured: Acceptance, plan: Plan, draft: Architecture | None) -> Acceptance:
    speculation = Speculation(measured.draft, measured.tokens, measured.acceptance)
    speedup = best_speedup(plan, speculation, draft, max(measured.tokens_per_step, 1))
    return replace(measured, predicted_speedup=speedup)


def _depth(plan: Plan) -> int:
    return max((r.speculation.tokens for r in plan.replicas if r.speculation), default=USUAL_DEPTH)
