"""The reference's draws in one launch, with no temporaries and no wait for the card.

Top-k and top-p need no sort: each is the least gap below the best logit within which enough tokens,
or enough mass, lie. Gaps order as their bits do, so that gap is found a bit at a time.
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


def sample(logits: Tensor, settings: Sequence[types.SamplingParams], positions: Ints) -> Tensor:
    count, vocab = logits.shape
    draws = sampler.SamplingArrays.of(settings, positions, vocab)
    floats = draws.temperatures.view(np.int32), draws.top_p.view(np.int32)
    table = np.column_stack([*floats, draws.top_k, draws.keys]).astype(np.int32)
    tokens = logits.new_empty(count, dtype=torch.int64)
    columns = min(power_above(vocab), 4096)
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
    chosen = tl.zeros([columns], tl.int32)
    broken = tl.zeros([columns], tl.int32)
    for first in range(0, vocab, columns):
        token = first + tl.arange(0, columns)
        scores = tl.load(logits + token, token < vocab, other=float("-inf")).to(tl.float32)
        broken |= ((token < vocab) & ~(tl.abs(scores) < float("inf"))).to(tl.int32)
        chosen = tl.where(scores > best, token, chosen)
        best = tl.maximum(scores, best)
    highest, finite = tl.max(best), tl.max(broken) == 0

    if finite & (temperature >= GREEDY_BELOW):
        cooling = -1 / temperature
        reach = tl.full([], INFINITE_GAP - 1, tl.int32)
        if top_k < vocab:
            reach = _reach(logits, highest, 0.0, top_k.to(tl.float32), vocab, columns)
        if top_p < 1:
            # Of the tokens that tie for the last of k places, only those with a place count.
            ties = _mass(logits, highest, 0.0, reach + 1, vocab, columns) - top_k
            total = _mass(logits, highest, cooling, reach + 1, vocab, columns)
            total -= ties * tl.exp(reach.to(tl.float32, bitcast=True) * cooling)
            nucleus = _reach(logits, highest, cooling, top_p * total, vocab, columns)
            reach = tl.minimum(reach, nucleus)
        low, high = tl.load(table + 3), tl.load(table + 4)
        best = tl.full([columns], float("-inf"), tl.float32)
        for first in range(0, vocab, columns):
            token = first + tl.arange(0, columns)
            gaps = _gaps(logits, token, highest, vocab)
            scores = _gumbel(token, low, high) - tl.div_rn(gaps, temperature)
            scores = tl.where(gaps.to(tl.int32, bitcast=True) <= reach, scores, float("-inf"))
            chosen = tl.where(scores > best, token, chosen)
            best = tl.maximum(scores, best)

    winner = tl.min(tl.where(best == tl.max(best), chosen, vocab))
    tl.store(tokens + row, tl.where(finite, winner, NOT_FINITE))


@triton.jit
def _gaps(
    logits: tl.tensor, token: tl.tensor, highest: tl.tensor, vocab: tl.constexpr
) -> tl.tensor:
    scores = tl.load(logits + token, token < vocab, other=float("-inf"))
    return tl.abs(highest - scores.to(tl.float32))


@triton.jit
def _mass(
    logits: tl.tensor,
    highest: tl.tensor,
    cooling: tl.tensor,
    limit: tl.tensor,
    vocab: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """Sum the weights of the tokens whose gap's bits are under `limit`, or uncooled, count them."""
    total = tl.zeros([columns], tl.float32)
    for first in range(0, vocab, columns):
        gaps = _gaps(logits, first + tl.arange(0, columns), highest, vocab)
        within = gaps.to(tl.int32, bitcast=True) < tl.minimum(limit, INFINITE_GAP)
        total += tl.where(within, tl.exp(gaps * cooling), 0.0)
    return tl.sum(total)


@triton.jit
def _reach(
    logits: tl.tensor,
    highest: tl.tensor,
    cooling: tl.tensor,
    goal: tl.tensor,
    vocab: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """The bits of the least gap within which the mass reaches `goal`."""
    reach = tl.full([], 0, tl.int32)
    bit = tl.full([], 2**30, tl.int32)
    for _ in range(31):
        short = _mass(logits, highest, cooling, reach | bit, vocab, columns) < goal
        reach = tl.where(short, reach | bit, reach)
        bit >>= 1
    return reach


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
