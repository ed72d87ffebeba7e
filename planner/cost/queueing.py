"""The analytic model: the requests a second that a replica serves, given its round trip.

A replica at its limits has `microbatches` equal steps in flight, each with `decodes` requests
and `prefill_tokens` of prompt. One such choice is an operating point. The hardware enters through
a single number, the time for a step to come round again, and the rate only falls as it grows.

Very long prompts need larger steps than a TPOT target allows, and so come in spells, with steps of
decodes alone in between. A second number then enters: `lull`, such a step's share of a full one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from math import inf, log
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixfleet.hardware_profiles.fleet import Role
from mixfleet.planner.cost.amounts import Amount, FloatArray
from mixfleet.planner.cost.burst_curve import BurstCurve
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.batching import NATIVE_BATCHING, BatchingRule
from mixfleet.planner.models.formats import FormatChoice
from mixfleet.planner.plan.placement import PAGE_TOKENS, Speculation
from mixfleet.planner.workload.workload import Slo, Workload

Ints = NDArray[np.int64]

MAX_DECODES = 512
_DECODES = np.unique(np.round(np.geomspace(1, MAX_DECODES, 64)))
_MICROBATCHES = np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 28, 32])
_EVERY_DEPTH = np.arange(1, _MICROBATCHES[-1] + 1)  # for an engine with a microbatch a stage
_CHUNKS = np.round(np.geomspace(128, 8192, 13))
# Under a latency target a step may take more prompt than its decodes need, so that queues drain.
_PREFILL_BOOSTS = np.array([1, 1.4, 2, 4, 8, 16, 64])
# A step's limit is just what the point needs. With any more, steps would be unequal, and the
# longest would set the pace of a whole pipeline. Only very small ones are raised, for TTFT's sake.
_LEAST_CHUNK = 64
# A router that sees load evens out arrivals; this is the share of their variance that is left.
_POOLED_VARIANCE = 0.3
# Steps last longer than the mean one when they hold long prompts or contexts: by this share of
# the prompts' coefficient of variation, at the tail of TPOT. Both are fitted to the simulator.
_STEP_SPREAD = 0.04
_STEP_SPREAD_IN_BURSTS = 0.06  # where every step of a short answer is a full one
_KV_TRANSFER_QUEUEING = 1.7  # a KV transfer's delay at the tail, over its own time on the wire
# A channel that is always busy has an unbounded queue, which no latency target survives.
_CHANNEL_LOAD_UNDER_TARGETS = 0.75


def littles_law_rate(
    microbatches: Amount, round_trip_s: Amount, per_step: Amount, per_request: Amount
) -> Amount:
    """Requests a second: those in flight over the time that each stays.

    A step does `per_step` units of work (decodes, or prompt tokens), of `per_request` for each.
    """
    return microbatches / round_trip_s * per_step / per_request


def kingman_load(served: Amount, variability: float, percentile: float) -> Amount:
    """The utilization at which one queue's waits keep a percentile, by Kingman's tail.

    `served` is the requests that its server finishes in the wait allowed. `variability` is the sum
    of the squared coefficients of variation of the gaps between arrivals and of service times.
    """
    return 1 / (1 + variability * _rarity(percentile) / (2 * served))


def _rarity(percentile: float) -> float:
    """That percentile of an exponential distribution, over its mean."""
    return -log(1 - percentile / 100)


@dataclass(frozen=True)
class OperatingPoints:
    """Operating points, as parallel arrays."""

    microbatches: FloatArray
    decodes: FloatArray  # in each step
    prefill_tokens: FloatArray  # in each step
    max_sequences: FloatArray
    max_batch_tokens: FloatArray
    kv_tokens: FloatArray  # the least pool that holds it, if every layer keeps every token
    held_sequences: FloatArray  # that have KV at once
    held_tokens: FloatArray  # of those sequences, with a shared prefix once

    def __len__(self) -> int:
        return len(self.decodes)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[index] for column in fields(self)))


@dataclass(frozen=True, eq=False)
class ServingConfig:
    """Everything about a replica except its cards."""

    workload: Workload
    max_context: int
    targets: Slo = field(default_factory=Slo)
    role: Role = "both"
    formats: FormatChoice = field(default_factory=FormatChoice)
    speculation: Speculation | None = None
    latency_s: float = inf  # the most that a mean request may take, queueing aside
    kv_transfer_token_s: float = 0.0  # for one token's whole cache to cross a NIC
    limits: Mapping[str, int] = field(default_factory=dict)  # those that the user pinned
    batching_rule: BatchingRule = NATIVE_BATCHING
    replay_rate: float | None = None  # the fleet's, if the workload's bursts are to be allowed for

    @cached_property
    def draft_tokens(self) -> int:
        return self.speculation.tokens if self.speculation else 0

    @cached_property
    def _steps_per_request(self) -> float:
        """The decode steps of a mean request. Its first token comes with the prefill."""
        gain = self.speculation.tokens_per_step if self.speculation else 1
        return max((self.workload.output_tokens - 1) / gain, 1)

    @property
    def tokens_per_request(self) -> float:
        """The tokens of a mean request that pass through the replica's stages."""
        prefill = 0 if self.role == "decode" else self.workload.prefill_tokens
        steps = 0 if self.role == "prefill" else self._steps_per_request
        return prefill + steps * (1 + self.draft_tokens)

    @property
    def channel_load(self) -> float:
        """The share of a network channel's bandwidth that may be counted on."""
        return _CHANNEL_LOAD_UNDER_TARGETS if self.targets.given else 1.0

    def points(self) -> OperatingPoints:
        """The grid of operating points, with the limits and the KV cache that each needs."""
        workload, limits = self.workload, self.limits
        depths, steps = self._depths(), self._steps()
        microbatches = np.repeat(np.asarray(depths, dtype=float), len(steps))
        decodes, prefill_tokens = np.tile(steps, (len(depths), 1)).T
        decoding = microbatches * decodes
        prefilling = microbatches * prefill_tokens / workload.prefill_tokens
        step_tokens = decodes * (1 + self.draft_tokens) + prefill_tokens
        if self.role == "prefill":
            # A prompt stays until its KV transfer ends.
            waiting = 2 * prefilling + 2
        else:
            waiting = (decoding > 1) * np.maximum(prefilling, 1) if self.role == "both" else 0
            if self.targets.tpot_s is None:
                step_tokens = np.maximum(step_tokens, _LEAST_CHUNK)
        shared = workload.common_tokens
        held = shared + decoding * (workload.context_in_flight - shared + PAGE_TOKENS / 2)
        held += waiting * max(workload.input_tokens - shared, 1)
        # Requests of unlike lengths end in bunches. Spare places keep the steps full meanwhile.
        varied = self.role == "both" and workload.lengths
        slack = np.floor(np.sqrt(decoding) - 1).clip(0) if varied else 0
        needed = {
            "max_sequences": decoding + np.ceil(waiting) + slack,
            "max_batch_tokens": np.ceil(step_tokens),
            "kv_tokens": np.ceil(np.maximum(held, self.max_context) / PAGE_TOKENS) * PAGE_TOKENS,
        }
        at_least = needed | {
            "max_sequences": np.maximum(decoding, 1),
            "max_batch_tokens": decodes * (1 + self.draft_tokens) + prefill_tokens,
        }
        allowed = np.ones(len(decodes), dtype=bool)
        for name in needed.keys() & limits.keys():
            allowed &= at_least[name] <= limits[name]
            needed[name] = np.full(len(decodes), float(limits[name]))
        allowed[0] = True  # however tight the user's limits, one request at a time still runs
        needed |= {"held_sequences": decoding + waiting, "held_tokens": held}
        points = OperatingPoints(microbatches, decodes, prefill_tokens, **needed)
        return self._undominated(points[allowed])

    @property
    def pins_microbatches(self) -> bool:
        """Whether the user chose the number of steps in flight, and the engine lets them."""
        return "microbatches" in self.limits and not self.batching_rule.microbatch_per_stage

    def _depths(self) -> Ints:
        if self.pins_microbatches:
            return np.array([self.limits["microbatches"]])
        return _EVERY_DEPTH if self.batching_rule.microbatch_per_stage else _MICROBATCHES

    def suits_stages(self, points: OperatingPoints, stages: int) -> NDArray[np.bool_]:
        """A mask of the points at which a pipeline of so many stages can run."""
        if self.pins_microbatches:
            return np.ones(len(points), dtype=bool)
        if self.batching_rule.microbatch_per_stage:
            # Requests spread over all its steps, so only a lack of requests leaves some empty.
            few_requests = (points.microbatches < stages) & (points.decodes == 1)
            return np.asarray((points.microbatches == stages) | few_requests)
        return points.microbatches < 2 * stages  # one for each stage and hop: more only queue

    def stalls_prefill(self, points: OperatingPoints, block_tokens: int) -> NDArray[np.bool_]:
        """A mask of the points whose decodes leave no room for a prefill of whole state blocks.

        Where a step could hold a block, a long prompt takes whole blocks or nothing. It would then
        wait until enough requests had ended. A step limit that the user chose is left to them.
        """
        if self.role != "both" or "max_batch_tokens" in self.limits:
            return np.zeros(len(points), dtype=bool)
        spare = points.max_batch_tokens - points.decodes * (1 + self.draft_tokens)
        longest_prompt = max(prompt for prompt, _ in self.workload.requests)
        too_small = spare < min(block_tokens, longest_prompt)
        return np.asarray((points.max_batch_tokens >= block_tokens) & too_small)

    def _undominated(self, points: OperatingPoints) -> OperatingPoints:
        """Drops a point whose extra prefill adds no rate, even at the longest round trip."""
        if self.longest_round_trip_s == inf or self.has_lulls:
            return points
        slowest_s = np.full(len(points), self.longest_round_trip_s)
        rate = self.rate(points, np.arange(len(points)), slowest_s)
        same = (np.diff(points.decodes) == 0) & (np.diff(points.microbatches) == 0)
        return points[np.append(True, ~(same & (np.diff(rate) <= 0) & (rate[:-1] > 0)))]

    def _steps(self) -> FloatArray:
        """Rows of (decodes, prefill tokens), the smallest first."""
        if self.role == "prefill":
            return np.column_stack([np.zeros_like(_CHUNKS), _CHUNKS])
        if self.role == "decode":
            return np.column_stack([_DECODES, np.zeros_like(_DECODES)])
        in_a_hurry = self.targets.ttft_s is not None or self.latency_s < inf
        balanced = _DECODES * self.workload.prefill_tokens / self._steps_per_request
        boosts = _PREFILL_BOOSTS if in_a_hurry else _PREFILL_BOOSTS[:1]
        steps = np.array(
            [(d, p * boost) for d, p in zip(_DECODES, balanced, strict=True) for boost in boosts]
        )
        # With very long prompts or very short answers, even one decode outruns the largest chunk.
        small = np.column_stack([np.ones_like(_CHUNKS), _CHUNKS])[balanced[0] > _CHUNKS]
        return np.concatenate([small, steps[steps[:, 1] <= _CHUNKS[-1]]])

    def batch(self, points: OperatingPoints) -> StepSize:
        workload = self.workload
        prompts = points.prefill_tokens / workload.prefill_tokens
        drafts = points.decodes * self.draft_tokens
        return StepSize(
            decodes=points.decodes,
            decode_context=points.decodes * workload.context_in_flight,
            prefill_tokens=points.prefill_tokens,
            prefill_pairs=prompts * workload.prefill_pairs,
            sampled=points.decodes + drafts + prompts,
            drafts=drafts,
        )

    @cached_property
    def prefills_in_spells(self) -> bool:
        """Whether long prompts must have a first token soon, beside the requests that decode."""
        prompts = [prompt for prompt, _ in self.workload.requests]
        long = np.percentile(prompts, self.targets.percentile) > _CHUNKS[-1]
        return self.role == "both" and self.targets.ttft_s is not None and bool(long)

    @property
    def has_lulls(self) -> bool:
        """Whether steps of decodes alone are counted on, between those that hold a prompt."""
        return self.prefills_in_spells or (self.role == "both" and self.latency_s < inf)

    @cached_property
    def longest_round_trip_s(self) -> float:
        """The most that the TPOT target allows a full step, or with spells a step between them."""
        if self.targets.tpot_s is None or self.role == "prefill":
            return inf
        prompts, outputs = np.array(self.workload.requests, dtype=float).T
        gaps = np.maximum(outputs - 1, 1)
        allowed_s = self.targets.tpot_s
        if self.role == "both":
            spread = _STEP_SPREAD if self.replay_rate is None else _STEP_SPREAD_IN_BURSTS
            allowed_s /= 1 + spread * min(float(prompts.std() / prompts.mean()), 1.5)
        elif not self.batching_rule.pulls_kv:  # the wait for its cache counts among its gaps
            tail = np.percentile(prompts / gaps, self.targets.percentile)
            allowed_s -= _KV_TRANSFER_QUEUEING * self.kv_transfer_token_s * float(tail)
        return max(allowed_s, 1e-6) / self._steps_per_gap(gaps)

    def _steps_per_gap(self, gaps: FloatArray) -> float:
        """Steps a token for a request whose drafts are unlucky. Short answers vary most."""
        if not self.speculation:
            return 1.0
        gain = self.speculation.tokens_per_step
        acceptance = self.speculation.acceptance
        square = sum((2 * depth + 1) * acceptance**depth for depth in range(self.draft_tokens + 1))
        # A renewal count is about normal, and the last step's drafts are partly in vain.
        mean = 1 / gain + (square - gain) / (2 * gain**2) / gaps
        deviation = np.sqrt(max(square - gain**2, 0) / gain**3 / gaps)
        scores = [NormalDist().inv_cdf((index + 0.5) / 500) for index in range(500)]
        order = np.argsort(gaps)[:: max(1, len(gaps) // 250)]
        ratios = mean[order, None] + deviation[order, None] * scores
        return float(np.clip(np.percentile(ratios, self.targets.percentile), 1 / gain, 1))

    def rate(
        self, points: OperatingPoints, index: Ints, round_trip_s: FloatArray, lull: Amount = 1.0
    ) -> FloatArray:
        """Requests a second at `points[index]`; zero where a target is missed."""
        workload, targets = self.workload, self.targets
        depth = points.microbatches[index]
        rate = np.full(np.shape(round_trip_s), inf)
        latency_s = np.zeros_like(rate)
        if self.role != "prefill":
            decodes = points.decodes[index]
            mean_trip_s = round_trip_s
            if self.has_lulls:
                mean_trip_s = round_trip_s * (lull + (1 - lull) * self._held_up(points[index]))
            rate = littles_law_rate(depth, mean_trip_s, decodes, self._steps_per_request)
            latency_s += mean_trip_s * self._steps_per_request
            if targets.ttft_s is not None:
                steady = rate / (1 + self._spare_places(depth * decodes, rate))
                # A burst first fills the free places, which is as good as a request's stay to wait.
                in_bursts = rate * self._burst_load("decode", latency_s + targets.ttft_s)
                rate = np.minimum(steady, in_bursts)
        if self.role != "decode":
            chunk = points.prefill_tokens[index]
            capacity = littles_law_rate(depth, round_trip_s, chunk, workload.prefill_tokens)
            latency_s += round_trip_s + 1 / capacity
            if targets.ttft_s is not None:
                allowed_s = targets.ttft_s - round_trip_s - self._pull_s
                if self.batching_rule.async_scheduling and self.role == "both":
                    allowed_s -= round_trip_s / depth  # the next step was formed before it came
                load = self._utilization(capacity, allowed_s)
                if self.prefills_in_spells and targets.tpot_s:
                    drag = self._drag(points[index])
                    load = np.minimum(load, self._spell_load(capacity, round_trip_s, lull, drag))
                capacity *= load
            rate = np.minimum(rate, capacity)
        paced_s = lull * round_trip_s if self.prefills_in_spells else round_trip_s
        in_time = (paced_s <= self.longest_round_trip_s) & (latency_s <= self.latency_s)
        return np.asarray(rate * in_time)

    def _drag(self, points: OperatingPoints) -> FloatArray:
        """How long a prompt holds up a pipeline, over how long it occupies each stage.

        Steps cannot overtake, so they all keep its pace until its last chunk has left.
        """
        chunks = np.maximum(self.workload.prefill_tokens / points.prefill_tokens, 1)
        return np.asarray(1 + (points.microbatches - 1) / chunks)

    def _held_up(self, points: OperatingPoints) -> FloatArray:
        """The share of round trips that go at the pace of full steps, when every place is taken."""
        needed = points.decodes * self.workload.prefill_tokens / self._steps_per_request
        full_steps = np.minimum(needed / points.prefill_tokens, 1)
        return np.asarray(full_steps / (full_steps + (1 - full_steps) / self._drag(points)))

    def _spell_load(
        self, capacity: FloatArray, trip_s: FloatArray, lull: Amount, drag: FloatArray
    ) -> FloatArray:
        """The share of the prefill capacity that can be used in spells, within the TPOT target.

        The spells that one answer meets vary about their mean, and more so for a short answer.
        """
        overrun = trip_s / self.longest_round_trip_s
        bearable = np.maximum(1 - lull * overrun, 0) / np.maximum(1 - lull, 1e-9)  # of the time
        _, _, variance = self._prompt_spread
        spells = capacity / drag * self._short_answer_steps * self.longest_round_trip_s
        score = max(NormalDist().inv_cdf(self.targets.percentile / 100), 0)
        spread = score * np.sqrt((1 + variance / drag**2) / spells)
        # The root of: share + spread x sqrt(share) = bearable.
        share = (np.sqrt(spread**2 + 4 * bearable) - spread) ** 2 / 4
        tokens_peak, requests_peak = self._burst_peaks
        load = np.minimum(share / drag, bearable / (tokens_peak + (drag - 1) * requests_peak))
        return np.where(overrun > 1, load, 1.0)

    @cached_property
    def _burst_peaks(self) -> tuple[float, float]:
        """How many times the usual prefill, and requests, bursts bring during one short answer."""
        if self.replay_rate is None:
            return 1.0, 1.0
        span = self.replay_rate * self._short_answer_steps * self.longest_round_trip_s
        return self._burst_curves["prefill"].peak(span), self._burst_curves["decode"].peak(span)

    @cached_property
    def _short_answer_steps(self) -> float:
        outputs = [output for _, output in self.workload.requests if output > 1] or [2]
        short = np.percentile(outputs, 100 - self._long_percentile) / self.workload.output_tokens
        return max(float(short) * self._steps_per_request, 1)

    @cached_property
    def _pull_s(self) -> float:
        """The time by which a long prompt's KV transfer delays its first token, if it does."""
        if self.role != "prefill" or not self.batching_rule.pulls_kv:
            return 0.0
        prompts = [prompt for prompt, _ in self.workload.requests]
        long = float(np.percentile(prompts, self._long_percentile))
        return _KV_TRANSFER_QUEUEING * self.kv_transfer_token_s * long

    def _spare_places(self, places: FloatArray, rate: FloatArray) -> FloatArray:
        """The batch places to keep free, as a share of those in use.

        Requests in flight vary by their square root. One with no place may wait for a while, unless
        it has already had its first token.
        """
        if self.role == "decode":
            return np.asarray(1 / np.sqrt(places))
        rarity = _rarity(self.targets.percentile)
        waiting = rate * (self.targets.ttft_s or inf) / (_POOLED_VARIANCE * rarity)
        return np.asarray(1 / (np.sqrt(places) + waiting))

    def _utilization(self, capacity: FloatArray, allowed_s: FloatArray) -> FloatArray:
        """The share of the prefill capacity that can be used, with first tokens in `allowed_s`."""
        longest, long, variance = self._prompt_spread
        wait_s = np.maximum(allowed_s - long / capacity, 1e-9)
        variability = _POOLED_VARIANCE * (1 + variance)
        load = kingman_load(capacity * wait_s, variability, self.targets.percentile)
        load = np.minimum(load, self._burst_load("prefill", wait_s))
        return np.where(longest / capacity < allowed_s, load, 0.0)

    def _burst_load(self, phase: Role, wait_s: FloatArray) -> Amount:
        """The share of a phase's capacity that bursts leave, if they may wait so long."""
        if self.replay_rate is None:
            return 1.0
        return self._burst_curves[phase].load(self.replay_rate * wait_s)

    @cached_property
    def _burst_curves(self) -> dict[Role, BurstCurve]:
        phases: tuple[Role, ...] = ("prefill", "decode")
        return {each: BurstCurve(self.workload, each, self.targets.percentile) for each in phases}

    @cached_property
    def _prompt_spread(self) -> tuple[float, float, float]:
        """The prefill at the percentile, a merely long one, and the variance, all over the mean."""
        prompts = self.workload.prefills / self.workload.prefills.mean()
        longest, long = np.percentile(prompts, [self.targets.percentile, self._long_percentile])
        return float(longest), float(long), float(prompts.var())

    @property
    def _long_percentile(self) -> float:
        """That of a long prompt which is common enough to meet a queue at the targets' tail."""
        return max(100 - 8 * (100 - self.targets.percentile), 0)
