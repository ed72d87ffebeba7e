"""What one layer caches. Sizes, costs, KV layouts and the executor's KV cache all read this."""

from dataclasses import dataclass

from mixfleet.planner.models.formats import BYTES_PER_VALUE

SCALED_FORMATS = ("fp8", "int8")  # in which each vector has a scale
SCALE_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """A layer's cache over all of its heads: vectors for each token, or state for each sequence.

    A `share` is the fraction of the layer's heads that one rank holds.
    """

    kv_heads: int = 0  # a latent counts as one, and is whole on every rank
    vectors: int = 0  # for each token and KV head: a key and a value, or one latent
    width: int = 0  # of each vector
    value_width: int | None = None  # where a value is not as wide as its key
    window: int | None = None  # how many of the latest tokens are read, if not all
    chunked: bool = False  # the window starts at a multiple of its size, and does not slide
    compress_ratio: int = 0  # past the window too, one more vector is kept for so many tokens
    indexer_values: float = 0.0  # of sparse attention's keys, for each token; whole on every rank
    indexer_pool: int = 1  # tokens that share one such key
    state_bytes: int = 0  # of one sequence's recurrent state, which no KV format changes
    conv_token_bytes: int = 0  # that each token takes in the convolution's part of that state
    # The same state as the native engine keeps it: a matrix for each head, and the inputs of a
    # sequence's latest tokens. A pooled indexer has such inputs too, whole on every rank.
    recurrence_values: int = 0
    fp32_recurrence: bool = False  # or else in the activations' format, as the inputs are
    recent_values: int = 0  # of each token
    recent_tokens: int = 0  # that the next token needs

    @property
    def head_width(self) -> int:
        """The values that one token takes in one KV head."""
        return self.width + self.value_width if self.value_width else self.vectors * self.width

    @property
    def slides(self) -> bool:
        """Whether it needs nothing of the tokens that have left its window."""
        return bool(self.window) and not self.compress_ratio and not self.indexer_values

    @property
    def indexer_width(self) -> int:
        """The values in one of the indexer's keys."""
        return round(self.indexer_values * self.indexer_pool)

    def bytes_per_token(self, kv_format: str, share: float = 1.0) -> float:
        """All that one token takes on a rank: its vectors, their scales and any indexer key."""
        own_bytes = self.kv_heads * self.head_width * share * self._value_bytes(kv_format)
        summaries_bytes = self.compressed_bytes_per_token(kv_format)
        return own_bytes + self.indexer_bytes_per_token(kv_format) + summaries_bytes

    def compressed_bytes_per_token(self, kv_format: str) -> float:
        if not self.compress_ratio:
            return 0.0
        return self.width / self.compress_ratio * self._value_bytes(kv_format)

    def indexer_bytes_per_token(self, kv_format: str) -> float:
        scaled = self.indexer_values and kv_format in SCALED_FORMATS
        scale_bytes = SCALE_BYTES / self.indexer_pool if scaled else 0
        return self.indexer_values * BYTES_PER_VALUE[kv_format] + scale_bytes

    def vector_bytes(self, kv_format: str) -> float:
        """The size of one key, value or latent, without its scale."""
        return self.width * BYTES_PER_VALUE[kv_format]

    def bytes_per_sequence(self, share: float = 1.0) -> float:
        return self.state_bytes * share

    def ring_tokens(self, drafts: int) -> int:
        """How many tokens' inputs a sequence keeps. A draft's stay until it has been judged."""
        return max(self.recent_tokens + drafts, 1) if self.recent_values else 0

    def state_slot_bytes(self, dtype: str, drafts: int, share: float = 1.0) -> float:
        """What the native engine keeps of a sequence beside its pages."""
        value_bytes = BYTES_PER_VALUE[dtype]
        recurrence_bytes = self.recurrence_values * (4 if self.fp32_recurrence else value_bytes)
        recent_bytes = self.recent_values * self.ring_tokens(drafts) * value_bytes
        return (recurrence_bytes + recent_bytes) * (share if self.recurrence_values else 1)

    def _value_bytes(self, kv_format: str) -> float:
        scaled = self.width and kv_format in SCALED_FORMATS
        return BYTES_PER_VALUE[kv_format] + (
            SCALE_BYTES * self.vectors / self.head_width if scaled else 0
        )
