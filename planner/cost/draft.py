"""The time and weights of what makes a replica's drafts: a draft model, or the MTP head."""

from collections.abc import Sequence

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.planner.cost.amounts import Amount, minimum
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import divides_evenly, split_stage
from mixfleet.planner.plan.placement import Formats, Shard, Speculation


class DraftCost:
    """The cost of drafting on the last stage: on all its cards, or on the leader, which samples.

    `drafter` is what `Speculation.drafter` returns.
    """

    def __init__(
        self,
        speculation: Speculation,
        drafter: Architecture,
        engine: EngineProfile,
        cards: Sequence[CardType],
        stage: Formats,
        link: Link,
        shards: Sequence[Shard],
    ) -> None:
        """`shards` are the stage's own, by which an MTP head is cut too."""
        capabilities = capabilities_of(engine)
        self._own_model = speculation.uses_draft_model
        self._async_scheduling = capabilities.batching_rule.async_scheduling
        self._modules = 1 if self._own_model else max(drafter.mtp_modules, 1)
        weights = (drafter.quantization or stage.dtype) if self._own_model else stage.weights
        formats = Formats(dtype=stage.dtype, weights=weights, kv=stage.kv)
        holders, self.runs = cards, True  # on these cards, at all
        if self._own_model:
            sharded = capabilities.shards_draft_model and divides_evenly(drafter, len(cards))
            holders = cards if sharded else cards[:1]
            self.runs = sharded or not capabilities.shards_draft_model
            shards = split_stage(drafter, [1] * len(holders))
        self.parts = [ModelShard(drafter, shard, formats) for shard in shards]  # from rank 0 on
        self._cost = StageCost(drafter, engine, holders, shards, formats, link)
        self._counts = self._cost.layer_counts((0, len(drafter.layers)))

    def weights_bytes(self, rank: int, *, first: bool) -> float:
        """What one rank of the last stage holds. `first` says that this is the first stage too.

        An MTP head shares the model's embedding, if that is on this stage. A lone module shares
        the output head too, where several each have their own.
        """
        if rank >= len(self.parts):
            return 0.0
        part = self.parts[rank]
        layers = sum(part.weights_bytes(layer.tensors) for layer in part.architecture.layers)
        if self._own_model:
            return part.ends_bytes(first=True, last=True) + layers
        embedding = 0.0 if first else part.ends_bytes(first=True, last=False)
        heads = self._modules if self._modules > 1 else 0
        return layers + embedding + heads * part.ends_bytes(first=False, last=True)

    def kv_bytes_per_token(self, rank: int) -> float:
        if rank >= len(self.parts):
            return 0.0
        part = self.parts[rank]
        return sum(map(part.kv_bytes_per_token, part.architecture.layers))

    def step_s(self, batch: StepSize, tokens: int) -> Amount:
        """The time to draft `tokens` for each decode: one pass each, and the first catches up.

        Each module of an MTP head has a cache of its own, so each that is used must catch up.
        """
        catch_ups = min(self._modules, tokens)
        decodes = StepSize(batch.decodes, batch.decode_context, 0, 0, batch.decodes)
        further_s = (tokens - catch_ups) * self._pass_s(decodes) * minimum(batch.decodes, 1)
        return catch_ups * self._pass_s(self._catch_up(batch)) + further_s

    def _catch_up(self, batch: StepSize) -> StepSize:
        """The tokens of the model's step that the drafter reads."""
        if not self._async_scheduling:
            return batch._replace(drafts=0, sampled=batch.decodes)
        # The pass is sized before any draft is judged, so it reads the rejected ones too. A draft
        # model also reads the token just sampled, which an MTP head takes in place of the oldest.
        drafts = batch.drafts + batch.decodes if self._own_model else batch.drafts
        return batch._replace(drafts=drafts, sampled=batch.decodes)

    def _pass_s(self, batch: StepSize) -> Amount:
        layers_s = sum(count * self._cost.layer_s(kind, batch) for kind, count in self._counts)
        return layers_s / self._modules + self._cost.fixed_s(batch, last=True)
