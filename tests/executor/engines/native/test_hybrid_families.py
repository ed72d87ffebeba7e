"""Families with windows, indexers or recurrent state give transformers' tokens, in every mode."""

import asyncio

import pytest
from checkpoints import greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    UNEVEN,
    ThreadLauncher,
    ask,
    complete,
    holds_nothing,
    offloading,
    plan_for,
    prompts,
    rest_of,
    serving,
    speculating,
    split,
    stored,
    until,
)

from mixfleet.executor.control import supervisor
from mixfleet.executor.engines.native import worker_group
from mixfleet.executor.model.kv_cache import RankCache
from mixfleet.executor.types import Generation
from mixfleet.planner.cost.offload import HostCopyCost
from mixfleet.planner.plan.placement import MTP
from mixfleet.planner.scheduling import side_pools
from mixfleet.planner.scheduling.drafting import DraftPolicy

pytestmark = pytest.mark.slow

SPARSE = ["deepseek_v32", "glm_moe_dsa"]
RECURRENT = ["glm5_next", "qwen3_next", "qwen3_5", "qwen3_5_moe"]
WINDOWED = ["mistral", "qwen2-window"]
FEW_WORDS = {"vocab_size": 7}  # so that random drafts are often right
TIGHT = {"kv_tokens": 208, "max_context": 208, "max_sequences": 3}
OTHER_CUTS = [(3, [1, 5]), (1, [1])]  # its first rank is too small for a key head


@pytest.fixture(autouse=True)
def every_feature_pays(monkeypatch):
    monkeypatch.setattr(HostCopyCost, "beats_computing", lambda *_: True)
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: 3)
    monkeypatch.setattr(side_pools, "ANSWER_SNAPSHOT_TOKENS", 16)
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)


def total(backend, counter):
    return sum(getattr(status, counter) for status in backend.status())


def few_words(*lengths, seed=0):
    return [[token % 7 for token in prompt] for prompt in prompts(*lengths, seed=seed)]


@pytest.mark.parametrize("variant", SPARSE + RECURRENT + WINDOWED)
def test_chunks_preemption_and_prefixes_on_an_uneven_pipeline(tiny, variant, monkeypatch):
    (model, reference), held, allocate = tiny(variant), [], RankCache.allocate
    asked = prompts(61, 5, 45)
    monkeypatch.setattr(RankCache, "allocate", lambda *a: held.append(allocate(*a)) or held[-1])

    async def session(backend):
        expected = [greedy(reference, prompt, 40) for prompt in asked]
        assert await complete(backend, asked, 40) == expected
        assert total(backend, "preemptions") and holds_nothing(backend)
        text = asked[2] + expected[2] + asked[1]
        answer, cached = await ask(backend, text)
        assert answer == greedy(reference, text, 6) and cached == 80

    serving(plan := plan_for(model, UNEVEN, **TIGHT), session)
    planned = [rank.memory.kv_bytes for rank in plan.replicas[0].ranks]
    assert sorted(cache.nbytes for cache in held) == sorted(planned)


@pytest.mark.parametrize("variant", ["glm_moe_dsa", "glm5_next", "qwen3_next", "mistral"])
def test_sessions_come_back_from_host_memory_while_steps_run_ahead(tiny, variant, monkeypatch):
    model, reference = tiny(variant)
    monkeypatch.setattr(worker_group, "runs_ahead", lambda *_: True)

    async def session(backend):
        texts = prompts(*[50] * 7)
        for turn in range(2):
            for text in texts:
                answer, cached = await ask(backend, text, 18)
                assert answer == greedy(reference, text, 18) and cached == 64 * turn
                text += answer + text[:5]
                await stored(backend)
        assert total(backend, "host_hit_tokens") > 200

    serving(offloading(plan_for(model, ONE_CARD, **TIGHT)), session)


@pytest.mark.parametrize("variant", ["glm5_next", "qwen3_5"])
def test_a_model_with_state_drafts_for_itself_without_a_miss(tiny, variant):
    (model, reference), asked = tiny(variant), prompts(9, 14)

    async def session(backend):
        assert await complete(backend, asked, 37) == [greedy(reference, p, 37) for p in asked]
        assert total(backend, "accepted_tokens") == total(backend, "drafted_tokens") > 40

    serving(speculating(plan_for(model, ONE_CARD), model), session)


@pytest.mark.parametrize("variant", ["glm_moe_dsa", "glm5_next", "qwen3_5_moe"])
def test_small_formats_give_the_same_text_through_a_transfer(tiny, variant):
    """Exact, since int8 rounds each output and each cached vector alike however they are cut."""
    model, _ = tiny(variant)
    layout, asked = [(4, [1], "fp32", {"weights": "int8", "kv": "int8"})], prompts(50, 7)
    expected = serving(plan_for(model, layout), lambda backend: complete(backend, asked, 12))
    piped = [(1, *layout[0][1:]), (3, *layout[0][1:])]

    async def session(backend):
        assert await complete(backend, asked, 12) == expected
        assert total(backend, "hand_offs") == len(asked)

    serving(split(plan_for(model, piped, layout)), session)


@pytest.mark.parametrize("variant", [*SPARSE, *RECURRENT, "qwen2-window"])
def test_all_at_once(tiny, with_mtp, variant):
    """Unlike layouts at both ends of a transfer, host memory, drafts, preemption and a fault."""
    has_head, launcher = variant not in WINDOWED, ThreadLauncher()
    model, reference, *_ = (with_mtp if has_head else tiny)(variant, **FEW_WORDS)
    shared, *endings = few_words(40, 30, 3, 17, 22, 9, 12)
    asked = [shared + ending for ending in endings]

    async def session(backend):
        streams = [backend.generate(Generation(prompt, 45, GREEDY)) for prompt in asked]
        tasks = [asyncio.create_task(rest_of(stream)) for stream in streams]
        await until(lambda: any(task.done() for task in tasks))
        counts = [total(backend, name) for name in ("hand_offs", "accepted_tokens", "preemptions")]
        assert all(counts) and not total(backend, "hand_off_failures")
        decoder = backend.status()[1].workers[0].pid
        next(w for w in launcher._workers if w._process.pid == decoder)._process.kill()
        assert await asyncio.gather(*tasks) == [greedy(reference, p, 45) for p in asked]
        assert holds_nothing(backend)

    plan = offloading(split(plan_for(model, OTHER_CUTS, [(1, [1]), (3, [2, 1])], **TIGHT)))
    serving(speculating(plan, MTP if has_head else None), session, launcher)
