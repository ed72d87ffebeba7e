"""The latencies and throughput of a uniform replica under requests that are all alike.

Such a run is a few kinds of step, each repeated many times, so the steps are counted here and not
simulated. That covers engines that schedule unlike ours, and lets a fit price thousands of runs
as arrays. The figures of docs/accuracy.md come from here, and tests hold the counts to the
simulator's.
"""

from typing import Literal, NamedTuple

import numpy as np

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.planner.cost.amounts import Amount
from mixfleet.planner.cost.pipeline import round_trip_s
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.estimate.replica import StepTime, UniformCost, UniformReplica

Mode = Literal["static", "clients", "queued"]

# Requests that each client sends, or full batches that are queued, as in the usual benchmarks.
ROUNDS = 10


class UniformLoad(NamedTuple):
    requests: Amount  # in the batch or the queue, or the number of clients
    running: Amount  # the most of them that the engine runs at once
    input_tokens: Amount
    output_tokens: Amount
    batch_tokens: Amount  # the most in one step


class Timing(NamedTuple):
    ttft_s: Amount  # the mean; of a static batch, until every request has its first token
    itl_s: Amount  # the mean, with stalls for other requests' prompts
    output_tokens_per_s: Amount


def timing(replica: UniformReplica, engine: EngineProfile, mode: Mode, load: UniformLoad) -> Timing:
    """Predicts a load's latencies and throughput, under the engine's batching rule."""
    run = _Run(UniformCost(replica, engine), replica.pp, load)
    if mode == "static":
        return run.static()
    capabilities = capabilities_of(engine)
    if capabilities.batching.prefill_first:
        ttft_s, itl_s, round_s = run.in_waves()
    else:
        queue_steps = engine.speed(replica.card).queue_steps
        ahead = capabilities.runs_ahead and replica.pp == 1 and replica.card.device != "cpu"
        ttft_s, itl_s, round_s = run.interleaved(queue_steps, backlog=mode == "queued", ahead=ahead)
    # Clients beyond those running wait their turn every time, and a queue drains only once.
    rounds_waited = (load.requests / load.running - 1) / (2 if mode == "queued" else 1)
    tokens_per_s = load.running * load.output_tokens / round_s
    return Timing(ttft_s + rounds_waited * round_s, itl_s, tokens_per_s)


class _Run:
    """A round serves `running` requests. In a pipeline they take turns, in one lane a stage."""

    def __init__(self, cost: UniformCost, stages: int, load: UniformLoad) -> None:
        self._cost, self._stages, self._load = cost, stages, load
        self._gaps = load.output_tokens - 1

    def static(self) -> Timing:
        """Times one static batch: full waves, and then one of the requests left over."""
        load = self._load
        full_waves = np.ceil(load.requests / load.running) - 1
        prefill_s, _, gap_s = self._wave(load.requests - full_waves * load.running)
        full_prefill_s, _, full_gap_s = self._wave(load.running)
        prefill_s = prefill_s + full_waves * (full_prefill_s + self._gaps * full_gap_s)
        total_s = prefill_s + self._gaps * gap_s
        gap_s = gap_s + (full_gap_s - gap_s) * full_waves * load.running / load.requests
        return Timing(prefill_s, gap_s, load.requests * load.output_tokens / total_s)

    def in_waves(self) -> tuple[Amount, Amount, Amount]:
        """TTFT, ITL and a round's time, where requests start together and so end together."""
        prefill_s, ttft_s, gap_s = self._wave(self._load.running)
        ttft_s = np.where(self._gaps > 0, ttft_s, prefill_s)  # else it waits for the next wave
        stall_s = (prefill_s - ttft_s) / np.maximum(self._gaps, 1)
        return ttft_s, gap_s + stall_s, prefill_s + self._gaps * gap_s

    def interleaved(
        self, queue_steps: Amount, *, backlog: bool, ahead: bool
    ) -> tuple[Amount, Amount, Amount]:
        """TTFT, ITL and a round's time, where prompts share steps with others' decodes.

        Clients drift apart, so a step carries one prompt unless they come faster than steps do.
        A backlog fills every step that admits anything. With `ahead`, a new request also waits for
        the decode step that was issued early.
        """
        load, gaps = self._load, self._gaps
        prompt = load.input_tokens
        lanes = np.minimum(load.running, self._stages)
        in_lane = load.running / lanes
        together = in_lane if backlog else np.maximum(in_lane / load.output_tokens, 1)
        budget = np.maximum(load.batch_tokens - in_lane + 1, load.batch_tokens / 2)
        chunk = np.minimum(prompt * together, budget)
        own_steps = np.maximum(prompt / chunk, 1)
        prompt_steps = in_lane * prompt / chunk
        steps = np.maximum(own_steps + gaps, prompt_steps)
        # Decodes beside a chunk: all but those being prefilled, or waiting to be.
        beside = np.maximum(in_lane - np.maximum(chunk / prompt, 1), 0)
        beside = np.where(steps > prompt_steps, beside, in_lane * gaps / steps)
        mixed = self._step(beside, chunk)
        mixed_s = round_trip_s(*mixed, lanes)
        gap_s = round_trip_s(*self._step(in_lane, 0), lanes)
        # Stages keep steps in order, so a prompt in any lane holds up all of them. A backlog's
        # prompts come to all the lanes at once.
        held_up = 1 - (1 - prompt_steps / steps) ** (1 if backlog else lanes)
        round_s = steps * (held_up * mixed_s + (1 - held_up) * gap_s)
        alone_s, _ = self._prefill(1)
        round_s = np.where(load.running > 1, round_s, alone_s + gaps * gap_s)

        # By Little's law a request stays for one round: before its first token, or after.
        queued_s = queue_steps * mixed.through_s + (gap_s if ahead else 0)
        waited_s = own_steps * mixed.through_s + (1 - 1 / load.running) * queued_s
        waited_s = np.maximum(waited_s, round_s - gaps * mixed_s)
        _, opening_s = self._prefill(load.running)  # all clients' first requests come together
        waited_s = waited_s + np.maximum(opening_s - waited_s, 0) / ROUNDS
        ttft_s = np.maximum(np.minimum(waited_s, round_s - gaps * gap_s), alone_s)
        return ttft_s, np.maximum((round_s - ttft_s) / np.maximum(gaps, 1), gap_s), round_s

    def _wave(self, requests: Amount) -> tuple[Amount, Amount, Amount]:
        """The two times of `_prefill` for one wave of requests, and the gap between tokens."""
        lanes = np.minimum(requests, self._stages)
        return *self._prefill(requests), round_trip_s(*self._step(requests / lanes, 0), lanes)

    def _prefill(self, requests: Amount) -> tuple[Amount, Amount]:
        """Seconds to the last first token of requests that start together, and to the mean one."""
        tokens = requests * self._load.input_tokens
        steps = np.ceil(tokens / self._load.batch_tokens)
        step = self._step(0, tokens / steps)
        apart_s = np.maximum(step.slowest_stage_s, step.slowest_hop_s)  # between two steps
        last_s = step.through_s + (steps - 1) * apart_s
        ending_steps = np.minimum(steps, requests)  # those in which some prompt ends
        return last_s, last_s - (steps - steps / ending_steps) / 2 * apart_s

    def _step(self, decodes: Amount, prefill_tokens: Amount) -> StepTime:
        """A step's time at the mean context, since it is all but linear in the context."""
        prompt = self._load.input_tokens
        context = prompt + self._load.output_tokens / 2
        pairs = prefill_tokens * (prompt + 1) / 2
        sampled = decodes + prefill_tokens / prompt
        return self._cost.step(StepSize(decodes, decodes * context, prefill_tokens, pairs, sampled))
