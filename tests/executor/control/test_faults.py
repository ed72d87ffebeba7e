"""Replicas that die, slow down or are replaced, with workers on threads."""

import asyncio
import logging
import re
from dataclasses import replace
from itertools import count

import pytest
from checkpoints import VOCAB, greedy
from deployments import (
    CPU,
    GREEDY,
    ONE_CARD,
    ThreadLauncher,
    complete,
    holds_nothing,
    plan_for,
    prompts,
    rest_of,
    run,
    serving,
    speculating,
    split,
    until,
)
from vllm_plans import joint_plan

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor import deployment
from mixfleet.executor.control import dispatcher, replica_set, running_plan, stragglers, supervisor
from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
from mixfleet.executor.joint_deployment import JointDeployment, move_together
from mixfleet.executor.types import Generation, GenerationError, SamplingParams, UnavailableError
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner import entry
from mixfleet.planner.plan.verify import faults

pytestmark = pytest.mark.slow

TWO_STAGES = [(2, [1]), (2, [1])]
POISON = VOCAB - 1


class Hosts(ThreadLauncher):
    """A launcher whose hosts can go and come back."""

    def __init__(self):
        super().__init__()
        self.gone, self.broken, self._by_card = set(), set(), {}

    def kill(self, *cards):
        for card in cards:
            self._by_card[card]._process.kill()

    async def alive_hosts(self, fleet):
        return set(fleet.hosts_by_name) - self.gone

    async def start(self, card):
        if card in self.broken or card.partition("/")[0] in self.gone:
            raise MixfleetError(f"{card} does not answer.")
        self._by_card[card] = await super().start(card)
        return self._by_card[card]


@pytest.fixture(autouse=True)
def no_long_pauses(monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)
    for module in (deployment, running_plan):
        monkeypatch.setattr(module, "TICK_S", 0.05)


def states(backend):
    return [status.state for status in backend.status()]


def pids(backend):
    return {w.card: w.pid for status in backend.status() for w in status.workers}


async def begun(backend, asked, tokens, sampling=GREEDY):
    """Streams that have each had three steps' tokens. Gives the task that finishes them."""
    streams = [backend.generate(Generation(prompt, tokens, sampling)) for prompt in asked]

    async def start(stream):
        return [token for _ in range(3) for token in (await anext(stream)).ids]

    async def finish():
        rests = await asyncio.gather(*map(rest_of, streams))
        return [first + rest for first, rest in zip(starts, rests, strict=True)]

    starts = await asyncio.gather(*map(start, streams))
    return asyncio.create_task(finish())


@pytest.mark.parametrize(
    ("variant", "arrange"),
    [
        ("llama", lambda model: plan_for(model, TWO_STAGES, ONE_CARD)),
        ("llama", lambda model: plan_for(model, ONE_CARD)),
        ("llama", lambda model: speculating(plan_for(model, ONE_CARD), model)),
        ("llama-longrope", lambda model: split(plan_for(model, ONE_CARD, ONE_CARD, ONE_CARD))),
    ],
    ids=["another replica", "the only replica", "speculating", "split phases"],
)
def test_seeded_text_goes_on_after_a_death(tiny, variant, arrange):
    asked, sampling, hosts = prompts(20, 9, 31), SamplingParams(1.5, 0.95, seed=7), Hosts()

    async def session(backend):
        expected = await complete(backend, asked, 100, sampling)
        answers = await begun(backend, asked, 100, sampling)
        victim = max(reversed(backend.status()), key=lambda status: status.running)
        assert victim.running
        hosts.kill(victim.workers[0].card)
        assert await answers == expected
        assert holds_nothing(backend)
        await until(lambda: sum(status.restarts for status in backend.status()) == 1)
        await until(lambda: set(states(backend)) == {"ready"})
        after = next(status for status in backend.status() if status.name == victim.name)
        assert after.steps >= victim.steps and after.error is None

    serving(arrange(tiny(variant)[0]), session, hosts)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_request_that_kills_replicas_fails_and_its_neighbours_do_not(tiny, monkeypatch, phase):
    model, reference = tiny()
    run, marked = ModelRunner.run, set()

    def poisoned(runner, step):
        for chunk in step.chunks:
            if chunk.tokens[:2] == [POISON] * 2:
                marked.add((runner, chunk.request))
            if (runner, chunk.request) in marked and (phase == "prefill" or chunk.start):
                raise RuntimeError("an illegal memory access")
        return run(runner, step)

    monkeypatch.setattr(ModelRunner, "run", poisoned)
    innocent = prompts(3, 4, 5)

    async def session(backend):
        culprit = asyncio.create_task(complete(backend, [[POISON] * 2], 20))
        assert await complete(backend, innocent, 20) == [greedy(reference, p, 20) for p in innocent]
        with pytest.raises(GenerationError, match=r"3 replicas failed.*illegal memory access"):
            await culprit
        await until(lambda: states(backend) == ["ready"])
        assert backend.status()[0].restarts == 3
        assert holds_nothing(backend)

    serving(plan_for(model, ONE_CARD, max_batch_tokens=64), session)


def test_a_replica_that_cannot_come_back(tiny, monkeypatch, caplog):
    monkeypatch.setattr(dispatcher, "HOPELESS_WAIT_S", 0.3)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_S", 0.08)
    hosts = Hosts()

    async def session(backend):
        stranded = await begun(backend, prompts(5), 900)
        hosts.broken.add("box/0")
        hosts.kill("box/0")
        with pytest.raises(GenerationError, match="No replica could take"):
            await stranded
        with pytest.raises(UnavailableError):
            backend.generate(Generation([1], 1))
        await until(lambda: backend.status()[0].restarts >= 5)
        assert "box/0 does not answer" in backend.status()[0].error
        hosts.broken.clear()
        await until(lambda: states(backend) == ["ready"])
        assert await complete(backend, prompts(5), 2)

    with caplog.at_level(logging.ERROR):
        serving(plan_for(tiny()[0], ONE_CARD), session, hosts)
    pauses = re.findall(r"tried again in ([\d.]+) s", caplog.text)
    assert pauses[:5] == ["0.01", "0.02", "0.04", "0.08", "0.08"]


def test_a_request_that_is_not_read_holds_nothing_once_it_has_ended(tiny):
    async def session(backend):
        stream = backend.generate(Generation([1], 30, GREEDY))
        await anext(stream)
        await until(lambda: not backend._replicas.supervisors[0].instance._scheduled)
        assert len(await rest_of(stream)) == 29

    serving(plan_for(tiny()[0], ONE_CARD), session)


def test_a_replica_that_slows_down_gets_less_work(tiny, monkeypatch):
    monkeypatch.setattr(stragglers, "EVIDENCE_S", 0.02)
    plan = plan_for(tiny()[0], ONE_CARD, ONE_CARD)

    async def session(backend):
        slow = backend._replicas.supervisors[0].instance
        measured = slow.status
        slow.status = lambda: replace(measured(), measured_step_s=100 * measured().measured_step_s)
        seeds = count()
        while backend.status()[0].speed > stragglers.SLOWEST:
            await complete(backend, prompts(5, 6, seed=next(seeds)), 10)
        answers = await begun(backend, prompts(*[5] * 6), 60)
        assert [status.running for status in backend.status()] == [0, 6]
        await answers

    serving(plan, session)


async def moved(backend, plan):
    await move_together({backend: plan})


@pytest.mark.parametrize("drain_s", [0, 100], ids=["moved", "drained"])
def test_a_new_plan_replaces_what_differs_and_drops_nothing(tiny, monkeypatch, drain_s):
    monkeypatch.setattr(replica_set, "DRAIN_S", drain_s)
    (model, reference), asked = tiny(), prompts(5, 6, 7, 8)
    expected = [greedy(reference, prompt, 40) for prompt in asked]
    old = plan_for(model, ONE_CARD, ONE_CARD, ONE_CARD, ONE_CARD, ONE_CARD)
    new = plan_for(model, TWO_STAGES, ONE_CARD, TWO_STAGES)

    async def session(backend):
        before, answers = pids(backend), await begun(backend, asked, 40)
        moving, fewest = asyncio.create_task(moved(backend, new)), 5
        while not moving.done():
            fewest = min(fewest, states(backend).count("ready"))
            assert len({status.name for status in backend.status()}) == len(backend.status())
            assert await complete(backend, asked[:1], 2) == [expected[0][:2]]
        await moving
        assert await answers == expected
        assert fewest >= 2
        assert backend.plan is new
        assert [status.name for status in backend.status()] == ["r0", "r1", "r2"]
        assert [card for card, pid in pids(backend).items() if pid == before[card]] == ["box/2"]
        assert await complete(backend, asked, 40) == expected

    serving(old, session)


def test_requests_wait_while_the_only_replica_is_replaced_by_a_split(tiny, monkeypatch):
    monkeypatch.setattr(replica_set, "DRAIN_S", 0)
    (model, reference), asked = tiny(), prompts(20)
    expected = [greedy(reference, asked[0], 60)]

    async def session(backend):
        answers = await begun(backend, asked, 60)
        moving = asyncio.create_task(moved(backend, split(plan_for(model, ONE_CARD, ONE_CARD))))
        while not (moving.done() or "loading" in states(backend)):
            assert "failed" not in states(backend)
            await asyncio.sleep(0)
        assert await complete(backend, asked, 60) == await answers == expected
        await moving
        assert await complete(backend, asked, 60) == expected
        assert backend.status()[0].hand_offs == 1

    serving(plan_for(model, TWO_STAGES), session)


def test_a_request_too_long_for_the_new_plan_finishes_first(tiny, monkeypatch):
    monkeypatch.setattr(replica_set, "DRAIN_S", 0)
    model, _ = tiny()

    async def session(backend):
        answers = await begun(backend, prompts(20), 80)
        await moved(backend, plan_for(model, ONE_CARD, max_context=64))
        assert [*map(len, await answers)] == [80]
        with pytest.raises(InputError, match="more than 64"):
            backend.generate(Generation([1], 80))

    serving(plan_for(model, ONE_CARD), session)


def test_a_plan_that_cannot_run_leaves_the_old_one_in_force(tiny):
    (model, reference), asked, hosts = tiny(), prompts(20), Hosts()
    old = plan_for(model, ONE_CARD)

    async def session(backend):
        with pytest.raises(InputError, match="takes a restart"):
            await moved(backend, plan_for(tiny(num_hidden_layers=3)[0], [(3, [1])]))
        hosts.broken.add("box/1")
        moving = asyncio.create_task(moved(backend, plan_for(model, TWO_STAGES)))
        await until(lambda: "ready" not in states(backend))
        assert await complete(backend, asked, 9) == [greedy(reference, asked[0], 9)]
        with pytest.raises(MixfleetError, match="box/1 does not answer"):
            await moving
        assert backend.plan is old
        assert [(s.name, s.state, len(s.workers)) for s in backend.status()] == [("r0", "ready", 1)]

    serving(old, session, hosts)


def test_a_host_that_stays_gone_is_planned_without_and_then_taken_back(tiny, monkeypatch):
    monkeypatch.setattr(replica_set, "GONE_S", 0.2)
    monkeypatch.setattr(replica_set, "BACK_S", 0.2)
    (model, reference), asked, hosts = tiny(), prompts(5, 6, 7), Hosts()
    expected = [greedy(reference, prompt, 30) for prompt in asked]
    pins = [[["a/0"], ["b/0"]], [["c/0"]]]
    fleet = {
        "defaults": {"model": model.source, "input_tokens": 16, "output_tokens": 8},
        "hosts": [{"name": name, "cards": [CPU | {"memory": "256 MiB"}]} for name in "abc"],
        "pin": [{"stages": [{"cards": cards} for cards in pin]} for pin in pins],
    }
    plan = entry.plan(fleet_from_document(fleet), max_context=128)

    def layout(backend):
        return {s.name: [w.card for w in s.workers] for s in backend.status() if s.state == "ready"}

    async def session(backend):
        healthy, answers = pids(backend)["c/0"], await begun(backend, asked, 30)
        hosts.gone.add("b")
        hosts.kill("b/0")
        assert await answers == expected
        await until(lambda: backend.plan is not plan)
        assert layout(backend) == {"r1": ["c/0"], "r2": ["a/0"]}
        assert not faults(backend.plan)
        assert await complete(backend, asked, 30) == expected

        hosts.gone.clear()
        await until(lambda: backend.plan is plan)
        assert layout(backend) == {"r0": ["a/0", "b/0"], "r1": ["c/0"]}
        assert pids(backend)["c/0"] == healthy
        assert await complete(backend, asked, 30) == expected

    serving(plan, session, hosts)


@pytest.mark.parametrize("fails", [False, True], ids=["moved", "moved back"])
def test_two_models_swap_their_cards_and_drop_no_request(tiny, monkeypatch, fails):
    monkeypatch.setattr(replica_set, "DRAIN_S", 0)
    models, asked, hosts = {"x": tiny(), "y": tiny(num_hidden_layers=3)}, prompts(9), Hosts()

    def on_cards(**cards):
        plans = {}
        for name, card in cards.items():
            layout = [(len(models[name][0].architecture.layers), [1])]
            whole = plan_for(models[name][0], layout, layout, layout)
            plans[name] = replace(whole, replicas=(replace(whole.replicas[card], share=1.0),))
        return joint_plan(**plans)

    async def main():
        async with JointDeployment(old := on_cards(x=0, y=1), hosts) as deployment:
            answers = [await begun(backend, asked, 60) for backend in deployment.backends]
            if fails:
                hosts.broken.add("box/2")
                with pytest.raises(MixfleetError, match="box/2 does not answer"):
                    await deployment.move_to(on_cards(x=2, y=0))
                assert deployment.plan.replicas == old.replicas
            else:
                assert await deployment.move_to(on_cards(x=1, y=0))
                assert not await deployment.move_to(old, basis=old)
            cards = [[*pids(backend)] for backend in deployment.backends]
            assert cards == ([["box/0"], ["box/1"]] if fails else [["box/1"], ["box/0"]])
            for (_, reference), answer in zip(models.values(), answers, strict=True):
                assert await answer == [greedy(reference, asked[0], 60)]

    run(main())
