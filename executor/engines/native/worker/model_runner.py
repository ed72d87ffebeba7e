"""One rank: builds what its assignment describes, and does its part of each step."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from threading import Event

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.engines.native.messages import (
    ARCHITECTURE,
    Assignment,
    ModelFiles,
    Sampled,
    StepMessage,
)
from mixfleet.executor.engines.native.speculation.draft_model import DraftModel
from mixfleet.executor.engines.native.speculation.drafter import Drafter
from mixfleet.executor.engines.native.speculation.mtp_head import MtpHead
from mixfleet.executor.engines.native.worker.distributed import LEADER, RankGroups
from mixfleet.executor.engines.native.worker.logits_processors import (
    LogitsProcessor,
    StepProcessing,
)
from mixfleet.executor.engines.native.worker.requests import (
    RequestSlice,
    RunningRequests,
    gained_by,
)
from mixfleet.executor.launch.devices import require_memory
from mixfleet.executor.model.batch import ForwardBatch, offsets
from mixfleet.executor.model.cuda_graphs import fastest_forward, warmed
from mixfleet.executor.model.devices import DTYPES, claim, download, free_bytes, upload
from mixfleet.executor.model.kv_cache import CacheSize, RankCache
from mixfleet.executor.model.loader.assembly import load_decoder, load_mtp_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import MTP, Shard, length


class Stopwatch:
    """Adds up the time that a card spends on steps, without ever waiting for the card."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._total_s = 0.0
        self._laps: deque[tuple[torch.Event, torch.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cpu":
            start_s = time.perf_counter()
            yield
            self._total_s += time.perf_counter() - start_s
        else:  # an accelerator is still at work when its calls return
            start = self._mark()
            yield
            self._laps.append((start, self._mark()))

    def read_s(self) -> float:
        """The seconds so far. One other thread may call this."""
        claim(self._device)
        while self._laps and self._laps[0][1].query():
            start, end = self._laps.popleft()
            self._total_s += start.elapsed_time(end) / 1000
        return self._total_s

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event


FEW_LOGIT_ROWS = 64  # not worth reading the head twice for


@dataclass(frozen=True)
class StartedStep:
    """A step that the card may still be working on. The next can start before it is finished."""

    step: StepMessage
    pieces: Sequence[RequestSlice]
    hidden: Tensor | None  # the last layer's output, if a drafter is to have it
    tokens: Tensor  # on the device, one for each output, as `Decoder.embed_tokens` takes them
    on_host: Callable[[], Tensor]
    processing: StepProcessing | None
    finished: Event = field(default_factory=Event)


class ModelRunner:
    """Holds one rank's decoder, KV cache and process groups."""

    def __init__(self, assignment: Assignment, progress: Callable[[str, float], None]) -> None:
        """`progress` is told what the rank is doing, and the share of its weights it has loaded."""
        replica = assignment.replica
        index, stage, rank = next(
            (index, stage, rank)
            for index, stage in enumerate(replica.stages)
            for rank in stage.cards
            if rank.id == assignment.card
        )
        self._stage = stage
        self._previous = replica.stages[index - 1] if index else None
        self._is_last = stage is replica.stages[-1]
        self._device = device = claim(assignment.devices[rank.id])
        self._dtype = DTYPES[stage.dtype]
        # The plan leaves room for a row of logits for each sequence, but drafts bring more.
        self._most_logit_rows = max(replica.limits.max_sequences, FEW_LOGIT_ROWS)
        self._vocab_widths = [length(each.vocab) for each in stage.cards]
        self._requests = RunningRequests()
        self._latest: StartedStep | None = None
        samples = self._is_last and rank is stage.cards[LEADER]
        self._logits_processor = (
            LogitsProcessor(Path(assignment.model.checkpoint)) if samples else None
        )
        self.stopwatch = Stopwatch(device)

        require_memory([rank], free_bytes(device))
        self.links = RankGroups(assignment, index, lambda activity: progress(activity, 0))
        loader = self._loader(assignment.model, rank)
        self._decoder = load_decoder(
            loader,
            stage.layers,
            stage,
            CacheSize.of(replica.limits, SidePools.of_replica(loader.architecture, replica)),
            self.links.stage.all_reduce,
            lambda share: progress("loading weights", share),
        )
        progress("checking its kernels", 1)
        drafts = replica.speculation.tokens if replica.speculation else 0
        decode_rows = replica.limits.max_sequences * (1 + drafts)
        self._forward = fastest_forward(
            warmed(self._decoder), min(decode_rows, replica.limits.max_batch_tokens)
        )
        self.cache = self._decoder.cache
        self._drafter = self._load_drafter(assignment, loader, progress)

    @property
    def hosted_caches(self) -> list[RankCache]:
        """The caches whose pages host memory mirrors. A draft model can read its own again."""
        head = self._drafter
        return [self.cache, head.decoder.cache] if isinstance(head, MtpHead) else [self.cache]

    def _load_drafter(
        self, assignment: Assignment, target: WeightLoader, progress: Callable[[str, float], None]
    ) -> Drafter | None:
        replica, stage, speculation = (
            assignment.replica,
            self._stage,
            assignment.replica.speculation,
        )
        if speculation and speculation.draft == MTP and self._is_last:
            progress("loading the MTP head", 1)
            weights, all_reduce = self._decoder.weights, self.links.stage.all_reduce
            load = partial(load_mtp_decoder, target, weights, stage, all_reduce=all_reduce)
            return MtpHead(load, replica, self._decoder, self._likeliest)
        if speculation and assignment.draft:
            loader = self._loader(assignment.draft)
            load = partial(
                load_decoder,
                loader,
                (0, len(loader.architecture.layers)),
                stage,
                progress=lambda _: progress("loading the draft model", 1),
            )
            return DraftModel(load, replica.limits, speculation.tokens)
        return None

    def _loader(self, files: ModelFiles, shard: Shard | None = None) -> WeightLoader:
        """A loader for this shard, or without one, for a whole model in its checkpoint's format."""
        model = ARCHITECTURE.validate_json(files.architecture_json)
        weights = self._stage.weights if shard else model.quantization
        shard = shard or split_stage(model, [1])[0]
        checkpoint = Checkpoint(Path(files.checkpoint))
        return WeightLoader(checkpoint, model, shard, self._dtype, self._device, weights)

    def run(self, step: StepMessage) -> Sampled | None:
        """Run a step. Only the last stage's leader samples, as unlike cards round differently."""
        started = self.start(step)
        sampled = self.finish(started) if started else None
        return sampled if self.links.stage.rank == LEADER else None

    @torch.inference_mode()
    def start(self, step: StepMessage) -> StartedStep | None:
        """Give the card all of the step's work. An accelerator is not waited for."""
        pieces, batch = self._requests.advance(step)
        processing = self._logits_processor.advance(step) if self._logits_processor else None
        passed_on = self._receive(batch)
        with self.stopwatch.running():
            if batch.given_states:
                self._restore_snapshots(step)
            hidden = self._embed(batch) if passed_on is None else passed_on
            hidden = self._forward(hidden, batch)
            if processing and self._latest and self._latest.processing:
                self._latest.finished.wait()  # masks and penalties follow from its tokens
            tokens = self._sample(hidden, batch, pieces, processing) if self._is_last else None
        if self.links.next:
            self.links.next.send(hidden, rank=1)
        if isinstance(self._drafter, MtpHead):  # every rank has a part of it
            tokens = self._from_leader(tokens, len(batch.output_rows))
        if tokens is not None:
            kept = hidden if self._drafter else None
            self._latest = StartedStep(step, pieces, kept, tokens, download(tokens), processing)
        return self._latest

    @torch.inference_mode()
    def finish(self, started: StartedStep) -> Sampled:
        """Wait for the step's tokens. With no drafter, another thread may do this."""
        step, pieces = started.step, started.pieces
        gained = gained_by(pieces, started.on_host().numpy())
        sampled = Sampled(step.id, gained, [])
        if started.processing:
            started.processing.finish(sampled)
        started.finished.set()
        if self._drafter and started.hidden is not None:
            with self.stopwatch.running():
                sampled.drafts = self._drafter.follow(pieces, started.hidden, gained, step.drafts)
        return sampled

    def _restore_snapshots(self, step: StepMessage) -> None:
        for side in (chunk.side for chunk in step.chunks if chunk.side):
            if side.restore is not None and side.slot is not None:
                self.cache.copy_state(side.restore, side.slot)

    def _likeliest(self, logits: Tensor) -> Tensor:
        whole = self.links.stage.gather(logits, self._vocab_widths)
        return self._from_leader(None if whole is None else whole.argmax(1), len(logits))

    def _from_leader(self, tokens: Tensor | None, count: int) -> Tensor:
        if tokens is None:
            tokens = torch.empty(count, dtype=torch.int64, device=self._device)
        return self.links.stage.broadcast(tokens) if count else tokens

    def _embed(self, batch: ForwardBatch) -> Tensor:
        """Embed the batch. Tokens that the step before is sampling never go by the host."""
        tokens = upload(batch.tokens, self._device)
        if batch.tokens.min() < 0:
            if self._latest:  # on the leader
                sampled = self._latest.tokens[(~tokens).clamp_(min=0)]
                tokens = torch.where(tokens < 0, sampled, tokens)
            tokens = self.links.stage.broadcast(tokens)
        return self._decoder.embed_tokens(tokens)

    def _receive(self, batch: ForwardBatch) -> Tensor | None:
        if self._previous is None:
            return None
        rows, entrance = len(batch.tokens), self._decoder.entrance
        if self.links.previous:
            dtype = DTYPES[self._previous.dtype]
            sent = self.links.previous.receive((rows, entrance.width(dtype)), dtype, rank=0)
            return self.links.stage.broadcast(entrance.converted(sent, self._dtype))
        room = torch.empty(
            rows, entrance.width(self._dtype), dtype=self._dtype, device=self._device
        )
        return self.links.stage.broadcast(room)

    def _sample(
        self,
        hidden: Tensor,
        batch: ForwardBatch,
        pieces: Sequence[RequestSlice],
        processing: StepProcessing | None,
    ) -> Tensor | None:
        """A token for each output row, on the leader alone."""
        tokens = [hidden.new_empty(0, dtype=torch.int64)]
        for part in _in_parts(batch, self._most_logit_rows):
            logits = self.links.stage.gather(self._decoder.logits(hidden, part), self._vocab_widths)
            if logits is not None:
                sampled = compress(pieces, part.outputs)
                settings = [p.request.admission.sampling for p in sampled for _ in range(p.outputs)]
                positions = batch.positions[part.output_rows] + 1
                draw = partial(
                    self._decoder.operations.sample, settings=settings, positions=positions
                )
                tokens.append(
                    processing.sample(logits, part.outputs, draw) if processing else draw(logits)
                )
            del logits  # before the next part's are made
        return torch.cat(tokens) if self.links.stage.rank == LEADER else None


def _in_parts(batch: ForwardBatch, most_rows: int) -> list[ForwardBatch]:
    """The same rows several times, each with about `most_rows` of the outputs."""
    if len(batch.output_rows) <= most_rows:
        return [batch] if len(batch.output_rows) else []
    parts = offsets(batch.outputs) // most_rows
    return [
        replace(batch, outputs=batch.outputs * (parts == part))
        for part in np.unique(parts[batch.outputs > 0])
    ]
