"""Hyper-connections (mHC): several residual streams, which each block reads, mixes and adds to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mixfleet.executor.model.quantization.formats import rms_norm
from mixfleet.planner.models.architecture import Sinkhorn


@dataclass(frozen=True)
class HyperConnection:
    """One block's weights, in float32.

    From a token's streams they give a logit for reading each stream, one for writing to each, and
    one for each pair of streams.
    """

    weight: Tensor  # [logits, streams * hidden]
    gains: Tensor  # [logits]
    biases: Tensor  # [logits]
    sinkhorn: Sinkhorn
    norm_eps: float


def read_streams(streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
    """The block's input, and [rows, 1 + streams, streams]: what each new stream takes.

    That is of the block's output first, and then of each old stream.
    """
    count, eps = streams.shape[1], connection.sinkhorn.eps
    flat = streams.flatten(1).float()
    logits = rms_norm(flat, None, connection.norm_eps) @ connection.weight.T
    logits = logits.mul_(connection.gains).add_(connection.biases).view(len(flat), -1, count)
    reads, writes, pairs = logits.tensor_split((1, 2), 1)
    pairs = pairs.softmax(2).add_(eps)
    pairs /= pairs.sum(1, keepdim=True).add_(eps)
    for _ in range(connection.sinkhorn.iterations - 1):
        pairs /= pairs.sum(2, keepdim=True).add_(eps)
        pairs /= pairs.sum(1, keepdim=True).add_(eps)
    rows = torch.bmm(reads.sigmoid().add_(eps), flat.view(streams.shape))[:, 0]
    return rows.to(streams.dtype), torch.cat((2 * writes.sigmoid(), pairs), 1)


def write_streams(streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
    sources = torch.cat((update[:, None], streams), 1)
    return torch.bmm(mix.mT, sources.float()).to(streams.dtype)
