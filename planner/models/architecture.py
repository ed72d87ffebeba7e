"""A model layer by layer: enough to cost any rank's slice of it, and to run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any, ClassVar, Literal

from mixfleet.planner.models.cache import CacheSpec

Split = Literal["heads", "kv_heads", "key_heads", "mlp", "vocab", "none"]
Block = Literal["attention", "mlp", "experts", "embedding", "head"]


BITS = {"fp8": 8, "int8": 8, "w8a8": 8, "int4": 4}


@dataclass(frozen=True)
class QuantScheme:
    """How a checkpoint stores a matrix. With the method, this decides which kernel can run it.

    A scale covers `rows` outputs by `group` inputs, and None is all of them. So FP8 in blocks is
    (128, 128), by channel (1, None) and by tensor (None, None).
    """

    format: str  # as plans name it: fp8, int8, w8a8, or int4 for any 4-bit encoding
    scale_bytes: float  # with its zero point
    group: int | None = None
    rows: int | None = 1
    index_bytes: int = 0  # for each input, naming its group
    shuffled: bool = False  # act-order: the inputs of a group are not neighbours
    symmetric: bool = True  # has no zero points to apply
    encoding: Literal["nvfp4", "mxfp4", "mxfp8", "nf4", "fp4"] | None = None  # if not plain
    activations: Literal["fp8", "int8", "fp4"] | None = None  # if it is meant to quantize inputs

    def scales_bytes(self, outputs: int, inputs: int) -> float:
        scales = ceil(outputs / (self.rows or outputs)) * ceil(inputs / (self.group or inputs))
        if self.encoding in ("nf4", "fp4"):  # bitsandbytes' groups run on from row to row
            scales = ceil(outputs * inputs / (self.group or inputs))
        return scales * self.scale_bytes

    def stored_bytes(self, outputs: int, inputs: int) -> int:
        weights = outputs * inputs * BITS[self.format] / 8
        return ceil(weights + self.scales_bytes(outputs, inputs) + inputs * self.index_bytes)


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
    matrix: bool = True  # multiplies each token; false for norms, biases and lookup tables
    scheme: QuantScheme | None = None  # where the checkpoint stores it quantized
    quantized_bytes: int = 0  # its size then, with scales and zero points
    shape: tuple[int, int] | None = None  # outputs and inputs, if it is a quantizable projection
    cut_by_inputs: bool = False
    uncut_bytes: int = 0  # of `quantized_bytes`, that every rank holds whole

    @property
    def quantized(self) -> str | None:
        """The format that the checkpoint stores it in, if that is not the model's dtype."""
        return self.scheme.format if self.scheme else None

    @property
    def scale_covers(self) -> tuple[int | None, int | None]:
        """The outputs and inputs that share a scale. None is all."""
        return (self.scheme.rows, self.scheme.group) if self.scheme else (1, None)


@dataclass(frozen=True)
class Indexer:
    """Picks the `top_k` tokens that sparse attention reads."""

    top_k: int
    heads: int
    head_dim: int
    pool: int = 1  # tokens that share one cached key
    shared: bool = False  # reuses an earlier layer's choice, so has no weights or keys
    interleaved_rope: bool = False  # which may differ from the model's
    reads_tail: bool = True  # the latest tokens, that fill no pool yet, are always read

    @property
    def picks(self) -> int:
        """The pools that a token reads at most: those chosen, and the one still being filled."""
        return self.top_k // self.pool + (1 if self.pool > 1 else 0)


def _indexer_values(indexer: Indexer | None) -> float:
    return indexer.head_dim / indexer.pool if indexer and not indexer.shared else 0.0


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
    gated: bool = False  # each query comes with a gate for its head's output
    value_dim: int | None = None  # where values are not as wide as keys
    chunked: bool = False  # the window does not slide: a token reads from the start of its chunk
    sinks: bool = False  # each head has a learned logit that takes part in the softmax
    shares_kv: bool = False  # reads an earlier layer's cache, and has none of its own
    indexer: Indexer | None = None
    kind: ClassVar = "grouped"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec() if self.shares_kv else self.cache_read()

    def cache_read(self) -> CacheSpec:
        """The cache that it attends over, whichever layer holds it."""
        return CacheSpec(
            kv_heads=self.kv_heads,
            vectors=2,
            width=self.head_dim,
            value_width=self.value_dim,
            window=self.window,
            chunked=self.chunked,
            indexer_values=_indexer_values(self.indexer),
            indexer_pool=self.indexer.pool if self.indexer else 1,
        )


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), which caches one compressed vector for each token."""

    heads: int
    kv_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    indexer: Indexer | None = None
    norm_eps: float = 1e-6  # of the latents' norms; most families ignore the config's
    window: ClassVar[None] = None
    kind: ClassVar = "latent"

    def cache_spec(self) -> CacheSpec:
        indexer = self.indexer
        # Until a pool is full, its tokens' keys wait with the gates that will weigh them.
        pools = indexer if indexer and indexer.pool > 1 and not indexer.shared else None
        return CacheSpec(
            kv_heads=1,
            vectors=1,
            width=self.kv_rank + self.rope_dim,
            indexer_values=_indexer_values(indexer),
            indexer_pool=indexer.pool if indexer else 1,
            recent_values=2 * pools.head_dim if pools else 0,
            recent_tokens=pools.pool - 1 if pools else 0,
        )


@dataclass(frozen=True)
class CompressedAttention:
    """DeepSeek V4's attention, whose heads all read one vector a token as both key and value.

    It keeps that vector for a window, and for the whole context one that sums up each `ratio`
    tokens. An indexer picks `top_k` of those summaries.
    """

    heads: int
    head_dim: int
    window: int
    ratio: int = 0  # 0 keeps only the window
    indexer: Indexer | None = None
    output_groups: int = 1  # of heads, which tensor parallelism cannot cut
    kind: ClassVar = "compressed"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(
            kv_heads=1,
            vectors=1,
            width=self.head_dim,
            window=self.window,
            compress_ratio=self.ratio,
            indexer_values=_indexer_values(self.indexer),
            indexer_pool=self.indexer.pool if self.indexer else 1,
        )


@dataclass(frozen=True)
class LinearAttention:
    """Linear attention or Mamba-2, which caches a state of fixed size for each sequence.

    Mamba-2's state size is `key_dim`, its head size `value_dim`, and its groups `key_heads`.
    """

    heads: int
    key_dim: int
    value_dim: int
    state_bytes: int  # recurrent and convolution state of one sequence
    key_heads: int = 0  # that the `heads` share
    rule: Literal["gated_delta", "kda", "mamba2"] = "gated_delta"
    conv_kernel: int = 4
    fp32_state: bool = True  # or else it has the activations' format
    least_log_decay: float | None = None  # if a sigmoid bounds the decay, in place of a softplus
    window: ClassVar[None] = None
    kind: ClassVar = "linear"

    @property
    def decays(self) -> int:
        """How many rates of decay a token has in each head."""
        return self.key_dim if self.rule == "kda" else 1

    def cache_spec(self) -> CacheSpec:
        key_heads = self.key_heads or self.heads
        channels = self.heads * self.value_dim + 2 * key_heads * self.key_dim
        return CacheSpec(
            state_bytes=self.state_bytes,
            conv_token_bytes=2 * channels,
            recurrence_values=self.heads * self.key_dim * self.value_dim,
            fp32_recurrence=self.fp32_state,
            recent_values=channels + self.heads * (1 + self.decays),
            recent_tokens=self.conv_kernel - 1,
        )


@dataclass(frozen=True)
class NoAttention:
    """Stands in the place of attention in a layer that is only an MLP."""

    heads: ClassVar = 0
    window: ClassVar[None] = None
    kind: ClassVar = "none"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec()


@dataclass(frozen=True)
class DenseMlp:
    width: int  # 0 in a layer that has no MLP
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
    latent: int | None = None  # the width of the routed experts' inputs, if not the hidden size
    kind: ClassVar = "experts"


Attention = GroupedAttention | LatentAttention | CompressedAttention | LinearAttention | NoAttention


@dataclass(frozen=True)
class Layer:
    """One decoder layer. Layers that cost the same compare equal."""

    attention: Attention
    mlp: DenseMlp | Experts
    tensors: tuple[TensorSpec, ...]

    @property
    def blocks(self) -> int:
        """How many of attention and an MLP it has. Each ends with an all-reduce."""
        return 2 if self.attention.heads and self.mlp.width else 1

    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec()


@dataclass(frozen=True)
class Rope:
    theta: float
    dims: int  # of each head, that rotate
    interleaved: bool = False  # pairs are neighbours, not halves
    scaling: Mapping[str, Any] = field(default_factory=dict, hash=False)  # with "rope_type"


@dataclass(frozen=True)
class Sinkhorn:
    """How hyper-connections make the matrix that mixes residual streams doubly stochastic."""

    iterations: int
    eps: float


@dataclass(frozen=True)
class Architecture:
    """A text model's shape, layer by layer.

    `heads`, `kv_heads`, `mlp_width` and `vocab` are the axes that a plan's shards cut. A layer with
    other dimensions, such as experts or linear attention, is cut in the same proportions. Latent
    attention counts as one KV head. Where layers differ in KV heads, `kv_heads` is the most.
    """

    family: str  # the text model's `model_type`
    hidden: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocab: int
    layers: tuple[Layer, ...]
    embedding: tuple[TensorSpec, ...]  # on the first stage; the tokens' own table comes first
    head: tuple[TensorSpec, ...]  # on the last stage, with the final norm; listed even when tied
    tied: bool
    max_context: int
    dtype: str  # fp32, bf16 or fp16: the format of whatever is not quantized
    norm_eps: float
    rope: Rope
    activation: str = "silu"
    swiglu_limit: float | None = None  # that an MLP's gate and up are clamped to
    sandwich_norms: bool = False  # each block's output is normalised too
    zero_centred_norms: bool = False  # a norm's gain is its stored weight plus one
    residual_streams: int = 1  # hidden-sized vectors a token carries between layers
    sinkhorn: Sinkhorn | None = None  # where hyper-connections mix those streams
    quantization: str | None = None  # the format of the checkpoint's quantized tensors
    quantization_group: int = 1  # MLP shards are cut at multiples of this
    packing: str | None = None  # how the checkpoint lays those tensors out, such as "awq gemm"
    kv_format: str | None = None  # where the checkpoint declares one
    vision_parameters: int = 0  # of a tower that some engines load beside the text model
    # The multi-token prediction (MTP) head, which shares the embedding and the output head. Its
    # layers are not among `layers`, and no total counts them.
    mtp_layers: tuple[Layer, ...] = ()
    mtp_modules: int = 0  # each drafts one token, with an equal part of `mtp_layers`
    model_class: str | None = field(default=None, compare=False)  # from `architectures`
    wrapper: str | None = None  # the `model_type` of a multimodal model that holds this one
    host_tensors: tuple[TensorSpec, ...] = ()  # lookup tables that stay in the host's memory
    ngram_layers: tuple[int, ...] = ()  # add embeddings of n-grams, through a convolution
    ngram_conv_tokens: int = 0  # that the convolution keeps, of every residual stream

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        return tuple({id(layer): layer for layer in self.layers}.values())

    @cached_property
    def linear_key_heads(self) -> int:
        """The key heads of its delta-rule layers, which a stage's ranks hold whole. 0 for none."""
        shapes = (layer.attention for layer in self.distinct_layers)
        linear = (each for each in shapes if isinstance(each, LinearAttention))
        return next((each.key_heads for each in linear if each.rule != "mamba2"), 0)

    @cached_property
    def shared_picks(self) -> int:
        """How many picks an indexer makes for each token, if later layers reuse them. Else 0."""
        shapes = (layer.attention for layer in self.distinct_layers)
        indexers = (each.indexer for each in shapes if isinstance(each, LatentAttention))
        return next((each.picks for each in indexers if each and each.shared), 0)

    def picks_into(self, layer: int) -> int:
        """How many of an earlier indexer's picks each token must bring to this layer."""
        shapes = (each.attention for each in self.layers[layer:] if layer)
        indexer = next((each.indexer for each in shapes if isinstance(each, LatentAttention)), None)
        return indexer.picks if indexer and indexer.shared else 0

    def end_tensors(self, *, first: bool, last: bool) -> tuple[TensorSpec, ...]:
        """What a stage holds beside layers. One that has both ends holds a tied matrix once."""
        embedding = self.embedding[1:] if last and self.tied else self.embedding
        return (embedding if first else ()) + (self.head if last else ())

    @cached_property
    def schemes(self) -> frozenset[QuantScheme]:
        """Every way in which the checkpoint's matrices are quantized."""
        tensors = (*self.head, *(t for layer in self.distinct_layers for t in layer.tensors))
        return frozenset(tensor.scheme for tensor in tensors if tensor.scheme)

    def has(self, attention: type[Attention]) -> bool:
        return any(isinstance(layer.attention, attention) for layer in self.layers)


@dataclass(frozen=True)
class Stored:
    """What safetensors headers add to a config.

    A quantized checkpoint has the bytes of each projection by module name: 0 if it is left in
    `dtype`. The layers of an MTP head follow the model's own.
    """

    dtype: str
    layers: tuple[Mapping[str, int], ...] = field(default=(), hash=False)
    head: Mapping[str, int] = field(default_factory=dict, hash=False)
    lacks_mtp: bool = False  # its config declares an MTP head, whose weights were left out


@dataclass(frozen=True)
class Model:
    """An architecture, with the config that it was read from and where that came from."""

    source: str  # a Hub id, or an absolute path
    revision: str | None
    architecture: Architecture
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    stored: Stored | None = None  # where the checkpoint's headers could be read
    origin: str = field(default="config.json", compare=False)  # of the config, in words
