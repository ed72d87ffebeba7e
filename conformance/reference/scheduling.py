"""vLLM's own engine core and scheduler, run in the simulator's time in place of our scheduler.

The router, the links and each step's stage times stay ours. Everything that decides what a step
holds, and when it is issued, is vLLM's, configured from the command line that we export.
"""

import gc
from collections import deque
from copy import deepcopy
from dataclasses import dataclass, field
from unittest.mock import Mock, patch

from greenlet import getcurrent, greenlet
from vllm import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.cluster import SimulatedCluster
from mixfleet.planner.simulator.replica import SimulatedReplica, SimulatedRequest
from reference.checkpoints import commands_of
from reference.engine import Started, start

_PAUSE_S = 0.001  # that `EngineCoreProc` sleeps after a step with nothing in it


@dataclass(eq=False)
class _Step:
    """A step in flight. To the engine core it is the future of the step's output."""

    output: ModelRunnerOutput
    size: StepSize
    samples: bool  # tokens that a later step will take as its input
    after: "_Step | None" = None  # the step whose tokens the first stage must have to begin it
    done: bool = False

    @property
    def has_input(self) -> bool:
        return self.after is None or self.after.done

    def result(self) -> ModelRunnerOutput:
        assert self.done
        return self.output


@dataclass(eq=False)
class _Tracked:
    """One of the simulator's requests, and what vLLM's workers would know of it."""

    request: SimulatedRequest
    prefill_tokens: int = 0  # with its output so far, after a preemption
    pulled: bool = False


@dataclass
class _Transfers:
    """The KV transfers that have ended since workers last reported."""

    sent: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)


class _EngineCore(core.EngineCore):
    """The real engine core, which waits on the simulator's clock and reuses a sized KV cache."""

    def __init__(self, started: Started, replica: "VllmReplica") -> None:
        self._started, self._replica = started, replica
        executor = Mock(execute_model=replica.execute_model, sample_tokens=replica.sample_tokens)
        executor.get_kv_connector_handshake_metadata.return_value = None
        # The process holds other engines too, each with an environment of its own.
        with patch.multiple(core, enable_envs_cache=Mock(), freeze_gc_heap=gc.freeze):
            super().__init__(started.config, lambda config: executor, collect_stats=False)

    def _initialize_kv_caches(self, vllm_config):
        return deepcopy(self._started.kv_cache)

    def _handle_inputs_while_waiting(self, future: _Step, stop_on_add: bool = False) -> bool:
        while not future.done:
            if self._replica.take_arrivals() and stop_on_add:
                return True
            self._replica.pause()
        return False


class VllmReplica(SimulatedReplica):
    """A simulated replica whose steps vLLM forms. It is its own `scheduler` to the cluster.

    The engine core's loop blocks, so it runs in a greenlet that the clock's events resume.
    """

    def __init__(self, started: Started, *arguments) -> None:
        super().__init__(*arguments)
        self.rule, self.scheduler = self.scheduler.rule, self
        self.preemptions = 0
        self._core = _EngineCore(started, self)
        self._loop = greenlet(self._run_busy_loop)
        self._arrivals: list[Request] = []
        self._tracked: dict[str, _Tracked] = {}
        self._transfers = _Transfers()
        self._latest: deque[_Step] = deque(maxlen=len(self.replica.stages))
        self._unstarted: deque[_Step] = deque()
        self._unfinished: deque[_Step] = deque()

    # What the cluster asks of a scheduler.

    def add(self, request: SimulatedRequest, *, hand_off: bool = False) -> None:
        request.hand_off = "out" if hand_off else None
        self._enqueue(request, {"do_remote_decode": True} if hand_off else None)

    def expect(self, request: SimulatedRequest) -> None:
        source = {"engine_id": "prefill", "request_id": "0", "host": "127.0.0.1", "port": 1}
        params = {f"remote_{name}": value for name, value in source.items()}
        self._enqueue(request, params | {"do_remote_prefill": True, "remote_block_ids": [[1]]})

    def resume(self, request_id: int, output) -> None:
        self._tracked[str(request_id)].pulled = True
        self._transfers.received.add(str(request_id))

    def abort(self, request_id: int) -> None:
        self._transfers.sent.add(str(request_id))

    def _enqueue(self, request: SimulatedRequest, kv_transfer_params: dict | None) -> None:
        sampling = SamplingParams(
            max_tokens=1 if request.hand_off else request.max_length - request.prompt_tokens,
            extra_args={"kv_transfer_params": kv_transfer_params},
        )
        id, hasher = str(request.id), self._core.request_block_hasher
        self._tracked[id] = _Tracked(request)
        self._arrivals.append(Request(id, request.tokens, sampling, None, block_hasher=hasher))

    # The engine's process.

    def _issue(self) -> None:
        self._loop.switch()

    def pause(self) -> None:
        """Let simulated time pass, until anything happens to this replica."""
        getcurrent().parent.switch()

    def take_arrivals(self) -> bool:
        arrivals, self._arrivals = self._arrivals, []
        for request in arrivals:
            self._core.add_request(request)
        return bool(arrivals)

    def _run_busy_loop(self) -> None:
        """Do as `EngineCoreProc.run_busy_loop` does, without its sockets."""
        engine, empty_steps = self._core, 0
        while True:
            if self.take_arrivals() or self._transfers.sent or self._transfers.received:
                empty_steps = 0
            has_work = engine.scheduler.has_requests() or engine.batch_queue
            # While it waits for a transfer, vLLM polls with empty steps. A few stand for them all.
            polling = empty_steps > 2 * engine.batch_queue_size and not self._unfinished
            if not has_work or polling:
                self.pause()
                empty_steps = 0
                continue
            outputs, executed = engine.step_fn()
            for batch in (outputs or {}).values():
                self._stream(batch.outputs)
            empty_steps = 0 if executed else empty_steps + 1
            if not executed and engine.scheduler.has_requests():
                self._sleep(_PAUSE_S)

    def _sleep(self, seconds: float) -> None:
        until_s = self._clock.now_s + seconds
        self._clock.at(until_s, self._issue)
        while self._clock.now_s < until_s:
            self.pause()

    def _stream(self, outputs) -> None:
        for output in outputs:
            request = self._tracked[output.request_id].request
            for _ in output.new_token_ids:
                request.times_s.append(self._clock.now_s)
                if len(request.times_s) == 1:
                    self._listener.chunk_done(request, request.prompt_tokens)
            if output.finished and not request.hand_off:
                self._listener.ended(request.record)

    # Its workers.

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool) -> _Step:
        self.preemptions += len(scheduled.preempted_req_ids or ())
        for id in getattr(scheduled.kv_connector_metadata, "reqs_to_recv", ()):
            self._listener.reserved(self._tracked[id].request)
        step = self._run_model(scheduled)
        if len(self._latest) == self._latest.maxlen and self._latest[0].samples:
            step.after = self._latest[0]
        self._latest.append(step)
        self._unstarted.append(step)
        self._unfinished.append(step)
        self._advance()
        return step

    def sample_tokens(self, grammar_output, non_block: bool) -> _Step:
        return self._latest[-1]

    def _run_model(self, scheduled: SchedulerOutput) -> _Step:
        """Size a step as our cost model does, and sample its tokens."""
        cached = scheduled.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            starts[new.req_id] = new.num_computed_tokens
            self._tracked[new.req_id].prefill_tokens = len(new.prefill_token_ids)
        decodes = context = prefill_tokens = pairs = sampled = all_drafts = 0
        tokens, samples = [], False
        for id, first in starts.items():
            tracked = self._tracked[id]
            drafts = len(scheduled.scheduled_spec_decode_tokens.get(id, ()))
            end = first + scheduled.num_scheduled_tokens[id] - drafts
            if first >= tracked.prefill_tokens or (tracked.pulled and end == first + 1):
                decodes, context = decodes + 1, context + end
            else:
                prefill_tokens += end - first
                pairs += (end - first) * (first + end + 1) / 2
                record = tracked.request.record
                record.prefilled = max(record.prefilled, min(end, record.input_tokens))
            if end < tracked.prefill_tokens:
                tokens.append([])
                continue
            sampled, all_drafts = sampled + 1 + drafts, all_drafts + drafts
            samples = samples or not tracked.request.hand_off
            tokens.append([0] * (1 + self._accepted(drafts)))
        size = StepSize(decodes, context, prefill_tokens, pairs, sampled, all_drafts)
        return _Step(ModelRunnerOutput(list(starts), tokens), size, samples)

    def _advance(self) -> None:
        """Start the steps that have their input, and finish the empty ones whose turn it is."""
        while self._unstarted and self._unstarted[0].has_input:
            step, now_s = self._unstarted.popleft(), self._clock.now_s
            step.after = None
            if step.size.tokens:
                self.steps.append((now_s, *step.size))
                stages_s = self.replica_class.stages_s(step.size, self._depth)
                self._compute(step, step.size.tokens, stages_s, 0, now_s)
        while self._unfinished and not self._unfinished[0].size.tokens:
            self._complete()

    def _finish(self, step: _Step) -> None:
        assert step is self._unfinished[0]
        self._complete()
        self._advance()
        self._issue()

    def _complete(self) -> None:
        step, ended = self._unfinished.popleft(), self._transfers
        step.done = True
        if ended.sent or ended.received:
            step.output.kv_connector_output = KVConnectorOutput(
                finished_sending=ended.sent, finished_recving=ended.received
            )
            self._transfers = _Transfers()


class VllmCluster(SimulatedCluster):
    """A plan's replicas, each scheduled by vLLM. Like ones share what starting one found."""

    def __init__(self, plan: Plan, *arguments) -> None:
        super().__init__(*arguments)
        self._plan, self._started = plan, {}

    def _replica(self, name: str) -> SimulatedReplica:
        if name not in self.simulated:
            replica, kind = self.replicas[name], self.sample.class_of[name]
            if kind not in self._started:
                self._started[kind] = start(commands_of(self._plan, replica)[0])
            self.simulated[name] = VllmReplica(
                self._started[kind], replica, self.sample, self._clock, self.wires, self, self._rng
            )
        return self.simulated[name]
