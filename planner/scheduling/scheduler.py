"""One replica's continuous batching, with prefix caching, preemption, drafts and KV transfer.

As in vLLM, there are no prefill and decode phases. Each request has a count of computed tokens that
catches up with its known tokens, and a token is sampled whenever the two meet.

The caller promises that every stage runs every step, whole and in the order issued, even when the
requests in it have since been aborted. That order is what makes it safe to hand a page to a new
owner, or to share it as a prefix, while a step that writes it is still in flight.

    scheduler.add(Request(1, prompt, max_tokens=64))
    while step := scheduler.next_step():
        send(step)
    for request, tokens in scheduler.finish_step(oldest_step, sampled_tokens):
        stream(request.id, tokens, request.finish_reason)
        scheduler.propose(request, drafts)      # to speculate

With `ahead`, a second step is issued while the first runs, so that a lone
stage never waits for the caller. Its decodes then name tokens that the first has yet to sample. One
that turns out to be a stop token wastes a row, whose output is dropped.

A `BatchingRule` makes it form steps as another engine does, so that the simulator can predict it.

A KV transfer has a `Request` at each end, made from the same arguments:

    source.add(sent, hand_off=True)
    target.expect(received)                     # once a step has `fresh` work for `sent`
    target.reservations()                       # in time lists it: copy KV as its steps finish
    target.resume(received.id, first_token)     # when all is there, or has failed
    source.abort(sent.id)                       # ends the lease

With `host_tokens`, prefixes are cached in host memory too, and copied beside the steps:

    for copy in scheduler.next_copies():        # after every `next_step`, even one that gave None
        send(copy)
    scheduler.finish_copy(copy)                 # when every rank has made it, in any order
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from math import inf

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.engines.batching import NATIVE_BATCHING, BatchingRule
from mixfleet.planner.engines.kv_layout import HybridPool, SidePools
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits, Replica
from mixfleet.planner.scheduling.host_tier import KvCopy
from mixfleet.planner.scheduling.kv_cache_manager import KvCacheManager
from mixfleet.planner.scheduling.request import FinishReason, Request, Step, Work


def longest_request(limits: Limits) -> int:
    """The most prompt and output tokens that one request may have."""
    return min(limits.max_context, limits.kv_tokens)


def runs_ahead(replica: Replica, fleet: Fleet) -> bool:
    """Whether the native engine prepares each of this replica's steps during the one before.

    A pipeline has other steps to go on with, drafts follow from the very tokens that are awaited,
    and a CPU would prepare on the cores that compute.
    """
    return (
        len(replica.stages) == replica.limits.microbatches == 1
        and not replica.speculation
        and all(fleet.cards[rank.id].type.device != "cpu" for rank in replica.ranks)
    )


class Scheduler:
    """Batches requests into steps, first come, first served.

    When pages run out, the newest request is preempted. One that is part of a KV transfer never is:
    its pages stay where they are.
    """

    def __init__(
        self,
        limits: Limits,
        rule: BatchingRule = NATIVE_BATCHING,
        *,
        ahead: bool = False,
        hybrid: HybridPool | None = None,
        side: SidePools | None = None,
        host_tokens: int = 0,
        worth_loading: Callable[[int, int], bool] | None = None,
        page_tokens: int = PAGE_TOKENS,
    ) -> None:
        """`ahead` needs the native rule, one microbatch, no drafts, and one token a sample.

        With `hybrid`, requests take as much of the pool as they would in vLLM. With `side`, windows
        and recurrent state have pools of their own, as in the native engine. A prefix in host
        memory is loaded if `worth_loading(start, end)` says so of its positions, or is not given.
        Workers have one size of page. A simulator may ask for a multiple, to have fewer to count.
        """
        self.limits, self.rule, self.ahead = limits, rule, ahead
        self.preemptions = 0
        self.page_tokens = page_tokens
        self._kv = KvCacheManager(limits, hybrid, side, host_tokens, worth_loading, page_tokens)
        self._loads: dict[KvCopy, Request] = {}
        self._loading_tokens: dict[Request, int] = {}
        self.host_hit_tokens = 0  # of prefixes that the cards alone could not have resumed, so far
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first
        # Leased, reserved, or loading from host memory: it has pages, and takes no steps.
        self._in_transfer: dict[int, Request] = {}
        # A running request is in one of these two queues, unless it is `sampling`.
        self._decoding: list[Request] = []  # one token left to compute
        self._prefilling: deque[Request] = deque()  # computed in chunks
        self._drafts: dict[Request, Sequence[int]] = {}
        self._pending: dict[Request, int] = {}  # unannounced reservations: steps issued before
        self._in_flight: deque[Step] = deque()
        self._freed_ids: list[int] = []
        self._steps_issued = 0
        # Async scheduling counts steps in turns. A turn may pass empty, and is then not issued.
        self._turn = 0
        self._turns_in_flight: deque[int] = deque()
        self._admissible = inf  # how many waiting requests this turn may start

    @property
    def running(self) -> int:
        """Requests that have pages: leased, reserved and loading ones too."""
        return len(self._running) + len(self._in_transfer)

    @property
    def decodes_per_step(self) -> int:
        """The most decodes in a step of the native rule: an even share for each microbatch.

        Greedy batching would put every decode in one step, and leave the other stages idle.
        """
        return -((len(self._prefilling) - len(self._running)) // self.limits.microbatches)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def kv_tokens_in_use(self) -> int:
        """The tokens in the pages that requests hold, without those only in the prefix cache."""
        return (self._kv.pool.size - self._kv.pool.available) * self.page_tokens

    @property
    def host_tokens_cached(self) -> int:
        return self._kv.host.cached_tokens if self._kv.host else 0

    @property
    def has_backlog(self) -> bool:
        """Whether a request that came now would queue behind others."""
        return bool(self._waiting or self._prefilling)

    def add(self, request: Request, *, hand_off: bool = False) -> None:
        """Queue a new request. Raises InputError if this replica could never finish it.

        With `hand_off` it stops after its first token. Unless that token ends it, it is then
        "leased": `request.pages` keep the prompt's KV until `abort`.
        """
        if self._find(request.id):
            raise ValueError(f"request {request.id} is already here")
        if not 0 < request.prompt_tokens < request.max_length:
            raise InputError("A request needs at least one prompt token and one output token.")
        if request.max_length > (longest := longest_request(self.limits)):
            raise InputError(
                f"The prompt and output come to {request.max_length:,} tokens, "
                f"and this replica holds at most {longest:,}."
            )
        request.hand_off = "out" if hand_off else None
        self._waiting[request.id] = request

    def expect(self, request: Request) -> None:
        """Queue a request whose prompt another replica computes. It waits its turn for pages.

        Call this only once the source has issued its first chunk. If pages were reserved for a
        request that still waits there, each replica could wait for the other's for ever.
        """
        self.add(request)
        request.hand_off = "in"

    def reservations(self) -> list[Request]:
        """Expected requests whose `pages` may now be written, each once. Ask as for `next_step`.

        Write positions from `cached_tokens` to `prompt_tokens`; the pages before are shared.
        Pages are announced only when no step in flight can touch them, so writes need no order
        among steps. They must have stopped before `resume` or `abort`.
        """
        while self._waiting and next(iter(self._waiting.values())).hand_off == "in":
            if not self._admit():
                break
        finished = self._steps_issued - len(self._in_flight)
        safe = [request for request, issued in self._pending.items() if issued <= finished]
        for request in safe:
            del self._pending[request]
        return safe

    def resume(self, request_id: int, output: Sequence[int], *, kv_arrived: bool = True) -> None:
        """Start an expected request, after the `output` that its source sampled and streamed.

        Without `kv_arrived` the prompt is recomputed here; it then needs no reservation yet, and
        `output` may be empty. So it may under a rule that pulls KV, and the prompt's last token is
        then computed again. Its first work is `fresh`. An unknown or ended id is ignored.
        """
        if not (request := self._find(request_id)):
            return
        reserved = bool(request.pages) and request not in self._pending
        if (
            request.hand_off != "in"
            or len(output) > 1
            or (kv_arrived and not (reserved and (output or self.rule.pulls_kv)))
        ):
            raise ValueError(f"request {request_id} is not ready to resume with {output}")
        if output and (reason := _append_token(request, output[0])):
            self._finish(request, reason)
            return
        request.hand_off = None
        if request.pages and self._kv.side and not kv_arrived:  # its cached prefix alone is no use
            self._requeue(request)
        elif request.pages:
            self._pending.pop(request, None)
            self._running[request_id] = self._in_transfer.pop(request_id)
            if kv_arrived:
                request.num_computed_tokens = len(request.tokens) - 1
                self._prefilling.appendleft(request)  # one token must not wait for a long prompt
            else:
                self._prefilling.append(request)

    def abort(self, request_id: int) -> None:
        """End a request or a lease, and free its pages at once. An unknown id is ignored."""
        if request := self._find(request_id):
            self._finish(request, "abort")

    def propose(self, request: Request, drafts: Sequence[int]) -> None:
        """Give draft tokens, to follow those that `finish_step` has just returned for a request.

        Its next step verifies as many as the token budget, the free pages and `max_tokens` allow.
        """
        if (
            drafts
            and request.id in self._running
            and request.num_computed_tokens + 1 == len(request.tokens)
        ):
            self._drafts[request] = drafts

    def next_step(self) -> Step | None:
        """The next forward pass, or None if nothing can run or enough steps are in flight.

        Call it until it returns None, after every `add`, `resume`, `abort` and `finish_step`.
        """
        if self.rule.async_scheduling:
            return self._next_turn()
        early = len(self._in_flight) >= self.limits.microbatches
        if early and not (self.ahead and self._worth_running_ahead()):
            return None
        return self._form_step(early=early)

    def next_copies(self) -> list[KvCopy]:
        """The copies to and from host memory that are due, each once."""
        return self._kv.take_copies()

    def finish_copy(self, copy: KvCopy) -> None:
        """Take note that every rank has made a copy. A request that waited for it can now run."""
        self._kv.finish_copy(copy)
        if not (request := self._loads.pop(copy, None)):
            return
        if request in self._loads.values():
            return
        gained_tokens = self._loading_tokens.pop(request)
        if not request.finish_reason:
            self.host_hit_tokens += gained_tokens
            self._running[request.id] = self._in_transfer.pop(request.id)
            self._prefilling.append(request)
        elif request.pages:
            self._free(request)

    def side_entries(self, request: Request) -> list[int]:
        """The window pages or the slot of state of a leased or reserved request, if it has any."""
        return self._kv.side.transferred(request) if self._kv.side else []

    def repeatable_rounds(self, decodes: int, prefill_tokens: int) -> int:
        """How often a round of steps could repeat, before a request or a prefill is about to end.

        The round must decode every request once, but for one that takes all its prefill tokens.
        """
        prefilling = self._prefilling[0] if self._prefilling else None
        chunks = (chunk for step in self._in_flight for chunk in step.chunks)
        if self._in_transfer or any(chunk.request is not prefilling for chunk in chunks):
            return 0
        decoding = [request for request in self._running.values() if request is not prefilling]
        if decodes != len(decoding) or bool(prefilling) != bool(prefill_tokens):
            return 0
        left = [request.max_length - request.num_computed_tokens - 2 for request in decoding]
        if prefilling:
            uncomputed = len(prefilling.tokens) - prefilling.num_computed_tokens
            left.append(0 if self.rule.state_block_tokens else uncomputed // prefill_tokens - 1)
        return min(left, default=0)

    def skip_rounds(self, count: int, token: int, prefill_tokens: int) -> list[Request] | None:
        """Advance by up to `repeatable_rounds` with no steps, which saves a simulator time.

        Returns the requests that gained `count` of this token, or None if too few pages are free.
        """
        prefilling = self._prefilling[0] if self._prefilling else None
        requests = [request for request in self._running.values() if request is not prefilling]
        kv = self._kv
        missing = [
            kv.missing_pages(request, max(len(request.tokens), request.num_computed_tokens) + count)
            for request in requests
        ]
        pairs = [pair for pair in zip(requests, missing, strict=True) if pair[1] > 0]
        if sum(kv.cost(*pair) for pair in pairs) > kv.pool.available:
            return None
        for pair in pairs:
            kv.allocate(*pair)
        for request in requests:
            request.tokens += [token] * count
            request.num_computed_tokens += count
        if prefilling:
            prefilling.num_computed_tokens += count * prefill_tokens
        return requests

    def _next_turn(self) -> Step | None:
        """The next step under vLLM's async scheduling.

        A turn starts when the one `microbatches` before it has finished, and takes up that one's
        decodes. While any decode is under way, turns with nothing to do pass empty, so a request
        keeps to the lane in which its prefill ended. vLLM forms each turn one turn earlier than
        this, so a turn starts only the requests that were waiting, and had a place, by then.
        """
        turns, limits = self._turns_in_flight, self.limits
        while not turns or self._turn < turns[0] + limits.microbatches:
            in_cadence = self._has_decodes()
            if not in_cadence:
                self._admissible = inf
            step = self._form_step()
            could_admit = self._admissible
            self._admissible = min(len(self._waiting), limits.max_sequences - self.running)
            if step:
                turns.append(self._turn)
                self._turn += 1
                return step
            if not in_cadence:
                break
            if self._admissible and not could_admit:
                self._turn += 1
            else:  # no turn has anything to do until a step finishes
                self._turn = turns[0] + limits.microbatches
        return None

    def _has_decodes(self) -> bool:
        """Whether any request is ready to decode, or will be when a step in flight finishes."""
        sampled = (request for step in self._in_flight for request in step.sampled)
        return bool(self._decoding) or any(not request.hand_off for request in sampled)

    def _form_step(self, *, early: bool = False) -> Step | None:
        """Fill the token budget with decodes, their drafts, and then prefills."""
        budget = self.limits.max_batch_tokens
        most = self.decodes_per_step if self.rule.even_decodes else self._oldest_that_fit(budget)
        decodes = self._decoding[: min(most, budget)]
        del self._decoding[: len(decodes)]
        awaited = self._decode_ahead(decodes, budget) if early else ()
        budget -= len(decodes)
        new_pages: dict[Request, list[int]] = {}
        drafts = self._take_drafts(decodes, budget, new_pages) if self._drafts else {}
        if drafts:
            budget -= sum(map(len, drafts.values()))
        chunks = self._prefill_chunks(budget) if self._prefilling or self._waiting else []
        if not decodes and not chunks:
            return None

        positions = []
        for request in decodes:
            at = request.num_computed_tokens
            positions.append(at)
            request.num_computed_tokens = at + 1
            if not at % self.page_tokens and request not in new_pages:
                new_pages[request] = _unsent_pages(request)
        sampled = decodes + [chunk.request for chunk in chunks if chunk.sample]
        id, forget = self._steps_issued, self._freed_ids
        step = Step(id, forget, decodes, positions, drafts, new_pages, chunks, sampled, awaited)
        self._kv.prepare(step)
        self._steps_issued += 1
        self._freed_ids = []
        self._in_flight.append(step)
        return step

    def finish_step(
        self, step: Step, outputs: Sequence[Sequence[int]]
    ) -> list[tuple[Request, Sequence[int]]]:
        """Take the oldest step's results: one or more tokens for each of `step.sampled`.

        For work with drafts, they are the accepted drafts and then the target's own token.

        Returns each request that gained tokens, with those that it kept: nothing past a stop token
        or `max_tokens`, and nothing for an aborted request. One that ended has a `finish_reason`.
        """
        if not self._in_flight or step is not self._in_flight[0]:
            raise ValueError(f"step {step.id} is not the oldest in flight")
        self._in_flight.popleft()
        if self._turns_in_flight:
            self._turns_in_flight.popleft()
        gained = []
        outgrown = []
        decoding = self._decoding
        for pair in zip(step.sampled, outputs, strict=True):
            request, output = pair
            # The usual case is kept short: it runs for every token that is served or simulated.
            known = len(request.tokens)
            plain = len(output) == 1 and output[0] not in request.stop_token_ids
            if plain and known < request.fast_path_length:
                request.tokens.append(output[0])
                if request.num_computed_tokens == known:  # else it is in the next step already
                    decoding.append(request)
                gained.append(pair)
            elif (
                plain
                and request.num_computed_tokens
                == known
                == request.fast_path_length
                < request.max_length - 1
            ):
                request.tokens.append(output[0])  # the first of a new page
                decoding.append(request)
                gained.append(pair)
                outgrown.append(request)
            elif not request.finish_reason:
                kept = self._append_output(request, output, step.drafts.get(request, ()))
                gained.append((request, kept))
                if (
                    len(request.tokens) > len(request.pages) * self.page_tokens
                    and not request.hand_off
                ):
                    outgrown.append(request)
        for request in outgrown:  # last, when the requests that ended have freed their pages
            self._ensure_pages(request)
        return gained

    def _find(self, id: int) -> Request | None:
        return self._running.get(id) or self._waiting.get(id) or self._in_transfer.get(id)

    def _oldest_that_fit(self, budget: int) -> int:
        """How many decodes fit with their drafts. If not all do, the oldest are put first."""
        if len(self._decoding) + sum(map(len, self._drafts.values())) <= budget:
            return len(self._decoding)
        ready = set(self._decoding)
        self._decoding = [request for request in self._running.values() if request in ready]
        for count, request in enumerate(self._decoding):
            if budget <= 0:
                return count
            budget -= 1 + len(self._drafts.get(request, ()))
        return len(self._decoding)

    def _worth_running_ahead(self) -> bool:
        """Whether to issue a second step while the first runs.

        A step with a prefill is long, and requests that arrive during it should make the next.
        """
        has_prefills = bool(self._prefilling or self._waiting)
        return len(self._in_flight) == 1 and (has_prefills or not self._in_flight[0].chunks)

    def _decode_ahead(self, decodes: list[Request], most: int) -> list[int]:
        """Add to `decodes` the requests that the step in flight samples, and return their rows.

        One that the step will take to its length is left out. One that needs a page when there is
        none waits for its token, and then for `_ensure_pages`.
        """
        sampled, rows = self._in_flight[0].sampled, []
        for row, request in enumerate(sampled):
            if request.num_computed_tokens < request.fast_path_length:
                rows.append(row)
            elif 0 < request.fast_path_length < request.max_length - 1 and self._kv.pool.available:
                self._kv.allocate(request, 1)
                rows.append(row)
        del rows[most - len(decodes) :]
        decodes += [sampled[row] for row in rows]
        return rows

    def _take_drafts(
        self, decodes: list[Request], budget: int, new_pages: dict[Request, list[int]]
    ) -> dict[Request, Sequence[int]]:
        """The draft tokens that fit the budget and the free pages. A draft never preempts."""
        taken = {}
        for request in decodes:
            drafts, known = self._drafts.pop(request, ()), len(request.tokens)
            count = min(len(drafts), budget, request.max_length - known - 1)
            if (missing := self._kv.missing_pages(request, known + count)) > 0:
                while missing and self._kv.cost(request, missing) > self._kv.pool.available:
                    missing -= 1
                self._kv.allocate(request, missing)
                count = min(count, len(request.pages) * self.page_tokens - known)
                new_pages[request] = _unsent_pages(request)
            elif request.pages_sent < len(request.pages):
                new_pages[request] = _unsent_pages(request)
            if count:
                taken[request] = drafts[:count]
                budget -= count
        return taken

    def _prefill_chunks(self, budget: int) -> list[Work]:
        """Spend the token budget on prefills, and admit waiting requests while some is left."""
        chunks, unfinished = [], []
        while budget and (self._prefilling or self._admit()):
            if not self._prefilling:  # that was a reservation, or it waits for a load
                continue
            request = self._prefilling.popleft()
            start, fresh = request.num_computed_tokens, not request.pages_sent
            tokens = request.tokens[start : self._chunk_end(request, budget)]
            request.num_computed_tokens += len(tokens)
            budget -= len(tokens)
            if not (sampling := request.sampling):
                unfinished.append(request)
            if tokens:
                chunks.append(Work(request, start, tokens, sampling, _unsent_pages(request), fresh))
            elif fresh:  # no later request may overtake one that has yet to start
                break
        self._prefilling.extendleft(reversed(unfinished))
        return chunks

    def _chunk_end(self, request: Request, budget: int) -> int:
        """Where a request's next prefill chunk ends: at its start, if the budget allows none.

        Recurrent state is cached at the boundaries of blocks. So all but a prompt's last chunk take
        whole blocks, or if no step could hold one, stop at the next boundary.
        """
        start, known = request.num_computed_tokens, len(request.tokens)
        end, block = start + budget, self.rule.state_block_tokens
        if not block or end >= known:
            return min(end, known)
        if start % block or block > self.limits.max_batch_tokens:
            return min(end, (start // block + 1) * block)
        return end // block * block

    def _append_output(
        self, request: Request, output: Sequence[int], drafts: Sequence[int]
    ) -> Sequence[int]:
        """Append the tokens up to the request's end, queue it again, and return those kept."""
        known, reason = len(request.tokens), None
        for token in output:
            if reason := _append_token(request, token):
                output = output[: len(request.tokens) - known]
                break
        # The whole rollback: KV past this count is written again before anything reads it.
        for token, draft in zip(output[:-1], drafts, strict=False):
            if token != draft:
                break
            request.num_computed_tokens += 1
        if request.hand_off:
            request.hand_off = "leased"
            self._in_transfer[request.id] = self._running.pop(request.id)
        elif request.pages and not request.sampling:  # else preempted, or in the next step already
            behind = len(request.tokens) - request.num_computed_tokens
            (self._decoding if behind == 1 else self._prefilling).append(request)
        if reason:
            self._finish(request, reason)
        return output

    def _admit(self) -> bool:
        """Start the first waiting request, if all its known tokens fit."""
        if not self._waiting:
            return False
        request = next(iter(self._waiting.values()))
        incoming = request.hand_off == "in"
        # A prompt that waits to be pulled keeps its pages, but has given up its place.
        places = len(self._running) if self.rule.pulls_kv and not incoming else self.running
        if places >= self.limits.max_sequences or request.sampling:
            return False
        if not (incoming or self._admissible):
            return False
        # Without a spare page for each running request, the newcomer may soon be preempted.
        spare_pages = self.running if self.rule.keeps_spare_pages else 0
        if not (admission := self._kv.admit(request, spare_pages)):
            return False
        del self._waiting[request.id]
        if incoming:
            self._in_transfer[request.id] = request
            self._pending[request] = self._steps_issued
            return True
        self._admissible -= 1
        if admission.loads:
            self._in_transfer[request.id] = request
            self._loading_tokens[request] = admission.loaded_tokens
            self._loads.update(dict.fromkeys(admission.loads, request))
        else:
            self._running[request.id] = request
            self._prefilling.append(request)
        return True

    def _ensure_pages(self, request: Request) -> None:
        """Allocate pages for a request's new tokens, preempting the newest requests if need be.

        The oldest always gets its pages, or else waits for a KV transfer or a load to end.
        """
        kv = self._kv
        missing = kv.missing_pages(request, len(request.tokens))
        while request.pages and kv.cost(request, missing) > kv.pool.available:
            self._preempt(next(r for r in reversed(self._running.values()) if not r.hand_off))
        if request.pages:
            kv.allocate(request, missing)

    def _preempt(self, request: Request) -> None:
        """Free a request's pages, and put it first among the waiting.

        It will recompute whatever the prefix cache has lost by the time it runs again.
        """
        self._kv.cache_full_pages(request)
        request.preemptions += 1
        self.preemptions += 1
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._free(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)

    def _finish(self, request: Request, reason: FinishReason) -> None:
        request.finish_reason = reason
        if not request.pages:
            del self._waiting[request.id]
            return
        if self._kv.side and request in self._loads.values():
            return  # it keeps its place until the copies end, so that the side pool has room
        if request.salt is not None:
            self._kv.cache_full_pages(request)  # a conversation's next turn repeats its output
        self._free(request)

    def _free(self, request: Request) -> None:
        if self._running.pop(request.id, None) is None:
            del self._in_transfer[request.id]
            self._pending.pop(request, None)
        elif not request.sampling:
            (self._prefilling if request in self._prefilling else self._decoding).remove(request)
        self._drafts.pop(request, None)
        self._kv.free(request)
        if request.pages_sent:
            self._freed_ids.append(request.id)


def _append_token(request: Request, token: int) -> FinishReason | None:
    request.tokens.append(token)
    if token in request.stop_token_ids:
        return "stop"
    return "length" if len(request.tokens) == request.max_length else None


def _unsent_pages(request: Request) -> list[int]:
    """The pages that the workers have yet to hear of, which from now on count as sent."""
    pages = request.pages[request.pages_sent :]
    request.pages_sent = len(request.pages)
    return pages
