import random
from collections import Counter, deque

import pytest
from fake_stage import (
    VLLM,
    VOCAB,
    FakeStage,
    continuation,
    guess,
    limits,
    verified,
)

from mixfleet.planner.engines.batching import NATIVE_BATCHING
from mixfleet.planner.plan.placement import PAGE_TOKENS
from mixfleet.planner.scheduling.request import Request
from mixfleet.planner.scheduling.scheduler import Scheduler


class Rank(FakeStage):
    """Takes steps and copies in turn, but makes each copy at any later time."""

    def __init__(self):
        super().__init__()
        self.host = {}

    def copy(self, copy):
        ends = [(self.slots, copy.pages), (self.host, copy.host_pages)]
        (source, sent), (target, received) = ends if copy.direction == "store" else ends[::-1]
        for here, there in zip(sent, received, strict=True):
            for offset in range(PAGE_TOKENS):
                target[there, offset] = source[here, offset]


def run_at_random(seed, mode, rule):
    rng, ahead = random.Random(seed), mode == "ahead"
    bounds = limits(
        rng.randint(2, 6),
        rng.choice([7, 16, 200]),
        96,
        rng.randint(6, 10),
        1 if ahead else seed % 3 + 1,
    )
    host_pages = rng.choice([3, 14, 60])
    scheduler = Scheduler(bounds, rule, ahead=ahead, host_tokens=host_pages * PAGE_TOKENS)
    rank, orders, begun, made, results = Rank(), deque(), [], [], deque()
    texts = [rng.choices(range(VOCAB), k=48) for _ in range(4)]
    requests, seen = [], Counter()

    def issue():
        step, copies = scheduler.next_step(), scheduler.next_copies()
        orders.extend([step, *copies] if step else copies)
        assert all(0 <= page < host_pages for copy in copies for page in copy.host_pages)
        return step or copies

    def obey():
        order = orders.popleft()
        if hasattr(order, "direction"):
            begun.append(order)
        else:
            results.append((order, rank.run(order)))

    def make_copy():
        made.append(begun.pop(rng.randrange(len(begun))))
        rank.copy(made[-1])

    def finish_copy():
        scheduler.finish_copy(copy := made.pop(rng.randrange(len(made))))
        seen[copy.direction] += 1

    def finish_step():
        step, contexts = results.popleft()
        for request, _ in scheduler.finish_step(step, verified(step, contexts)):
            if mode == "speculating":
                scheduler.propose(request, guess(request, rng))
            if request.finish_reason and len(request.tokens) < 70:
                texts[rng.randrange(len(texts))] = list(request.tokens)  # for its next turn

    def advance():
        queues = (orders, obey), (begun, make_copy), (made, finish_copy), (results, finish_step)
        if due := [action for queue, action in queues if queue]:
            rng.choice(due)()
        return due

    for _ in range(1200):
        action = rng.random()
        if action < 0.04 and scheduler.waiting < 3:
            prompt = [*rng.choice(texts)[: rng.choice([17, 33, 70, 70])], rng.randrange(VOCAB)]
            salt = rng.choice([0, 0, 0, None])
            requests.append(Request(len(requests), prompt, rng.randint(1, 25), salt=salt))
            scheduler.add(requests[-1])
        elif action < 0.05 and requests:
            scheduler.abort(rng.choice(requests[-3:]).id)
        elif action < 0.4:
            issue()
        else:
            advance()
    while issue() or advance():
        pass

    assert (scheduler.running, scheduler.waiting, scheduler.kv_tokens_in_use) == (0, 0, 0)
    assert scheduler._kv.host._host.available == host_pages
    for request in requests:
        prompt, output = (
            request.tokens[: request.prompt_tokens],
            request.tokens[request.prompt_tokens :],
        )
        assert output == continuation(prompt, len(output))
        assert request.finish_reason == "abort" or len(request.tokens) == request.max_length
    return seen + Counter(preemptions=scheduler.preemptions)


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("plain", NATIVE_BATCHING),
        ("speculating", NATIVE_BATCHING),
        ("ahead", NATIVE_BATCHING),
        ("speculating", VLLM),
    ],
)
def test_steps_read_the_right_kv_whenever_copies_are_made_and_no_page_leaks(mode, rule):
    seen = sum((run_at_random(seed, mode, rule) for seed in range(60)), Counter())
    assert seen["load"] > 100 and seen["preemptions"] > 5


def serve(scheduler, prompt, salt=0, *, finish_copies=True):
    """Run one request alone, and return its cached tokens."""
    scheduler.add(request := Request(0, prompt, 1, salt=salt))
    while not request.finish_reason:
        if step := scheduler.next_step():
            scheduler.finish_step(step, [[0]] * len(step.sampled))
        for copy in scheduler.next_copies() if finish_copies else ():
            scheduler.finish_copy(copy)
    return request.cached_tokens


def tiered(host_pages=20, **more):
    return Scheduler(limits(context=80, pages=5), host_tokens=host_pages * PAGE_TOKENS, **more)


A, B, C = ([token] * 65 for token in range(3))


def test_an_evicted_prefix_comes_back_for_its_own_tenant_alone():
    scheduler = tiered()
    assert [serve(scheduler, prompt, "ours") for prompt in (A, B, A, B)] == [0, 0, 64, 64]
    assert serve(scheduler, A, "theirs") == 0
    assert (scheduler.host_hit_tokens, scheduler.host_tokens_cached) == (128, 192)


def test_host_memory_evicts_the_tail_of_the_prefix_that_was_used_longest_ago():
    scheduler = tiered(host_pages=10)
    assert [serve(scheduler, prompt) for prompt in (A, B, A, C, B)] == [0, 0, 64, 0, 32]


def test_a_prefix_is_computed_again_where_that_is_faster():
    asked = []
    scheduler = tiered(worth_loading=lambda *span: asked.append(span))
    assert [serve(scheduler, prompt) for prompt in (A, B, A)] == [0, 0, 0]
    assert asked == [(0, 64)]


def test_a_page_that_is_evicted_while_it_is_being_stored_is_not_kept():
    scheduler = tiered()
    serve(scheduler, A, finish_copies=False)
    serve(scheduler, B)
    assert scheduler.host_tokens_cached == 64
    assert serve(scheduler, A) == 0


def test_two_requests_for_one_prefix_load_it_once_while_others_run():
    scheduler = Scheduler(limits(context=160, pages=10), host_tokens=1600)
    serve(scheduler, A), serve(scheduler, [9] * 159)
    for id, prompt in enumerate([A, [7], A]):
        scheduler.add(Request(id, prompt, 1))
    step, (load,) = scheduler.next_step(), scheduler.next_copies()
    assert [work.request.id for work in step.work] == [1]
    scheduler.finish_step(step, [[0]])
    scheduler.finish_copy(load)
    assert [(w.request.id, w.start) for w in scheduler.next_step().work] == [(0, 64), (2, 64)]
    assert not scheduler.next_copies()
