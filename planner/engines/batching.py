"""How an engine's scheduler forms steps, within the limits that a plan gives it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BatchingRule:
    """The points on which engines' schedulers differ. The defaults are the native engine's."""

    # It keeps one step in flight for each pipeline stage, whatever `Limits.microbatches` says.
    microbatch_per_stage: bool = False
    # A step takes an even share of the decodes. Otherwise it takes all that fit, oldest first.
    even_decodes: bool = True
    # vLLM's: a request decodes again exactly as many steps later as there are stages, and each
    # step is formed one step before it can start, so it misses the requests that arrive meanwhile.
    async_scheduling: bool = False
    # A request starts only if that leaves a free page for each one that is running.
    keeps_spare_pages: bool = True
    # It drafts fewer tokens when they do not pay. Otherwise every decode verifies the full number.
    adapts_drafts: bool = True
    # A decode replica fetches a prompt's KV once all of it is computed, and samples the first token
    # itself. Otherwise KV leaves chunk by chunk, and the prefill replica gives the first token.
    pulls_kv: bool = False
    # It computes a prefix that host memory holds, if that is faster. Otherwise it always loads.
    weighs_loads: bool = True
    # Prefill chunks end on multiples of this, where recurrent state is saved for the prefix cache.
    state_block_tokens: int | None = None

    def microbatches(self, planned: int, stages: int) -> int:
        """The steps that it keeps in flight."""
        return stages if self.microbatch_per_stage else planned


NATIVE_BATCHING = BatchingRule()
