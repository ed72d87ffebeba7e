"""KV in host memory, on the real workers."""

import asyncio
from random import Random
from threading import Event

import pytest
import torch
from checkpoints import greedy
from deployments import (
    ONE_CARD,
    UNEVEN,
    ask,
    complete,
    holds_nothing,
    offloading,
    plan_for,
    prompts,
    serving,
    speculating,
    split,
    stored,
    until,
)

from mixfleet.common.errors import InputError
from mixfleet.executor.control import supervisor
from mixfleet.executor.engines.native import worker_group
from mixfleet.executor.engines.native.messages import Copy
from mixfleet.executor.engines.native.worker import host_copies
from mixfleet.executor.engines.native.worker.host_copies import HostPool
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.planner.cost.offload import HostCopyCost
from mixfleet.planner.plan.placement import PAGE_TOKENS
from mixfleet.planner.simulator.arrivals import TraceReplay
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS

SMALL = {"kv_tokens": 192, "max_context": 192}
INT8_KV = [(4, [1], "fp32", {"kv": "int8"})]


@pytest.fixture(autouse=True)
def loading_always_pays(monkeypatch):
    """The cost model would rather compute so tiny a model again."""
    monkeypatch.setattr(HostCopyCost, "beats_computing", lambda *_: True)


def loaded(backend):
    return sum(status.host_hit_tokens for status in backend.status())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_pages_come_back_bit_for_bit_wherever_they_are_put(dtype, monkeypatch):
    monkeypatch.setattr(host_copies, "PARCEL_BYTES", 5000)
    cached = torch.randn(3, 10, PAGE_TOKENS * 16).to(dtype).view(torch.uint8).transpose(0, 1)
    pool, before = HostPool(cached, host_pages=8), cached.clone()

    pool.copy(Copy(0, "store", "pages", [7, 0, 3, 9, 4], [2, 7, 0, 1, 5]))
    pool.copy(Copy(1, "load", "pages", [1, 2, 5, 6, 8], [5, 1, 0, 7, 2]))
    assert torch.equal(cached[[1, 2, 5, 6, 8]], before[[4, 9, 3, 0, 7]])
    assert torch.equal(cached[[0, 3, 4, 7, 9]], before[[0, 3, 4, 7, 9]])


@pytest.mark.parametrize(
    "kind", ["one card", "uneven", "latent", "ahead", "drafts", "draft model", "split"]
)
def test_sessions_that_overflow_the_cards_give_transformers_tokens(tiny, kind, monkeypatch):
    model, reference = tiny("glm4_moe_lite" if kind == "latent" else "llama")
    layouts = {"uneven": [UNEVEN], "split": [UNEVEN, ONE_CARD]}.get(kind, [ONE_CARD])
    plan = plan_for(model, *layouts, **SMALL)
    if kind == "split":
        plan = split(plan)
    elif kind.startswith("draft"):
        plan = speculating(plan, model if kind == "draft model" else None)
    elif kind == "ahead":
        monkeypatch.setattr(worker_group, "runs_ahead", lambda *_: True)

    async def converse(backend, text, seed):
        for new in prompts(24, 24, 24, seed=seed):
            answer, _ = await ask(backend, text := text + new)
            assert answer == greedy(reference, text, 6)
            text = text + answer
            await stored(backend)

    async def session(backend):
        firsts = enumerate(prompts(*[40] * 6))
        await asyncio.gather(*(converse(backend, text, 1 + seed) for seed, text in firsts))
        await until(lambda: holds_nothing(backend))
        return loaded(backend)

    assert serving(offloading(plan), session) > 0


def test_an_evicted_prefix_comes_back_with_its_scales_and_only_to_its_tenant(tiny):
    first, *others = prompts(130, 130, 130)

    async def session(backend):
        answer, _ = await ask(backend, first, salt="alice")
        await stored(backend)
        await complete(backend, others, 2)
        assert (await ask(backend, first, salt="bob"))[1] == loaded(backend) == 0
        assert await ask(backend, first, salt="alice") == (answer, 128)
        assert loaded(backend) == 128

    serving(offloading(plan_for(tiny()[0], INT8_KV, **SMALL)), session)


def test_steps_go_on_while_a_load_is_stuck(tiny, monkeypatch):
    (model, reference), (first, second, short) = tiny(), prompts(100, 180, 20)
    loading, may_load, copy = Event(), Event(), HostPool.copy

    def held_up(pool, order):
        if order.direction == "load":
            loading.set()
            may_load.wait()
        copy(pool, order)

    monkeypatch.setattr(HostPool, "copy", held_up)

    async def session(backend):
        for prompt in (first, second):
            await ask(backend, prompt)
            await stored(backend)
        again = asyncio.create_task(ask(backend, first))
        await until(loading.is_set)
        assert (await ask(backend, short))[0] == greedy(reference, short, 6)
        assert not again.done()
        may_load.set()
        assert await again == (greedy(reference, first, 6), 96)

    serving(offloading(plan_for(model, ONE_CARD, **SMALL)), session)


def test_a_copy_that_fails_restarts_the_replica_and_loses_no_request(tiny, monkeypatch):
    (model, reference), (prompt,) = tiny(), prompts(100)
    faults, copy = iter([RuntimeError("the bus fell off")]), HostPool.copy

    def failing_once(pool, order):
        if fault := next(faults, None):
            raise fault
        copy(pool, order)

    monkeypatch.setattr(HostPool, "copy", failing_once)
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)

    async def session(backend):
        answer, _ = await ask(backend, prompt)
        await until(lambda: backend.status()[0].restarts)
        return answer

    plan = offloading(plan_for(model, ONE_CARD, **SMALL))
    assert serving(plan, session) == greedy(reference, prompt, 6)


def test_more_host_memory_than_is_free_is_refused_before_loading(tiny):
    plan = offloading(plan_for(tiny()[0], ONE_CARD), tokens=2**44)
    with pytest.raises(InputError, match=r"of KV in this host's memory.*Lower 'kv_offload'"):
        serving(plan, None)


@pytest.mark.slow
@pytest.mark.parametrize("host_tokens", [0, 4096])
def test_real_processes_hit_as_often_as_the_simulator_says(tiny, host_tokens):
    (model, reference), rng = tiny(), Random(0)
    sessions = [rng.randrange(10) for _ in range(36)]
    texts = prompts(*[BLOCK_TOKENS] * 10)
    sent = [texts[n] + prompts(30, seed=100 + at)[0] for at, n in enumerate(sessions)]
    plan = plan_for(model, [(1, [1]), (3, [1])], kv_tokens=1792, max_batch_tokens=256)
    plan = offloading(plan, host_tokens) if host_tokens else plan

    async def session(backend):
        answers = []
        for prompt in sent:
            answers.append(await ask(backend, prompt, 3))
            await stored(backend)
        return answers

    answers, cached = zip(*serving(plan, session, LocalLauncher()), strict=True)
    assert list(answers) == [greedy(reference, prompt, 3) for prompt in sent]
    rows = [TraceRequest(len(sent[0]), 3, 100.0 * at, (n,)) for at, n in enumerate(sessions)]
    replay = TraceReplay(Trace("sessions", tuple(rows), timed=True))
    simulated = simulate_sample(FleetSample.of(plan), replay, 0, plan.targets)
    assert sum(cached) / sum(map(len, sent)) == pytest.approx(simulated.prefix_hit_rate, abs=0.05)
    assert (simulated.host_hit_rate > 0.2) == bool(host_tokens)
