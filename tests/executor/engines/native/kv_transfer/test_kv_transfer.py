"""Prefill on one replica and decode on another, and all that can go wrong in between."""

import asyncio
import sys
import threading
from threading import Event

import pytest
import torch
from checkpoints import VOCAB, build_checkpoint, greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    PATIENCE_S,
    UNEVEN,
    ThreadLauncher,
    complete,
    holds_nothing,
    plan_for,
    prompts,
    rest_of,
    serving,
    split,
    until,
)

from mixfleet.executor.engines.native.kv_transfer import connector, coordinator, parcels
from mixfleet.executor.engines.native.kv_transfer.transport import TcpTransport
from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.types import Generation, GenerationError, SamplingParams
from mixfleet.planner.models.sources import load_model

pytestmark = pytest.mark.slow

OTHER_CUTS = [(2, [1, 1, 1, 1]), (2, [1])]


class Gate:
    """Holds the calls of a method that `applies` picks, until it is opened."""

    def __init__(self, monkeypatch, owner, name, applies=lambda *_: True):
        self.reached, self.opened = Event(), Event()
        method = getattr(owner, name)

        def gated(*arguments):
            if applies(*arguments):
                self.reached.set()
                self.opened.wait(PATIENCE_S)
            return method(*arguments)

        monkeypatch.setattr(owner, name, gated)


def late_in_a_prompt(runner, step):
    return any(chunk.start >= 48 and len(chunk.tokens) > 1 for chunk in step.chunks)


def outcomes(backend):
    status = backend.status()[0]
    return status.hand_offs, status.hand_off_failures


@pytest.mark.parametrize(
    ("variant", "layouts"),
    [
        ("llama", (UNEVEN, OTHER_CUTS)),
        ("qwen2-window", (OTHER_CUTS, UNEVEN)),
        ("llama-longrope", (ONE_CARD, [(3, [1, 1]), (1, [1])])),
        ("deepseek_v3", ([(1, [1]), (3, [1, 1])], [(2, [1, 1]), (2, [1])])),
    ],
)
def test_greedy_tokens_across_unlike_layouts(tiny, monkeypatch, variant, layouts):
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 2500)
    model, reference = tiny(variant)
    asked = prompts(1, 16, 27, 70)

    async def session(backend):
        assert await complete(backend, asked, 8) == [greedy(reference, p, 8) for p in asked]
        assert outcomes(backend) == (4, 0)
        assert backend.status()[0].hand_off_s > 0
        assert holds_nothing(backend)

    serving(split(plan_for(model, *layouts)), session)


@pytest.mark.parametrize(
    ("source", "target"), [("fp32", "int8"), ("fp8", "fp32"), ("int8", "fp8"), ("bf16", "fp16")]
)
def test_kv_changes_format_on_the_way(tiny, monkeypatch, source, target):
    """Each entry, as read at one end and as held at the other, is equal but for rounding."""
    read, write, sent, held = KvCache.read, KvCache.write, {}, {}

    def note_read(cache, layer, kv_heads, slots):
        entries = sent[layer, kv_heads] = read(cache, layer, kv_heads, slots)
        return entries

    def note_write(cache, layer, kv_heads, slots, entries):
        write(cache, layer, kv_heads, slots, entries)
        held[layer, kv_heads] = read(cache, layer, kv_heads, slots)

    monkeypatch.setattr(KvCache, "read", note_read)
    monkeypatch.setattr(KvCache, "write", note_write)
    prefill = [(1, [1], "fp32", {"kv": source}), (3, [1], "fp32", {"kv": source})]
    plan = split(plan_for(tiny()[0], prefill, [(4, [1, 1], "fp32", {"kv": target})]))

    async def session(backend):
        await complete(backend, prompts(20), 3)
        assert outcomes(backend) == (1, 0)

    serving(plan, session)
    assert len(held) == 2 * 2  # a parcel from each stage to each rank
    for key, entries in held.items():
        assert (entries - sent[key]).norm() < (0.04 if target == "fp8" else 0.01) * entries.norm()


def test_seeded_text_is_the_same_under_pressure_for_pages(tiny):
    model, _ = tiny()
    asked, sampling = prompts(20, 9, 31, 14, 40, 33, 16, 50), SamplingParams(1.5, 0.95, seed=7)

    async def session(backend):
        answers = await complete(backend, asked, 40, sampling)
        assert holds_nothing(backend)
        return answers, backend.status()

    expected, _ = serving(plan_for(model, ONE_CARD), session)
    tight = plan_for(model, *[ONE_CARD] * 4, kv_tokens=128, max_context=128)
    answers, statuses = serving(split(tight, prefillers=2), session)
    assert answers == expected
    assert sum(status.hand_offs for status in statuses) == len(asked)
    assert all(status.steps for status in statuses)
    assert any(status.preemptions for status in statuses)


def test_kv_leaves_during_the_prefill_and_a_cached_prefix_is_not_sent_again(tiny, monkeypatch):
    model, reference = tiny()
    shared, *endings = prompts(70, 5, 9)
    gate, written, write = (
        Gate(monkeypatch, ModelRunner, "run", late_in_a_prompt),
        [],
        KvCache.write,
    )

    def count(cache, layers, kv_heads, slots, entries):
        write(cache, layers, kv_heads, slots, entries)
        written.extend(slots.tolist())

    async def session(backend):
        first = asyncio.create_task(complete(backend, [shared + endings[0]], 4))
        await until(lambda: len(written) == 48)
        gate.opened.set()
        await first
        outputs = [t async for t in backend.generate(Generation(shared + endings[1], 4, GREEDY))]
        assert [id for t in outputs for id in t.ids] == greedy(reference, shared + endings[1], 4)
        assert [tokens.cached_tokens for tokens in outputs] == [64] * 4
        assert len(written) == 75 + 79 - 64

    monkeypatch.setattr(KvCache, "write", count)
    serving(split(plan_for(model, ONE_CARD, ONE_CARD)), session)


def test_steps_go_on_while_a_transfer_waits_for_its_card(tiny, monkeypatch):
    """A card's events are mocked. The receiver's second wait lasts for twenty decode steps."""
    (model, reference), waits, released = tiny(), [], Event()
    (short, long), streams = prompts(5, 600), set()

    class CardEvent:
        def wait(self):
            pass

        def synchronize(self):
            assert threading.current_thread() in streams  # so it waits for no step
            waits.append(receives := sys._getframe(1).f_code.co_name == "_store")
            if receives and len(waits) > 2:
                assert released.wait(PATIENCE_S)

    async def session(backend):
        decoding = backend.generate(Generation(short, 1000, GREEDY))
        await anext(decoding)
        await until(lambda: outcomes(backend) == (1, 0))
        arriving = asyncio.create_task(complete(backend, [long], 3))
        await until(lambda: sum(waits) == 2)
        steps = backend.status()[1].steps
        await until(lambda: backend.status()[1].steps > steps + 20)
        assert not arriving.done()
        released.set()
        assert await arriving == [greedy(reference, long, 3)]
        await decoding.aclose()

    monkeypatch.setattr(connector, "mark", lambda device: CardEvent())
    monkeypatch.setattr(
        connector, "use_side_stream", lambda _: streams.add(threading.current_thread())
    )
    serving(split(plan_for(model, ONE_CARD, ONE_CARD, max_batch_tokens=1024)), session)
    assert len(waits) == 2 * 2  # at each end, one for each prompt: not for each layer


def test_a_request_that_ends_with_its_first_token_is_not_decoded(tmp_path):
    reference, poison = build_checkpoint(tmp_path), VOCAB - 1
    reference.model.embed_tokens.weight.data[poison] = torch.inf
    reference.save_pretrained(tmp_path)
    prompt = list(range(40))
    first = greedy(reference, prompt, 1)

    async def session(backend):
        assert await complete(backend, [prompt], 1) == [first]
        stopped = Generation(prompt, 9, GREEDY, frozenset(first))
        assert await rest_of(backend.generate(stopped)) == first
        with pytest.raises(GenerationError, match="not finite"):
            await complete(backend, [[*prompt, poison]], 5)
        assert holds_nothing(backend)
        assert backend.status()[1].steps == 0
        assert await complete(backend, [prompt], 5) == [greedy(reference, prompt, 5)]

    serving(split(plan_for(load_model(str(tmp_path)), ONE_CARD, ONE_CARD)), session)


@pytest.mark.parametrize("fault", ["sending", "storing", "silence"])
def test_a_failed_hand_off_is_recomputed(tiny, monkeypatch, fault):
    model, reference = tiny()
    asked = prompts(10, 70)
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 2500)  # so that it fails midway
    owner, name = (KvCache, "write") if fault == "storing" else (TcpTransport, "send")
    method, calls = getattr(owner, name), iter(range(10**6))

    def faulty(*arguments):
        if next(calls) < 2:
            method(*arguments)
        elif fault != "silence":
            raise ConnectionResetError

    async def session(backend):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, faulty)
            patch.setattr(coordinator, "LEASE_S", 0.1 if fault == "silence" else PATIENCE_S)
            assert await complete(backend, asked, 6) == [greedy(reference, p, 6) for p in asked]
        assert outcomes(backend) == (0, 2)
        cause = {"sending": "cannot send", "storing": "cannot store", "silence": "did not arrive"}
        assert cause[fault] in backend.status()[0].hand_off_error
        assert holds_nothing(backend)
        again = asked[1] + asked[0]  # which finds the recomputed pages in the cache
        assert await complete(backend, [again], 6) == [greedy(reference, again, 6)]
        assert outcomes(backend) == (1, 2)

    serving(split(plan_for(model, ONE_CARD, [(2, [1]), (2, [1])])), session)


@pytest.mark.parametrize("moment", ["prefill", "transfer"])
@pytest.mark.parametrize("victim", [0, 1], ids=["prefill replica", "decode replica"])
def test_a_replica_dies_and_no_request_is_lost(tiny, monkeypatch, victim, moment):
    model, reference = tiny()
    asked, launcher = prompts(70, 30, 20), ThreadLauncher()
    expected = [greedy(reference, prompt, 6) for prompt in asked]
    if moment == "prefill":
        gate = Gate(monkeypatch, ModelRunner, "run", late_in_a_prompt)
    else:
        gate = Gate(monkeypatch, TcpTransport, "send")

    async def session(backend):
        streams = [backend.generate(Generation(prompt, 6, GREEDY)) for prompt in asked]
        starts = [[] for _ in asked]
        if moment == "transfer":
            starts = [tokens.ids for tokens in await asyncio.gather(*map(anext, streams))]
        rests = asyncio.gather(*map(rest_of, streams))
        await until(gate.reached.is_set)
        launcher._workers[victim]._process.kill()
        if (victim, moment) == (0, "prefill"):
            gate.opened.set()  # a thread cannot die until it is let go
        await until(lambda: backend.status()[victim].state == "failed")
        gate.opened.set()
        assert [start + rest for start, rest in zip(starts, await rests, strict=True)] == expected
        assert outcomes(backend) == (0, 3)
        assert await complete(backend, asked, 6) == expected  # the survivor runs both phases
        assert holds_nothing(backend)

    serving(split(plan_for(model, ONE_CARD, ONE_CARD)), session, launcher)


def test_a_request_for_one_token_outlives_its_prefill_replica(tiny, monkeypatch):
    (model, reference), asked, launcher = tiny(), prompts(70), ThreadLauncher()
    gate = Gate(monkeypatch, ModelRunner, "run", late_in_a_prompt)

    async def session(backend):
        answers = asyncio.create_task(complete(backend, asked, 1))
        await until(gate.reached.is_set)
        assert backend.status()[1].running == 0  # it has nothing to hand off
        launcher._workers[0]._process.kill()
        gate.opened.set()
        assert await answers == [greedy(reference, asked[0], 1)]

    serving(split(plan_for(model, ONE_CARD, ONE_CARD)), session, launcher)


def test_leaving_ends_a_request_that_is_being_handed_off(tiny, monkeypatch):
    gate = Gate(monkeypatch, TcpTransport, "send")

    async def session(backend):
        stream = backend.generate(Generation([1, 2], 9, GREEDY))
        await anext(stream)
        await backend.__aexit__()
        gate.opened.set()
        with pytest.raises(GenerationError, match="shut down"):
            await rest_of(stream)

    serving(split(plan_for(tiny()[0], ONE_CARD, ONE_CARD)), session)


def test_kv_that_comes_after_an_abort_does_not_touch_the_next_owner(tiny, monkeypatch):
    model, reference = tiny()
    given_up, later = prompts(20, 20)
    receive, held = connector.KvConnector._receive, []

    def hold_the_first_request(*parcel):
        receive(*parcel) if held else held.append(parcel)

    async def session(backend):
        stream = backend.generate(Generation(given_up, 9, GREEDY))
        await anext(stream)
        await until(lambda: held)
        await stream.aclose()
        stream = backend.generate(Generation(later, 11, GREEDY))
        start = [*(await anext(stream)).ids, *(await anext(stream)).ids]
        for parcel in held:
            receive(*parcel)
        assert start + await rest_of(stream) == greedy(reference, later, 11)

    monkeypatch.setattr(connector.KvConnector, "_receive", hold_the_first_request)
    serving(split(plan_for(model, ONE_CARD, ONE_CARD)), session)


def test_giving_up_at_any_point_frees_both_ends(tiny):
    model, reference = tiny()
    (bystander,) = prompts(30)
    expected = greedy(reference, bystander, 4)

    def progress(backend):
        return [(s.steps, s.running, s.waiting, s.hand_offs) for s in backend.status()]

    async def session(backend):
        seen = set()
        for changes in range(9):
            (prompt,) = prompts(60, seed=changes + 1)
            task = asyncio.create_task(complete(backend, [prompt], 900))
            for _ in range(changes):
                before = progress(backend)
                while progress(backend) == before:
                    await asyncio.sleep(0)
            seen.add(tuple(status.running for status in backend.status()))
            task.cancel()
            await asyncio.wait([task])
            assert holds_nothing(backend)
            assert await complete(backend, [bystander], 4) == [expected]
        assert seen >= {(0, 0), (1, 1), (0, 1)}
        assert outcomes(backend)[1] == 0

    serving(split(plan_for(model, ONE_CARD, ONE_CARD)), session)
