"""Chooses a token for each row of logits.

A row takes the largest of logit / temperature + Gumbel noise, and the noise is a hash of the seed,
the position and the token. So the choice needs no generator state, and does not depend on the
batch, on preemption or on the card. Rounding can change it only where two tokens all but tie.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.devices import upload
from mixfleet.executor.types import NOT_FINITE, SamplingParams

Keys = NDArray[np.uint64]

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
LIKELY_TOKENS = 512  # most nuclei are no larger, which saves sorting the vocabulary
# Drawing takes several temporaries for each logit, so a large batch is drawn in parts.
PARTS, LEAST_PART_ROWS = 4, 8


@dataclass(frozen=True)
class SamplingArrays:
    """The settings of some rows, as arrays."""

    temperatures: NDArray[np.float32]
    top_p: NDArray[np.float32]
    top_k: Ints  # the whole vocabulary, where there is no limit
    keys: NDArray[np.int32]  # [rows, 2], of the noise

    @classmethod
    def of(
        cls, settings: Sequence[SamplingParams], positions: Ints, vocab: int
    ) -> "SamplingArrays":
        seeds = np.array([setting.seed or 0 for setting in settings], np.uint64)
        return cls(
            np.array([setting.temperature for setting in settings], np.float32),
            np.array([setting.top_p for setting in settings], np.float32),
            np.array([s.top_k if 0 < s.top_k < vocab else vocab for s in settings]),
            _mix64(_mix64(seeds) + positions.astype(np.uint64)).view(np.int32).reshape(-1, 2),
        )


def sample(logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
    """A token for each row of [rows, vocab]; NOT_FINITE for one with a NaN or an infinity."""
    logits, vocab = logits.float(), logits.shape[1]
    highest, tokens = logits.max(1)
    finite = highest.isfinite() & logits.amin(1).isfinite()
    drawn = np.flatnonzero([setting.temperature >= GREEDY_BELOW for setting in settings])
    part_rows = max(-(-len(drawn) // PARTS), LEAST_PART_ROWS)
    for first in range(0, len(drawn), part_rows):
        part = drawn[first : first + part_rows]
        rows = upload(part, logits.device)
        draws = SamplingArrays.of([settings[row] for row in part], positions[part], vocab)
        tokens[rows] = _draw(logits[rows].sub_(highest[rows, None]), draws)
    return tokens.masked_fill_(~finite, NOT_FINITE)


def _draw(scores: Tensor, draws: SamplingArrays) -> Tensor:
    vocab, device, top_k = scores.shape[1], scores.device, draws.top_k
    keys = upload(draws.keys, device)
    scores /= upload(draws.temperatures, device)[:, None]
    if (top_k < vocab).any() or (draws.top_p < 1).any():
        likely = min(int(top_k[top_k < vocab].max(initial=LIKELY_TOKENS)), vocab)
        limits = upload(top_k, device)[:, None], upload(draws.top_p, device)[:, None]
        cutoffs = _cutoffs(scores, *limits, likely)
        if cutoffs.isnan().any():
            cutoffs = _cutoffs(scores, *limits, vocab)
        kept = scores >= cutoffs
        scores.masked_fill_(~kept, -torch.inf)
        if kept.count_nonzero() <= len(scores) * LIKELY_TOKENS:  # so only they need noise
            rows, tokens = kept.nonzero().T
            scores[rows, tokens] += _gumbel(keys[rows], tokens[:, None].int())[:, 0]
            return scores.argmax(1)
    every_token = torch.arange(vocab, dtype=torch.int32, device=device)
    return scores.add_(_gumbel(keys, every_token)).argmax(1)


def _cutoffs(scores: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    """Each row's lowest score that survives top-k and then top-p.

    It is NaN where that score lies beyond the row's best `width`.
    """
    vocab = scores.shape[1]
    best = scores.topk(width).values
    best.masked_fill_(torch.arange(width, device=scores.device) >= top_k, -torch.inf)
    total = torch.where(top_k < vocab, best.logsumexp(1, True), scores.logsumexp(1, True))
    nucleus = ((best - total).exp_().cumsum_(1) < top_p).sum(1, keepdim=True) + 1
    kept = torch.where(top_p < 1, nucleus.minimum(top_k), top_k)
    cutoffs = best.gather(1, kept.clamp(max=width) - 1).masked_fill_(kept > width, torch.nan)
    return cutoffs.masked_fill_(kept == vocab, -torch.inf)


def _gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    bits = _mix32(tokens + keys[:, :1])
    bits = _mix32(bits.bitwise_xor_(keys[:, 1:]))
    # 23 bits and a half are exact in float32, which keeps this strictly between 0 and 1.
    uniform = bits.bitwise_and_(2**23 - 1).float().add_(0.5).div_(2**23)
    return uniform.log_().neg_().log_().neg_()


def _mix64(keys: Keys) -> Keys:
    """SplitMix64's step."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


def _mix32(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place, on the signed integers that every device has."""

    def fold(shift: int) -> Tensor:
        return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1))

    fold(16).mul_(0x85EBCA6B - 2**32)
    fold(13).mul_(0xC2B2AE35 - 2**32)
    return fold(16)
