"""The reference's draws in one launch, with no temporaries and no wait for the card.

Top-k and top-p need no sort: each keeps the tokens within some gap below the best logit, and gaps
order as their bits do. Top-k's gap is sought among each lane's two best logits, in registers.
Top-p's is never sought: a token is drawn, and if it proves to lie outside the nucleus, the draw is
repeated among the better ones. The noise is the same each time, so the result is the reference's.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor import types
from mixfleet.executor.model.backends.triton.target import power_above
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.layers import sampler

GREEDY_BELOW = tl.constexpr(sampler.GREEDY_BELOW)
NOT_FINITE = tl.constexpr(types.NOT_FINITE)
INFINITE_GAP = tl.constexpr(0x7F800000)
LANES = 4096  # logits that a row's program reads at once


def sample(logits: Tensor, settings: Sequence[types.SamplingParams], positions: Ints) -> Tensor:
    count, vocab = logits.shape
    draws = sampler.SamplingArrays.of(settings, positions, vocab)
    floats = draws.temperatures.view(np.int32), draws.top_p.view(np.int32)
    table = np.column_stack([*floats, draws.top_k, draws.keys]).astype(np.int32)
    tokens = logits.new_empty(count, dtype=torch.int64)
    columns = min(power_above(vocab), LANES)
    _sample[(count,)](
        logits.contiguous(), upload(table, logits.device), tokens, vocab, columns, num_warps=16
    )
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab
    table += row * 5
    temperature = tl.load(table).to(tl.float32, bitcast=True)
    top_p = tl.load(table + 1).to(tl.float32, bitcast=True)
    top_k = tl.load(table + 2)

    best = tl.full([columns], float("-inf"), tl.float32)
    second = tl.full([columns], float("-inf"), tl.float32)
    chosen = tl.zeros([columns], tl.int32)
    broken = tl.zeros([columns], tl.int32)
    for first in range(0, vocab, columns):
        token = first + tl.arange(0, columns)
        scores = tl.load(logits + token, token < vocab, other=float("-inf")).to(tl.float32)
        broken |= ((token < vocab) & ~(tl.abs(scores) < float("inf"))).to(tl.int32)
        chosen = tl.where(scores > best, token, chosen)
        second = tl.maximum(tl.minimum(scores, best), second)
        best = tl.maximum(scores, best)
    highest, finite = tl.max(best), tl.max(broken) == 0
    winner = tl.min(tl.where(best == highest, chosen, vocab))

    if finite & (temperature >= GREEDY_BELOW):
        reach = tl.full([], INFINITE_GAP - 1, tl.int32)
        total = tl.zeros([], tl.float32)
        if top_k < vocab:
            reach = _kth_of_lanes(_bits(highest - best), _bits(highest - second), top_k)
            count, total = _nearer(logits, highest, temperature, reach, vocab, columns)
            if count >= top_k:  # some lane had three of them
                reach = _kth_of_all(logits, highest, top_k, vocab, columns)
                count, total = _nearer(logits, highest, temperature, reach, vocab, columns)
            # Of the tokens that tie for the last of k places, only those with a place count.
            total += (top_k - count) * tl.exp(-reach.to(tl.float32, bitcast=True) / temperature)
        elif top_p < 1:
            total = _nearer(logits, highest, temperature, reach, vocab, columns)[1]
        while reach >= 0:
            winner = _draw(logits, highest, temperature, reach, table + 3, vocab, columns)
            gap = _bits(highest - tl.load(logits + winner).to(tl.float32))
            reach = tl.full([], -1, tl.int32)
            if (top_p < 1) & (gap > 0):
                better = _nearer(logits, highest, temperature, gap, vocab, columns)[1]
                reach = tl.where(better < top_p * total, -1, gap - 1)

    tl.store(tokens + row, tl.where(finite, winner, NOT_FINITE))


@triton.jit
def _bits(gaps: tl.tensor) -> tl.tensor:
    return tl.abs(gaps).to(tl.int32, bitcast=True)


@triton.jit
def _gaps(
    logits: tl.tensor, token: tl.tensor, highest: tl.tensor, vocab: tl.constexpr
) -> tl.tensor:
    scores = tl.load(logits + token, token < vocab, other=float("-inf"))
    return tl.abs(highest - scores.to(tl.float32))


@triton.jit
def _nearer(
    logits: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    limit: tl.tensor,
    vocab: tl.constexpr,
    columns: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the total weight of the tokens whose gap's bits are under `limit`."""
    count, total = tl.zeros([columns], tl.int32), tl.zeros([columns], tl.float32)
    cooling = -1 / temperature
    for first in range(0, vocab, columns):
        gaps = _gaps(logits, first + tl.arange(0, columns), highest, vocab)
        within = _bits(gaps) < tl.minimum(limit, INFINITE_GAP)
        count += within.to(tl.int32)
        total += tl.where(within, tl.exp(gaps * cooling), 0.0)
    return tl.sum(count), tl.sum(total)


@triton.jit
def _kth_of_lanes(best: tl.tensor, second: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The bits of the kth least of these gaps, or of the widest finite gap if there are too few."""
    reach = tl.full([], 0, tl.int32)
    bit = tl.full([], 2**30, tl.int32)
    for _ in range(31):
        count = tl.sum((best < reach | bit).to(tl.int32) + (second < reach | bit).to(tl.int32))
        reach = tl.where(count < k, reach | bit, reach)
        bit >>= 1
    return tl.minimum(reach, INFINITE_GAP - 1)


@triton.jit
def _kth_of_all(
    logits: tl.tensor, highest: tl.tensor, k: tl.tensor, vocab: tl.constexpr, columns: tl.constexpr
) -> tl.tensor:
    """The bits of the kth least gap, found in a pass for each bit."""
    reach = tl.full([], 0, tl.int32)
    bit = tl.full([], 2**30, tl.int32)
    for _ in range(31):
        count = _nearer(logits, highest, 1.0, reach | bit, vocab, columns)[0]
        reach = tl.where(count < k, reach | bit, reach)
        bit >>= 1
    return reach


@triton.jit
def _draw(
    logits: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    reach: tl.tensor,
    keys: tl.tensor,
    vocab: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """The token with the highest score after noise, of those whose gap's bits are within reach."""
    low, high = tl.load(keys), tl.load(keys + 1)
    best = tl.full([columns], float("-inf"), tl.float32)
    chosen = tl.zeros([columns], tl.int32)
    for first in range(0, vocab, columns):
        token = first + tl.arange(0, columns)
        gaps = _gaps(logits, token, highest, vocab)
        scores = _gumbel(token, low, high) - tl.div_rn(gaps, temperature)
        scores = tl.where(_bits(gaps) <= reach, scores, float("-inf"))
        chosen = tl.where(scores > best, token, chosen)
        best = tl.maximum(scores, best)
    return tl.min(tl.where(best == tl.max(best), chosen, vocab))


@triton.jit
def _gumbel(token: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    bits = _mix(token.to(tl.uint32) + low.to(tl.uint32, bitcast=True))
    bits = _mix(bits ^ high.to(tl.uint32, bitcast=True))
    uniform = ((bits & (2**23 - 1)).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
