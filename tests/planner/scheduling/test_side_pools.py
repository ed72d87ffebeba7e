"""Windows' pages and recurrent state, under a fake rank that checks all that it reads."""

import random
from collections import Counter, deque

import pytest
from fake_stage import VOCAB, FakeStage, continuation, guess, limits, verified

from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.plan.placement import PAGE_TOKENS
from mixfleet.planner.scheduling import side_pools
from mixfleet.planner.scheduling.request import Request, SideWork
from mixfleet.planner.scheduling.scheduler import Scheduler

WINDOW, DRAFTS = 20, 20
KINDS = {"window": SidePools(WINDOW, drafts=DRAFTS), "state": SidePools(has_state=True)}


class Rank(FakeStage):
    """A window's slot, or a state, holds the text that it was computed from."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.held, self.host, self.own = kind, {}, {}, {}

    def run(self, step):
        texts = {}
        for work in step.work:
            new = [token if token >= 0 else self.sampled[~token] for token in work.tokens]
            texts[work.request] = (*work.request.tokens[: work.start], *new)
        sides = [step.side.get(work.request, SideWork()) for work in step.work]
        for work, side in zip(step.work, sides, strict=True):
            if work.fresh:
                self.own[work.request] = [] if self.kind == "window" else (side.slot, work.start)
            if side.restore is not None:
                self.held[side.slot, 0] = self.held[side.restore, 0]
        before = dict(self.held)  # a kernel runs its requests in any order
        for work, side in zip(step.work, sides, strict=True):
            run = self._slide if self.kind == "window" else self._fold
            for place, expected in run(work, side, texts[work.request]):
                assert before[place] == expected
        return super().run(step)

    def _slide(self, work, side, text):
        table = self.own[work.request]
        table += side.window_pages
        for at in range(max(work.start - WINDOW + 1, 0), len(text)):
            place = table[at // PAGE_TOKENS], at % PAGE_TOKENS
            if at < work.start:
                assert self.held[place] == text[: at + 1]
                yield place, text[: at + 1]
            else:
                self.held[place] = text[: at + 1]

    def _fold(self, work, side, text):
        (slot, folded), settled = self.own[work.request], len(text) - work.drafts
        if folded:
            assert self.held[slot, 0] == text[:folded]
            yield (slot, 0), text[:folded]
        assert len(side.snapshots) <= 2
        for position, target in (*side.snapshots, (settled, slot)):
            assert folded < position <= settled
            self.held[target, 0] = text[:position]
        self.own[work.request] = slot, settled

    def copy(self, copy):
        host = self.host.setdefault(copy.table, {})
        ends = [
            (self.slots if copy.table == "pages" else self.held, copy.pages),
            (host, copy.host_pages),
        ]
        (source, sent), (target, received) = ends if copy.direction == "store" else ends[::-1]
        for here, there in zip(sent, received, strict=True):
            for offset in range(PAGE_TOKENS):
                target[there, offset] = source.get((here, offset))

    def receive(self, request, entries):
        """Write what a KV transfer would."""
        text = tuple(request.tokens)
        for at in range(request.cached_tokens, len(text)):
            self.slots[request.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = text[: at + 1]
        if self.kind == "state":
            self.held[*entries, 0] = text
            return
        for at in range(max(len(text) - WINDOW + 1, 0) // PAGE_TOKENS * PAGE_TOKENS, len(text)):
            page = entries[at // PAGE_TOKENS - (len(text) - 1) // PAGE_TOKENS - 1]
            self.held[page, at % PAGE_TOKENS] = text[: at + 1]


def run_at_random(seed, kind, mode):
    rng, ahead = random.Random(seed), mode == "ahead"
    pages = rng.choice([8, 10, 40])
    bounds = limits(
        rng.randint(1, 4), rng.choice([7, 16, 60]), 128, pages, 1 if ahead else seed % 3 + 1
    )
    host_tokens = rng.choice([0, 2, 8]) * bounds.kv_tokens
    scheduler = Scheduler(bounds, ahead=ahead, side=KINDS[kind], host_tokens=host_tokens)
    rank, orders, begun, results = Rank(kind), deque(), [], deque()
    texts = [rng.choices(range(VOCAB), k=70) for _ in range(5)]
    requests, seen = [], Counter()

    def issue():
        step, copies = scheduler.next_step(), scheduler.next_copies()
        orders.extend([step, *copies] if step else copies)
        for request in (reserved := scheduler.reservations()):
            if arrived := rng.random() < 0.7:
                rank.receive(request, scheduler.side_entries(request))
            scheduler.resume(request.id, continuation(request.tokens, 1), kv_arrived=arrived)
        return step or copies or reserved

    def obey():
        order = orders.popleft()
        if hasattr(order, "direction"):
            begun.append(order)
        else:
            results.append((order, rank.run(order)))

    def finish_copy():
        rank.copy(copy := begun.pop(rng.randrange(len(begun))))
        scheduler.finish_copy(copy)
        seen[copy.direction, copy.table] += 1

    def finish_step():
        step, contexts = results.popleft()
        for request, _ in scheduler.finish_step(step, verified(step, contexts)):
            if mode == "speculating":
                scheduler.propose(request, guess(request, rng))
            if request.finish_reason and len(request.tokens) < 100:
                texts[rng.randrange(len(texts))] = list(request.tokens)  # for its next turn

    def advance():
        queues = (orders, obey), (begun, finish_copy), (results, finish_step)
        if due := [action for queue, action in queues if queue]:
            rng.choice(due)()
        return due

    for _ in range(900):
        action = rng.random()
        if action < 0.05 and scheduler.waiting < 3:
            prompt = rng.choice(texts)[: rng.choice([17, 40, 100, 100])] + rng.choices(
                range(VOCAB), k=2
            )
            requests.append(Request(len(requests), prompt, rng.randint(2, 25)))
            (scheduler.expect if rng.random() < 0.15 else scheduler.add)(requests[-1])
        elif action < 0.06 and requests:
            scheduler.abort(rng.choice(requests[-3:]).id)
        elif action < 0.4:
            issue()
        else:
            advance()
    while issue() or advance():
        pass

    assert (scheduler.running, scheduler.waiting, scheduler.kv_tokens_in_use) == (0, 0, 0)
    scheduler._kv.side.after_step()
    assert scheduler._kv.side.pool.available == scheduler._kv.side.pool.size
    for request in requests:
        prompt, output = (
            request.tokens[: request.prompt_tokens],
            request.tokens[request.prompt_tokens :],
        )
        assert output == continuation(prompt, len(output))
        assert request.finish_reason == "abort" or len(request.tokens) == request.max_length
    hits = sum(request.cached_tokens > 0 for request in requests)
    return seen + Counter(preemptions=scheduler.preemptions, hits=hits)


@pytest.mark.parametrize("mode", ["plain", "speculating", "ahead"])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_read_what_their_text_wrote_and_nothing_leaks(kind, mode, monkeypatch):
    monkeypatch.setattr(side_pools, "ANSWER_SNAPSHOT_TOKENS", PAGE_TOKENS)
    seen = sum((run_at_random(seed, kind, mode) for seed in range(40)), Counter())
    assert seen["load", kind] > 5 and seen["hits"] > 50 and seen["preemptions"] > 0


def serve(scheduler, prompt, tokens=1):
    scheduler.add(request := Request(0, prompt, tokens))
    while not request.finish_reason:
        if step := scheduler.next_step():
            scheduler.finish_step(step, [[0]] * len(step.sampled))
        for copy in scheduler.next_copies():
            scheduler.finish_copy(copy)
    return request


def test_a_window_holds_few_pages_however_long_the_context():
    scheduler = Scheduler(limits(1, 32, 4096, 256), side=SidePools(WINDOW))
    assert scheduler._kv.side.pool.size == 10
    assert serve(scheduler, range(3000), 1000).finish_reason == "length"
    assert serve(scheduler, [*range(3000), *[0] * 1000]).cached_tokens == 3984


def test_the_next_turn_resumes_from_the_answer_or_else_from_the_prompt():
    scheduler, prompt = Scheduler(limits(context=1024), side=KINDS["state"]), list(range(1, 101))
    answered = serve(scheduler, prompt, 120).tokens
    assert serve(scheduler, answered + prompt).cached_tokens == 192
    assert serve(scheduler, prompt[:-6] + prompt).cached_tokens == 80  # a template's end is dropped


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_system_prompt_is_reused_from_the_third_request_on(kind):
    scheduler, system = Scheduler(limits(1, 16, 1024, 256), side=KINDS[kind]), [7] * 100
    cached = [serve(scheduler, system + [user] * 400).cached_tokens for user in range(4)]
    assert cached[2:] == [96, 96]


def test_a_prefix_whose_state_alone_comes_from_host_memory_counts_as_a_hit_there():
    scheduler = Scheduler(limits(1, pages=256), side=KINDS["state"], host_tokens=16 * 1024)
    cached = [serve(scheduler, [user % 9] * 60).cached_tokens for user in range(10)]
    assert cached[-1] == scheduler.host_hit_tokens == 48
