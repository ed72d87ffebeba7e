"""A model layer by layer: enough to cost any rank's slice of it, and to run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from mixfleet.planner.models.cache import CacheSpec

Split = Literal["heads", "kv_heads", "mlp", "vocab", "none"]
Block = Literal["attention", "mlp", "experts", "embedding", "head"]


@dataclass(frozen=True)
class TensorSpec:
    """One module's parameters, and the axis along which the ranks of a stage divide them.

    A fused projection is listed as its parts, which share its name. One record covers all of a
    layer's experts, with `*` for their index.
    """

    name: str  # as in the checkpoint, below the layer's prefix
    parameters: int
    block: Block  # "experts" is routed experts alone; routers and shared experts are "mlp"
    split: Split  # "none" is whole on every rank
    matrix: bool = True  # multiplies each token; false for norms and biases
    quantized: str | None = None  # fp8, int8, w8a8 or int4 where the checkpoint stores it so
    quantized_bytes: int = 0  # its size then, with scales and zero points
    shape: tuple[int, int] | None = None  # outputs and inputs, if it is a quantizable projection
    scale_covers: tuple[int | None, int | None] = (1, None)  # outputs and inputs; None is all
    cut_by_inputs: bool = False
    uncut_bytes: int = 0  # of `quantized_bytes`, that every rank holds whole


@dataclass(frozen=True)
class GroupedAttention:
    """Multi-head or grouped-query attention (GQA), which caches keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    kind: ClassVar = "grouped"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(kv_heads=self.kv_heads, vectors=2, width=self.head_dim, window=self.window)


@dataclass(frozen=True)
class Indexer:
    """Picks the `top_k` tokens that sparse attention reads."""

    top_k: int
    heads: int
    head_dim: int
    pool: int = 1  # tokens that share one cached key
    shared: bool = False  # reuses an earlier layer's choice, so has no weights or keys


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), which caches one compressed vector for each token."""

    heads: int
    kv_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    indexer: Indexer | None = None
    window: ClassVar[None] = None
    kind: ClassVar = "latent"

    def cache_spec(self) -> CacheSpec:
        indexer, width = self.indexer, self.kv_rank + self.rope_dim
        keys = indexer.head_dim / indexer.pool if indexer and not indexer.shared else 0.0
        return CacheSpec(kv_heads=1, vectors=1, width=width, indexer_values=keys)


@dataclass(frozen=True)
class LinearAttention:
    """Linear attention, which caches a state of fixed size for each sequence, and no tokens."""

    heads: int
    key_dim: int
    value_dim: int
    state_bytes: int  # recurrent and convolution state of one sequence
    window: ClassVar[None] = None
    kind: ClassVar = "linear"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(state_bytes=self.state_bytes)


@dataclass(frozen=True)
class DenseMlp:
    width: int
    bias: bool = False
    kind: ClassVar = "dense"


@dataclass(frozen=True)
class Routing:
    """How a token's experts are picked and weighed."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid adds a learned bias to pick
    normalized: bool = True  # the picked experts' weights sum to one
    gain: float = 1.0  # multiplies those weights
    groups: int = 1
    active_groups: int = 1  # picks come from this many of the groups


@dataclass(frozen=True)
class Experts:
    """A mixture of experts (MoE), of which each token uses `active`."""

    count: int
    active: int
    width: int
    shared_width: int = 0
    routing: Routing = Routing()
    kind: ClassVar = "experts"


Attention = GroupedAttention | LatentAttention | LinearAttention


@dataclass(frozen=True)
class Layer:
    """One decoder layer. Layers that cost the same compare equal."""

    attention: Attention
    mlp: DenseMlp | Experts
    tensors: tuple[TensorSpec, ...]

    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec()


@dataclass(frozen=True)
class Rope:
    theta: float
    dims: int  # of each head, that rotate
    interleaved: bool = False  # pairs are neighbours, not halves
    scaling: Mapping[str, Any] = field(default_factory=dict, hash=False)  # with "rope_type"


@dataclass(frozen=True)
class Architecture:
    """A text model's shape, layer by layer.

    `heads`, `kv_heads`, `mlp_width` and `vocab` are the axes that a plan's shards cut. A layer with
    other dimensions, such as experts or linear attention, is cut in the same proportions. Latent
    attention counts as one KV head.
    """

    family: str  # the text model's `model_type`
    hidden: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocab: int
    layers: tuple[Layer, ...]
    embedding: tuple[TensorSpec, ...]  # on the first stage
    head: tuple[TensorSpec, ...]  # on the last stage, with the final norm; listed even when tied
    tied: bool
    max_context: int
    dtype: str  # fp32, bf16 or fp16: the format of whatever is not quantized
    norm_eps: float
    rope: Rope
    activation: str = "silu"
    sandwich_norms: bool = False  # each block's output is normalised too
    residual_streams: int = 1  # hidden-sized vectors a token carries between layers
    quantization: str | None = None  # the format of the checkpoint's quantized tensors
    quantization_group: int = 1  # MLP shards are cut at multiples of this
    packing: str | None = None  # how the checkpoint lays those tensors out, such as "awq gemm"
    kv_format: str | None = None  # where the checkpoint declares one
    vision_parameters: int = 0  # of a tower that some engines load beside the text model

    def has(self, attention: type[Attention]) -> bool:
        return any(isinstance(layer.attention, attention) for layer in self.layers)


@dataclass(frozen=True)
class Stored:
    """What safetensors headers add to a config.

    A quantized checkpoint has the bytes of each projection by module name: 0 if it is left in
    `dtype`.
    """

    dtype: str
    layers: tuple[Mapping[str, int], ...] = field(default=(), hash=False)
    head: Mapping[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Model:
    """An architecture, with the config that it was read from and where that came from."""

    source: str  # a Hub id, or an absolute path
    revision: str | None
    architecture: Architecture
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    stored: Stored | None = None  # where the checkpoint's headers could be read
    origin: str = field(default="config.json", compare=False)  # of the config, in words
