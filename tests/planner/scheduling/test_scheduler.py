import random
from collections import deque
from dataclasses import replace

import pytest
from fake_stage import VLLM, VOCAB, FakeStage, continuation, guess, limits, next_token, verified

from mixfleet.common.errors import InputError
from mixfleet.planner.engines.batching import NATIVE_BATCHING
from mixfleet.planner.plan.placement import PAGE_TOKENS, Speculation
from mixfleet.planner.scheduling.drafting import PROBE_EVERY, DraftPolicy
from mixfleet.planner.scheduling.kv_pages import PagePool, extend_hashes
from mixfleet.planner.scheduling.request import Request
from mixfleet.planner.scheduling.scheduler import Scheduler


def drain(scheduler):
    """Run to the end, and return the steps."""
    stage, in_flight, steps = FakeStage(), deque(), []
    while True:
        in_flight.extend(iter(scheduler.next_step, None))
        if not in_flight:
            return steps
        steps.append(step := in_flight.popleft())
        scheduler.finish_step(step, [[next_token(context)] for context in stage.run(step)])


def run_at_random(seed, speculate, ahead, rule):
    rng, microbatches = random.Random(seed), 1 if ahead else seed % 4 + 1
    bounds = limits(
        rng.randint(2, 10), rng.choice([1, 7, 16, 40, 200]), 96, rng.randint(6, 10), microbatches
    )
    scheduler, stage, in_flight = Scheduler(bounds, rule, ahead=ahead), FakeStage(), deque()
    stems = [rng.choices(range(VOCAB), k=48) for _ in range(2)]
    requests, streamed = [], {}

    def issue():
        if step := scheduler.next_step():
            in_flight.append(step)
            assert 0 < sum(len(work.tokens) for work in step.work) <= bounds.max_batch_tokens
            assert all(w.start + len(w.tokens) < w.request.max_length for w in step.work)
            assert len({work.request.id for work in step.work}) == len(step.work)
            assert all(0 <= page < bounds.kv_tokens / 16 for w in step.work for page in w.new_pages)
        assert len(in_flight) <= bounds.microbatches + ahead
        assert scheduler.running <= bounds.max_sequences
        held = {page for request in requests for page in request.pages}
        assert scheduler.kv_tokens_in_use == len(held) * PAGE_TOKENS
        return step

    def finish():
        step = in_flight.popleft()
        if speculate:
            outputs = verified(step, stage.run(step))
        else:
            outputs = [
                continuation(c, 1 if ahead else rng.choice([1, 1, 1, 3])) for c in stage.run(step)
            ]
        for request, tokens in scheduler.finish_step(step, outputs):
            assert request.finish_reason != "abort"
            streamed[request] += tokens
            if speculate:
                scheduler.propose(request, guess(request, rng))

    for _ in range(500):
        action = rng.random()
        request_id = rng.randrange(12)  # ids come back while their old steps are in flight
        if action < 0.12 and all(r.finish_reason for r in requests if r.id == request_id):
            prompt = rng.choice(stems)[: rng.choice([1, 14, 16, 16, 32, 48])]
            prompt += rng.choices(range(VOCAB), k=rng.choice([0, 0, 5]))
            requests.append(
                Request(request_id, prompt, rng.randint(1, 43), [0], rng.choice([0, 0, 0, None]))
            )
            streamed[requests[-1]] = []
            scheduler.add(requests[-1])
        elif action < 0.15:
            scheduler.abort(request_id)
        elif action < 0.65:
            issue()
        elif in_flight:
            finish()
    while issue() or in_flight:
        finish()

    assert (scheduler.running, scheduler.waiting, scheduler.kv_tokens_in_use) == (0, 0, 0)
    for request in requests:
        prompt = request.tokens[: request.prompt_tokens]
        expected = continuation(prompt, request.max_length - len(prompt), stops=[0])
        if request.finish_reason == "abort":
            assert streamed[request] == expected[: request.output_tokens]
        else:
            assert streamed[request] == expected
            assert request.finish_reason == ("stop" if expected[-1] == 0 else "length")
    return requests


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("plain", NATIVE_BATCHING),
        ("speculating", NATIVE_BATCHING),
        ("ahead", NATIVE_BATCHING),
        ("speculating", VLLM),
        ("plain", replace(VLLM, state_block_tokens=PAGE_TOKENS)),
    ],
)
def test_every_step_reads_the_right_tokens_and_no_page_leaks(mode, rule):
    options = mode == "speculating", mode == "ahead", rule
    requests = [request for seed in range(120) for request in run_at_random(seed, *options)]
    assert sum(request.preemptions for request in requests) > 30
    assert sum(request.cached_tokens > 0 for request in requests) > 50
    assert {request.finish_reason for request in requests} == {"stop", "length", "abort"}


def transfer_at_random(seed):
    """One source and one target, both short of pages. Returns how each request went."""
    rng = random.Random(seed)
    source, target = schedulers = [
        Scheduler(
            limits(rng.randint(2, 6), rng.choice([7, 40]), 96, rng.randint(6, 10), depth),
            ahead=depth == 1 and seed % 5 < 3,
        )
        for depth in (seed % 2 + 1, seed % 3 + 1)
    ]
    stages, in_flight = (FakeStage(), FakeStage()), (deque(), deque())
    stem = rng.choices(range(VOCAB), k=48)
    pairs, streamed, reserved, fates = [], [], set(), []

    def issue(end):
        step = schedulers[end].next_step()
        if step:
            in_flight[end].append(step)
            for work in step.work:
                if end == 0 and work.fresh:
                    target.expect(pairs[work.request.id][1])
        return step

    def finish(end):
        step = in_flight[end].popleft()
        outputs = verified(step, stages[end].run(step))
        for request, tokens in schedulers[end].finish_step(step, outputs):
            streamed[request.id] += tokens
            if not schedulers[end].ahead:
                schedulers[end].propose(request, guess(request, rng))
            if request.finish_reason:
                target.abort(request.id)

    def copy(sent, received):
        """Whatever the source has finished, at once, however many steps the target has flying."""
        done = sent.prompt_tokens if sent.hand_off == "leased" else 0
        for at in range(received.cached_tokens, done):
            page, slot = divmod(at, PAGE_TOKENS)
            stages[1].slots[received.pages[page], slot] = stages[0].slots[sent.pages[page], slot]
        return done

    def hand_off(fail):
        reserved.update(target.reservations())
        for sent, received in pairs:
            if not sent.pages:
                continue
            if fail or (received in reserved and copy(sent, received)):
                target.resume(sent.id, streamed[sent.id], kv_arrived=not fail)
                source.abort(sent.id)
                fates.append("failed" if fail else "arrived")
                return True
        return False

    aborted = set()
    for _ in range(400):
        action, end = rng.random(), rng.randrange(2)
        if action < 0.06:
            prompt = stem[: rng.choice([1, 16, 31, 32, 48])] + [1] * rng.choice([0, 5])
            arguments = len(pairs), prompt, rng.randint(1, 43), [0]
            pairs.append((Request(*arguments), Request(*arguments)))
            streamed.append([])
            source.add(pairs[-1][0], hand_off=True)
        elif action < 0.08 and pairs:
            aborted.add(request_id := rng.randrange(len(pairs)))
            source.abort(request_id)
            target.abort(request_id)
        elif action < 0.3:
            hand_off(fail=action < 0.09)
        elif action < 0.7:
            issue(end)
        elif in_flight[end]:
            finish(end)
    while hand_off(fail=False) or issue(0) or issue(1) or any(in_flight):
        for end in (0, 1):
            if in_flight[end]:
                finish(end)

    assert [(s.running, s.waiting, s.kv_tokens_in_use) for s in schedulers] == [(0, 0, 0)] * 2
    for (sent, received), tokens in zip(pairs, streamed, strict=True):
        prompt = sent.tokens[: sent.prompt_tokens]
        expected = continuation(prompt, sent.max_length - len(prompt), stops=[0])
        assert tokens == expected[: len(tokens) if sent.id in aborted else None]
        fates += ["preempted"] * received.preemptions + ["shared"] * (received.cached_tokens > 0)
    return fates


def test_kv_transfers_keep_the_text_and_never_leak_or_deadlock():
    fates = [fate for seed in range(120) for fate in transfer_at_random(seed)]
    assert all(fates.count(fate) > 50 for fate in ("arrived", "failed", "preempted", "shared"))


def test_accepted_drafts_are_not_computed_again():
    scheduler = Scheduler(limits())
    scheduler.add(request := Request(0, range(15), 9))
    scheduler.finish_step(scheduler.next_step(), [[20]])
    scheduler.propose(request, [21, 22, 23])
    step = scheduler.next_step()
    assert step.work == [(request, 15, [20, 21, 22, 23], True, [1], False, 3)]
    scheduler.finish_step(step, [[21, 22, 7]])
    assert scheduler.next_step().work[0][1:3] == (18, [7])


def test_drafting_backs_off_probes_and_returns():
    policy = DraftPolicy(
        Speculation("ngram", 3, 0.8), lambda n, depth: max(1, n * (1 + depth) / 32)
    )
    assert [policy.depth(decodes) for decodes in (8, 16, 64)] == [3, 1, 0]

    scheduler = Scheduler(limits())
    scheduler.add(request := Request(0, [1], 9))
    scheduler.finish_step(scheduler.next_step(), [[2]])
    scheduler.propose(request, [3])
    step = scheduler.next_step()
    for _ in range(100):
        policy.record(step, [[4]])
    assert sum(policy.depth(20) for _ in range(2 * PROBE_EVERY)) == 2
    for _ in range(100):
        policy.record(step, [[3, 4]])
    assert policy.depth(20) == 1


@pytest.mark.parametrize(("salts", "cached"), [((1, 1), 48), ((0, 1), 0), ((None, None), 0)])
def test_only_equal_salts_share_pages(salts, cached):
    scheduler = Scheduler(limits())
    for salt in salts:
        scheduler.add(request := Request(0, range(64), 1, salt=salt))
        scheduler.finish_step(scheduler.next_step(), [[7]])
    assert request.cached_tokens == cached


def test_chunks_of_one_prompt_fly_together():
    scheduler = Scheduler(limits(batch=40, microbatches=4))
    scheduler.add(Request(0, range(100), 5))
    works = [step.work[0] for step in iter(scheduler.next_step, None)]
    assert [(w.start, len(w.tokens), w.sample, w.fresh) for w in works] == [
        (0, 40, False, True),
        (40, 40, False, False),
        (80, 20, True, False),
    ]


def test_decodes_are_spread_over_the_microbatches():
    scheduler = Scheduler(limits(sequences=12, microbatches=3))
    for index in range(12):
        scheduler.add(Request(index, [index], 10))
    assert [len(step.work) for step in drain(scheduler)[:10]] == [12] + [4] * 9


@pytest.mark.parametrize("rule", [VLLM, replace(VLLM, async_scheduling=False)])
def test_vllm_leaves_requests_that_started_together_in_one_step(rule):
    scheduler = Scheduler(limits(sequences=12, microbatches=3), rule)
    for index in range(12):
        scheduler.add(Request(index, [index], 10))
    assert [len(step.work) for step in drain(scheduler)] == [12] * 10


def ids(step):
    return [work.request.id for work in step.work]


def test_under_async_scheduling_an_arrival_waits_for_a_turn_and_misses_the_one_already_formed():
    scheduler = Scheduler(limits(microbatches=3), VLLM)
    scheduler.add(Request(0, [1], 10))
    (first,) = iter(scheduler.next_step, None)
    scheduler.add(Request(1, [2], 10))
    assert not scheduler.next_step()  # the two other turns have passed empty
    scheduler.finish_step(first, [[7]])
    assert [*map(ids, iter(scheduler.next_step, None))] == [[0], [1]]


def test_under_async_scheduling_a_place_is_filled_a_step_after_it_is_freed():
    scheduler = Scheduler(limits(sequences=2), VLLM)
    for index, max_tokens in enumerate([2, 5, 2]):
        scheduler.add(Request(index, [index], max_tokens))
    assert [*map(ids, drain(scheduler))] == [[0, 1], [0, 1], [1], [1, 2], [1, 2]]


def test_vllm_gives_the_oldest_decodes_all_their_drafts_and_the_rest_wait():
    scheduler = Scheduler(limits(batch=6), VLLM)
    for index in range(3):
        scheduler.add(Request(index, [index], 10))
    for request, _ in scheduler.finish_step(scheduler.next_step(), [[7]] * 3):
        scheduler.propose(request, [1, 2, 3])
    assert [(work.request.id, work.drafts) for work in scheduler.next_step().work] == [
        (0, 3),
        (1, 1),
    ]


@pytest.mark.parametrize(
    ("batch", "ends"), [(80, [64, 100]), (32, [32, 64, 96, 100]), (24, [24, 32, 56, 64, 88])]
)
def test_chunks_end_on_the_boundaries_of_state_blocks(batch, ends):
    scheduler = Scheduler(limits(batch=batch), replace(VLLM, state_block_tokens=32))
    scheduler.add(Request(0, range(100), 1))
    chunks = [step.chunks[0] for step in drain(scheduler)]
    assert [chunk.start + len(chunk.tokens) for chunk in chunks][:5] == ends


def test_running_ahead_never_pauses_at_a_page_and_never_passes_the_length():
    scheduler = Scheduler(limits(), ahead=True)
    scheduler.add(Request(0, range(10), 40))
    scheduler.add(Request(1, range(20), 30))
    prompts, first, *rest = drain(scheduler)
    assert (len(prompts.chunks), first.awaited) == (2, ())
    assert [step.tokens for step in rest] == [[~0, ~1]] * 28 + [[~0]] * 10


def test_a_step_with_a_prompt_is_run_past_only_for_one_that_waits():
    scheduler = Scheduler(limits(), ahead=True)
    scheduler.add(Request(0, range(10), 40))
    assert scheduler.next_step() and not scheduler.next_step()
    scheduler.add(Request(1, [7, 8], 30))
    assert [work.tokens for work in scheduler.next_step().work] == [[~0], [7, 8]]


def test_a_repeated_prompt_computes_only_its_last_page():
    scheduler = Scheduler(limits())
    scheduler.add(Request(0, range(64), 1))
    scheduler.finish_step(scheduler.next_step(), [[7]])
    assert scheduler.kv_tokens_in_use == 0
    scheduler.add(again := Request(1, range(64), 1))
    assert scheduler.next_step().work[0].tokens == list(range(48, 64))
    assert again.cached_tokens == 48


def test_a_full_cache_recomputes_little():
    rng = random.Random(0)
    scheduler = Scheduler(limits(sequences=64, pages=48))
    requests = [Request(i, [i] * rng.randint(20, 90), rng.randint(20, 90)) for i in range(80)]
    for request in requests:
        scheduler.add(request)
    computed = sum(len(work.tokens) for step in drain(scheduler) for work in step.work)
    assert scheduler.preemptions > 0
    assert computed < 1.1 * sum(request.max_length for request in requests)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "pages"), [(0, 1, 64), (1, 0, 64), (250, 7, 64), (30, 3, 2)]
)
def test_a_request_that_could_never_finish_is_refused(prompt, max_tokens, pages):
    with pytest.raises(InputError):
        Scheduler(limits(pages=pages)).add(Request(0, range(prompt), max_tokens))


def test_steps_must_finish_in_order():
    scheduler = Scheduler(limits(batch=8, microbatches=2))
    scheduler.add(Request(0, range(32), 1))
    _, second = iter(scheduler.next_step, None)
    with pytest.raises(ValueError, match="oldest"):
        scheduler.finish_step(second, [])


def test_the_cache_evicts_the_tail_of_the_oldest_prefix_first():
    pool, keys, tables = PagePool(4), ([], []), []
    for token, chain in enumerate(keys):
        extend_hashes(chain, [token] * 32, 2)
        tables.append(pool.allocate(2))
        pool.cache(tables[-1], chain)
        pool.release(tables[-1])
    assert pool.allocate(1) == tables[0][1:]
    assert [pool.cached_prefix(chain) for chain in keys] == [tables[0][:1], tables[1]]
