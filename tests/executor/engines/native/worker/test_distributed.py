"""Links between ranks: their backend, their failures, and the threads that use them."""

import asyncio
import threading
from itertools import count

import pytest
import torch
from checkpoints import greedy
from deployments import complete, plan_for, prompts, serving, split, until

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.engines.native.kv_transfer import connector
from mixfleet.executor.engines.native.worker import distributed, model_runner
from mixfleet.executor.engines.native.worker.distributed import CommGroup
from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
from mixfleet.executor.model import devices
from mixfleet.executor.model.kv_cache import KvCache

THREE_STAGES = [(1, [1]), (1, [1]), (2, [1])]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["has carried nothing in", "corrupts", "does not work: reset"])
def test_a_broken_link_is_named_before_any_weight_is_read(tiny, monkeypatch, trouble):
    works, begin, over = CommGroup.works, CommGroup.__init__, threading.Event()

    def remember(link, store, cards, assignment):
        begin(link, store, cards, assignment)
        link.broken = list(cards) == ["box/1", "box/2"]

    def badly(link, values):
        if not link.broken:
            return works(link, values)
        if "reset" in trouble:
            raise RuntimeError("reset")
        if "nothing" in trouble:
            over.wait()
        return False

    def hurried(store, members, *more):
        if "nothing" in trouble and list(members) == ["box/1", "box/2"]:
            monkeypatch.setattr(distributed, "LINK_DEADLINE_S", 0.5)  # the other links are done
        return tested(store, members, *more)

    tested, loaded = distributed._tested, []
    monkeypatch.setattr(CommGroup, "__init__", remember)
    monkeypatch.setattr(CommGroup, "works", badly)
    monkeypatch.setattr(distributed, "_tested", hurried)
    load = ModelRunner._loader
    monkeypatch.setattr(
        ModelRunner, "_loader", lambda r, f, s: loaded.append(s.id) or load(r, f, s)
    )
    try:
        with pytest.raises(MixfleetError, match=f"link between box/1, box/2 {trouble}"):
            serving(plan_for(tiny()[0], THREE_STAGES), None)
    finally:
        over.set()
    assert set(loaded) <= {"box/0"}


def test_a_steps_input_crosses_while_the_step_before_it_runs(tiny, monkeypatch):
    """The last stage holds its first step until the second's send is over."""
    (model, reference), asked = tiny(), prompts(24, 24)
    send, sample, sends, crossed = CommGroup.send, ModelRunner._sample, count(1), threading.Event()

    def watched(link, tensor, rank):
        send(link, tensor, rank)
        if tensor.numel() > 1 and next(sends) == 2:
            work, _ = link._sends.pop()
            work.wait()  # gloo ends a send only once the receiver has asked for it
            crossed.set()

    def held(runner, *arguments):
        assert crossed.wait(60)
        return sample(runner, *arguments)

    async def session(backend):
        return await asyncio.wait_for(complete(backend, asked, 4), 50)

    monkeypatch.setattr(CommGroup, "send", watched)
    monkeypatch.setattr(ModelRunner, "_sample", held)
    answers = serving(plan_for(model, [(2, [1]), (2, [1])]), session)
    assert answers == [greedy(reference, prompt, 4) for prompt in asked]


def test_cards_with_different_collective_libraries_talk_by_gloo(tiny, monkeypatch):
    (model, reference), asked, libraries = tiny(), prompts(9), iter(["nccl", "rccl"])
    monkeypatch.setattr(distributed, "collective_library", lambda _: next(libraries))
    answers = serving(plan_for(model, [(4, [1, 1])]), lambda backend: complete(backend, asked, 4))
    assert answers == [greedy(reference, asked[0], 4)]


@pytest.mark.parametrize(
    ("device", "hip", "library"),
    [("cuda", None, "nccl"), ("cuda", "7.0", "rccl"), ("xpu", None, "gloo"), ("cpu", None, "gloo")],
)
def test_a_cards_collective_library(monkeypatch, device, hip, library):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert devices.collective_library(torch.device(device)) == library


def test_every_thread_that_uses_a_card_claims_it(tiny, monkeypatch):
    """A thread that had not would open the host's first card, which is another worker's."""
    thread, claimed, claim = threading.local(), set(), devices.claim

    def noted(name):
        thread.claimed = True
        return claim(name)

    def watch(owner, name):
        def watched(*arguments, **options):
            result = method(*arguments, **options)
            claimed.add((name, hasattr(thread, "claimed")))
            return result

        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    async def session(backend):
        await complete(backend, prompts(20), 3)
        await until(lambda: any(name == "read_s" for name, _ in list(claimed)))

    for module in (devices, connector, model_runner):
        monkeypatch.setattr(module, "claim", noted)
    users = {
        "expect": CommGroup,
        "read": KvCache,
        "write": KvCache,
        "read_s": model_runner.Stopwatch,
    }
    for name, owner in users.items():
        watch(owner, name)
    serving(split(plan_for(tiny()[0], [(2, [1]), (2, [1])], [(4, [1])])), session)
    assert claimed == {(name, True) for name in users}


@pytest.mark.slow
def test_a_link_that_spoils_only_large_messages_is_named(tiny, monkeypatch):
    receive = CommGroup.receive

    def cut_short(link, *arguments):
        received = receive(link, *arguments).clone()
        received[375:] = 0  # all but the first 1,500 bytes
        return received

    monkeypatch.setattr(CommGroup, "receive", cut_short)
    with pytest.raises(MixfleetError, match="link between box/0, box/1 corrupts"):
        serving(plan_for(tiny()[0], [(2, [1]), (2, [1])]), lambda _: asyncio.sleep(0))
