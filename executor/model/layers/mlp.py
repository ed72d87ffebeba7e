"""A rank's part of a layer's MLP, dense or a mixture of experts. The ranks' results are summed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import lcm

import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.matmul import Kernel
from mixfleet.planner.engines.native_kernels import FEW_EXPERTS
from mixfleet.planner.models.architecture import Architecture, Experts
from mixfleet.planner.plan.placement import Shard, Span

ALIGNMENT = 16  # of the sides of a matrix, which fused kernels ask for

# From [rows, hidden], and each row's picked experts with their weights, to the sum in any float.
RoutedExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
# From [rows, hidden] to each row's picked experts and their weights, both [rows, active].
Route = Callable[[Tensor], tuple[Tensor, Tensor]]
Gate = Callable[[Tensor, float | None], Tensor]  # `Operations.gate`


@dataclass(frozen=True)
class Linear:
    """A projection, in whatever formats its matrices are held."""

    kernels: tuple[Kernel, ...]  # side by side; more than one where formats keep matrices apart
    bias: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        parts = [kernel(rows) for kernel in self.kernels]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linear
    down: Linear
    gate: Gate
    limit: float | None = None  # of a clamped SwiGLU

    def __call__(self, rows: Tensor) -> Tensor:
        return self.down(self.gate(self.gate_up(rows), self.limit))


@dataclass(frozen=True)
class ExpertSource:
    """A rank's experts in one layer, yet to be loaded, so that no back end holds two copies."""

    widths: Sequence[int]  # of the part that the rank holds of each; 0 for none
    load: Callable[[int], GatedMlp]

    def only(self, indices: Sequence[int]) -> "ExpertSource":
        return ExpertSource([self.widths[i] for i in indices], lambda at: self.load(indices[at]))


@dataclass(frozen=True)
class SequentialExperts:
    """Runs experts one after another, each on all of its tokens, whatever their requests."""

    experts: tuple[GatedMlp | None, ...]

    def __call__(self, rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        order = picked.flatten().argsort(stable=True)
        counts = torch.bincount(picked.flatten(), minlength=len(self.experts)).tolist()
        tokens, weights = order // picked.shape[1], weights.flatten()[order, None]
        total = torch.zeros_like(rows, dtype=torch.float32)
        first = 0
        for expert, count in zip(self.experts, counts, strict=True):
            if expert and count:
                mine = slice(first, first + count)
                update = expert(rows.index_select(0, tokens[mine]))
                total.index_add_(0, tokens[mine], update * weights[mine])
            first += count
        return total


@dataclass(frozen=True)
class Router:
    """Picks each row's experts and weighs them. In float32, so that unlike cards pick alike."""

    shape: Experts
    weight: Tensor  # [experts, hidden]
    pick_bias: Tensor | None

    def logits(self, rows: Tensor) -> Tensor:
        return torch.mm(rows.float(), self.weight.float().T)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        routing, logits = self.shape.routing, self.logits(rows)
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(1)
        merits = scores if self.pick_bias is None else scores + self.pick_bias
        if routing.active_groups < routing.groups:
            grouped = merits.view(len(rows), routing.groups, -1)
            best = grouped.topk(2).values.sum(2).topk(routing.active_groups).indices
            barred = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            merits = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        picked = merits.topk(self.shape.active).indices
        weights = scores.gather(1, picked)
        if routing.normalized:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return picked, weights * routing.gain


@dataclass(frozen=True, kw_only=True)
class MoE:
    route: Route
    experts: RoutedExperts
    shared: GatedMlp | None
    shared_gate: Linear | None = None  # to one logit, that weighs the shared expert

    def __call__(self, rows: Tensor) -> Tensor:
        total = self.experts(rows, *self.route(rows))
        if self.shared and self.shared_gate:
            total.addcmul_(self.shared(rows), self.shared_gate(rows).sigmoid_())
        elif self.shared:
            total.add_(self.shared(rows))
        return total.to(rows.dtype)


def expert_columns(model: Architecture, shard: Shard, experts: Experts) -> list[Span]:
    """The columns of each expert that a rank holds.

    The experts lie end to end and are cut as the dense MLP is. So a rank holds whole ones, and part
    of the one at each end of its run, which keeps its bytes in proportion.
    """
    if experts.count <= FEW_EXPERTS:
        return [columns(model, shard, experts.width)] * experts.count
    first, last = (cut * experts.count / model.mlp_width for cut in shard.mlp)
    return [
        (_column(model, first - index, experts.width), _column(model, last - index, experts.width))
        for index in range(experts.count)
    ]


def columns(model: Architecture, shard: Shard, width: int) -> Span:
    """The rank's share of an MLP of any width."""
    if width == model.mlp_width:
        return shard.mlp
    first, last = (_column(model, cut / model.mlp_width, width) for cut in shard.mlp)
    return first, last


def _column(model: Architecture, share: float, width: int) -> int:
    unit = lcm(model.quantization_group, ALIGNMENT if width >= 16 * ALIGNMENT else 1)
    return width if share >= 1 else min(max(round(share * width / unit) * unit, 0), width)
