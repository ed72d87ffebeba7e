"""The gateway's routing and its watch on servers, with stand-ins for vLLM's."""

import asyncio
import signal
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace

import fake_vllm
import pytest
from deployments import GREEDY, complete, holds_nothing, rest_of, run, until
from fake_vllm import WEDGE, continuation
from small_fleets import write_model
from vllm_plans import CPU, pin, vllm_plan
from vllm_servers import KEY, VllmServers

from mixfleet.common.errors import InputError
from mixfleet.executor import gateway as gateway_module
from mixfleet.executor.control import supervisor
from mixfleet.executor.engines.vllm import remote, replica
from mixfleet.executor.gateway import Gateway
from mixfleet.executor.types import Generation, UnavailableError

pytestmark = pytest.mark.slow

PROMPTS = [[index + 1] * (3 + 10 * index) for index in range(6)]
STEP_DEADLINE_S = 2.0


def expected(tokens):
    return [continuation(prompt, tokens) for prompt in PROMPTS]


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    for module in (gateway_module, remote, replica):
        monkeypatch.setattr(module, "POLL_S", 0.1)
    monkeypatch.setattr(gateway_module, "FIRST_CONTACT_S", 0.1)
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.05)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_S", 0.2)


@pytest.fixture
def impatient(monkeypatch):
    """Makes a step overdue in seconds, and not in a minute."""
    monkeypatch.setattr(replica, "PROBE_AFTER_S", 0.2)
    for module in (remote, replica):
        monkeypatch.setattr(module, "step_deadline_s", lambda *_: STEP_DEADLINE_S)


class Cluster:
    """A plan with these pins, one to a card, and its servers, which have yet to start."""

    def __init__(self, folder, settings):
        pins = [pin((f"a/{index}", 6), **each) for index, each in enumerate(settings)]
        self.plan = vllm_plan(write_model(folder / "model"), {"a": [CPU] * len(pins)}, *pins)
        self.servers, self._folder = VllmServers(self.plan, folder), folder

    def run(self, session, *, copies=1, key=KEY, ready=True):
        async def main():
            async with AsyncExitStack() as stack:
                gateways = [
                    Gateway(self.plan, self.servers.urls, key, self._folder) for _ in range(copies)
                ]
                for gateway in gateways:
                    await stack.enter_async_context(gateway)
                if ready:
                    await until(lambda: all(map(all_ready, gateways)))
                return await session(*gateways)

        return run(main())


@pytest.fixture
def cluster_of(tmp_path):
    with ExitStack() as stack:

        def make(*settings):
            stack.enter_context((cluster := Cluster(tmp_path, settings)).servers)
            return cluster

        yield make


def all_ready(gateway):
    return all(status.state == "ready" for status in gateway.status())


def first(gateway):
    return gateway.status()[0]


def test_it_starts_before_its_servers_and_takes_each_as_it_comes(cluster_of):
    cluster = cluster_of({}, {})

    async def session(gateway):
        await until(lambda: first(gateway).error)
        assert first(gateway).state == "loading"
        assert f"waits for {cluster.servers.urls['r0']}: no connection" in first(gateway).error
        with pytest.raises(UnavailableError):
            await complete(gateway, PROMPTS, 5)
        await asyncio.to_thread(cluster.servers.start, "r1")
        await until(lambda: gateway.status()[1].state == "ready")
        assert await complete(gateway, PROMPTS, 5) == expected(5)
        await asyncio.to_thread(cluster.servers.start, "r0")
        await until(lambda: all_ready(gateway))
        assert [(status.error, status.restarts) for status in gateway.status()] == [(None, 0)] * 2

    cluster.run(session, ready=False)


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        ((), "another key", "rejects our API key. Give both the same VLLM_API_KEY"),
        ((), None, "wants an API key, and we have none"),
        (("--max-model-len", "512"), KEY, "context is 512 tokens, and the plan needs 1,024"),
    ],
)
def test_a_server_that_is_not_as_planned_is_refused(cluster_of, flags, key, message):
    cluster = cluster_of({})
    cluster.servers.start("r0", *flags)

    async def session(gateway):
        await until(lambda: first(gateway).restarts > 1)
        assert first(gateway).state == "failed"
        assert (
            message in first(gateway).error and cluster.servers.urls["r0"] in first(gateway).error
        )
        with pytest.raises(UnavailableError):
            await complete(gateway, PROMPTS, 5)

    cluster.run(session, key=key, ready=False)


def test_a_model_is_known_by_its_name_or_by_where_it_was_loaded_from(cluster_of):
    cluster = cluster_of({})
    cluster.servers.start("r0", "--served-model-name", "alias")

    async def accepted(gateway):
        assert await complete(gateway, PROMPTS, 5) == expected(5)
        assert fake_vllm.last_body(cluster.servers.environment)["model"] == "alias"

    async def refused(gateway):
        await until(lambda: first(gateway).restarts)
        assert "serves 'alias', and the plan is for 'org/other'" in first(gateway).error

    cluster.run(accepted)
    cluster.plan = replace(cluster.plan, model=replace(cluster.plan.model, source="org/other"))
    cluster.run(refused, ready=False)


def test_a_server_that_lists_no_models_is_tried_with_a_request(cluster_of):
    cluster = cluster_of({}, {})
    cluster.servers.start("r0", "--served-model-name", "other", FAKE_VLLM_LACKS="models")
    cluster.servers.start("r1", FAKE_VLLM_LACKS="models")

    async def session(gateway):
        await until(lambda: first(gateway).restarts and gateway.status()[1].state == "ready")
        assert "does not exist" in first(gateway).error
        assert await complete(gateway, PROMPTS, 5) == expected(5)

    cluster.run(session, ready=False)


@pytest.mark.parametrize(
    ("fault", "cause", "cure"),
    [
        (signal.SIGKILL, "connection to vLLM|ended a stream", None),
        (signal.SIGTERM, "as it does when it shuts down", None),
        (signal.SIGSTOP, "has not answered|finished no step", signal.SIGCONT),
        (WEDGE, "finished no step|cannot run a step", WEDGE),
    ],
)
def test_requests_outlive_a_server_which_is_taken_back(
    cluster_of, impatient, caplog, fault, cause, cure
):
    cluster = cluster_of({}, {})
    (servers := cluster.servers).start_all()

    async def session(gateway):
        answers = asyncio.ensure_future(complete(gateway, PROMPTS, 200))
        await until(lambda: first(gateway).steps and first(gateway).running)
        servers.send_signal("r0", fault)
        assert await answers == expected(200)
        assert (first(gateway).state, first(gateway).external) == ("failed", True)
        if cure:
            servers.send_signal("r0", cure)
        else:
            servers.kill("r0")
            await asyncio.to_thread(servers.start, "r0")
        await until(lambda: all_ready(gateway))
        servers.kill("r1")
        assert await complete(gateway, PROMPTS, 5) == expected(5)
        await until(lambda: holds_nothing(gateway))

    cluster.run(session)
    assert any(each in caplog.text for each in cause.split("|"))


@pytest.mark.parametrize("lacks", ["", "health_generate"])
def test_an_idle_server_that_is_wedged_is_kept_out(cluster_of, impatient, lacks):
    cluster = cluster_of({})
    cluster.servers.start("r0", FAKE_VLLM_LACKS=lacks)

    async def session(gateway):
        cluster.servers.send_signal("r0", WEDGE)
        await until(lambda: first(gateway).state != "ready")
        while first(gateway).restarts < 2:  # it passes /health all the while
            assert first(gateway).state != "ready"
            await asyncio.sleep(0.01)
        cluster.servers.send_signal("r0", WEDGE)
        await until(lambda: all_ready(gateway))

    cluster.run(session)


@pytest.mark.parametrize("lacks", ["", "health_generate"])
def test_a_server_that_is_busy_with_another_gateway_is_not_wedged(cluster_of, impatient, lacks):
    cluster = cluster_of({"limits": {"max_sequences": 1}})
    cluster.servers.start("r0", FAKE_VLLM_LACKS=lacks)
    tokens = round(2 * STEP_DEADLINE_S / fake_vllm.TOKEN_S)

    async def session(one, other):
        await anext(long := one.generate(Generation(PROMPTS[0], tokens, GREEDY)))
        queued = asyncio.ensure_future(complete(other, PROMPTS[:2], 5))
        await until(lambda: (first(other).waiting, first(other).others_running) == (2, 1))
        await until(lambda: (first(one).running, first(one).others_waiting) == (1, 2))
        await rest_of(long)
        assert await queued == expected(5)[:2]
        assert [first(each).restarts for each in (one, other)] == [0, 0]

    cluster.run(session, copies=2)


def test_a_full_queue_in_vllm_is_waited_out(cluster_of):
    cluster = cluster_of({})
    cluster.servers.start("r0", "--max-num-queued-reqs", "1")

    async def session(gateway):
        assert await complete(gateway, PROMPTS, 20) == expected(20)
        assert first(gateway).restarts == 0

    cluster.run(session)


def test_a_request_is_not_blamed_for_servers_that_it_never_reached(cluster_of, monkeypatch):
    monkeypatch.setattr(replica, "POLL_S", 3)  # so that the request is the first to find them dead
    cluster = cluster_of(*[{}] * 4)
    *large, small = cluster.plan.replicas
    replicas = (*large, replace(small, share=0.001))
    cluster.plan = replace(cluster.plan, replicas=replicas)
    cluster.servers.start_all()

    async def session(gateway):
        await asyncio.sleep(0.5)
        for each in large:
            cluster.servers.kill(each.name)
        assert await complete(gateway, PROMPTS[:1], 5) == expected(5)[:1]

    cluster.run(session)


def test_a_gateway_routes_around_the_load_of_another(cluster_of):
    cluster = cluster_of(*[{"limits": {"max_sequences": 1}}] * 2)
    large, small = cluster.plan.replicas
    cluster.plan = replace(cluster.plan, replicas=(large, replace(small, share=0.2)))
    cluster.servers.start_all()

    async def session(one, other):
        await one.move_to(replace(cluster.plan, replicas=(large,)), cluster.servers.urls)
        crowd = asyncio.ensure_future(complete(one, PROMPTS * 4, 900))
        await until(lambda: first(other).others_waiting == 23)
        await asyncio.sleep(0.5)
        await anext(stream := other.generate(Generation([9], 100, GREEDY)))
        assert [status.running for status in other.status()] == [0, 1]
        await stream.aclose()
        crowd.cancel()

    cluster.run(session, copies=2)


def test_a_long_request_goes_to_the_server_that_holds_it(cluster_of):
    cluster = cluster_of({"limits": {"max_context": 32}}, {})
    cluster.servers.start_all()

    async def session(gateway):
        assert await complete(gateway, PROMPTS, 40) == expected(40)

    cluster.run(session)


def test_new_routes_take_effect_and_drop_no_request(cluster_of):
    cluster = cluster_of({}, {})
    both, urls = cluster.plan, dict(cluster.servers.urls)
    cluster.servers.start_all()
    cluster.plan = replace(both, replicas=both.replicas[:1])

    async def session(gateway):
        answers = asyncio.ensure_future(complete(gateway, PROMPTS, 100))
        await until(lambda: first(gateway).steps)
        await gateway.move_to(cluster.plan, {"r0": urls["r1"]})
        assert await answers == expected(100)
        cluster.servers.kill("r0")
        await until(lambda: all_ready(gateway))
        assert await complete(gateway, PROMPTS, 5) == expected(5)
        assert [(status.name, status.restarts) for status in gateway.status()] == [("r0", 0)]
        other = replace(both, model=replace(both.model, source="org/other"))
        with pytest.raises(InputError, match="takes a restart"):
            await gateway.move_to(other, urls)

    cluster.run(session)


def test_requests_that_outlive_the_last_replica_count_as_held_and_its_failure_is_kept(cluster_of):
    cluster = cluster_of({})
    cluster.servers.start_all()

    async def session(gateway):
        cluster.servers.send_signal("r0", signal.SIGSTOP)
        answers = asyncio.create_task(complete(gateway, PROMPTS, 5))
        await until(lambda: first(gateway).running + first(gateway).waiting == len(PROMPTS))
        assert gateway.held == 0
        cluster.servers.kill("r0")
        await until(lambda: gateway.held == len(PROMPTS))
        await asyncio.to_thread(cluster.servers.start, "r0")
        assert await answers == expected(5)
        assert (gateway.held, first(gateway).error) == (0, None)
        (failure,) = gateway.failures
        assert failure.kind == "replica" and failure.cause.startswith("Replica r0 failed: ")

    cluster.run(session)


def transfers(gateway):
    return first(gateway).hand_offs, first(gateway).hand_off_failures


def test_only_kv_transfers_that_happened_are_counted(cluster_of):
    cluster = cluster_of({"role": "prefill"}, {"role": "decode"})
    cluster.servers.start("r0")
    cluster.servers.start("r1", FAKE_VLLM_LACKS="nixl")

    async def session(gateway):
        assert await complete(gateway, PROMPTS, 20) == expected(20)
        assert transfers(gateway) == (0, len(PROMPTS))
        assert "r1 could not load the KV cache" in first(gateway).hand_off_error
        assert [status.restarts for status in gateway.status()] == [0, 0]
        await until(lambda: sum(failure.count for failure in gateway.failures) == len(PROMPTS))
        assert all("r1 could not load the KV" in failure.cause for failure in gateway.failures)

        cluster.servers.kill("r1")
        await until(lambda: not all_ready(gateway))
        await asyncio.to_thread(cluster.servers.start, "r1")
        await until(lambda: all_ready(gateway))
        pieces = [piece async for piece in gateway.generate(Generation(PROMPTS[2], 20, GREEDY))]
        assert pieces[-1].cached_tokens == 16  # on the prefill replica
        assert transfers(gateway) == (1, len(PROMPTS))
        assert first(gateway).hand_off_error is None

    cluster.run(session)


@pytest.mark.parametrize("dying", ["r0", "r1"])
def test_a_transfer_fails_with_either_of_its_ends(cluster_of, dying):
    cluster = cluster_of({"role": "prefill"}, {"role": "decode"})
    cluster.servers.start_all()

    async def session(gateway):
        cluster.servers.send_signal("r1", WEDGE)
        answer = asyncio.ensure_future(complete(gateway, PROMPTS[:1], 5))
        await until(lambda: gateway.status()[1].running)
        cluster.servers.kill(dying)
        await until(lambda: transfers(gateway) == (0, 1))
        cluster.servers.send_signal("r1", WEDGE)
        assert await answer == expected(5)[:1]
        assert transfers(gateway) == (0, 1)

    cluster.run(session)


def test_a_prefill_server_without_a_connector_transfers_nothing(cluster_of):
    cluster = cluster_of({"role": "prefill"}, {"role": "decode"})
    cluster.servers.start_all("--kv-transfer-config", "null")

    async def session(gateway):
        assert await complete(gateway, PROMPTS, 5) == expected(5)
        assert transfers(gateway) == (0, len(PROMPTS))
        assert "KV connector" in first(gateway).hand_off_error

    cluster.run(session)
