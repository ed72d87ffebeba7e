"""A vLLM plan behind our router, with a stand-in for vLLM's server."""

import asyncio
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import fake_vllm
import psutil
import pytest
from deployments import GREEDY, complete, holds_nothing, serving, until
from fake_vllm import STEERED, UNSTEADY, VOCAB, continuation
from ray_cluster import isolated, two_nodes
from serving import ServeProcess, smollm_tokenizer_folder, wait_for, write_fleet
from small_fleets import write_model
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.engines.preflight import require_valid
from mixfleet.executor.engines.vllm.requests import GUIDANCE_ONLY
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.launch.ray import launcher_for
from mixfleet.executor.types import (
    Generation,
    GenerationError,
    Grammar,
    LogitsOptions,
    SamplingParams,
)
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.workload.workload import Workload

pytestmark = pytest.mark.slow

PROMPTS = [[index + 1] * (3 + 10 * index) for index in range(6)]
GRAMMAR = Grammar("start: /[a-z]*/", frozenset({VOCAB}))


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    environment = fake_vllm.install(tmp_path) | {"MIXFLEET_LOG_DIR": str(tmp_path / "logs")}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return environment


@pytest.fixture
def model(tmp_path):
    """Of a family that the native engine does not run."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 49152}
    folder = write_model(tmp_path / "gemma", model_type="gemma2", **sizes)
    Path(folder, "model.safetensors").touch()
    return folder


def two_replicas(model, roles=("both", "both")):
    pins = [pin((f"a/{index}", 6), role=role) for index, role in enumerate(roles)]
    return vllm_plan(model, {"a": [CPU, CPU]}, *pins)


def two_hosts(model):
    return vllm_plan(model, {"a": [CPU], "b": [CPU]}, pin(("a/0", 4), ("b/0", 2)))


def processes(backend):
    leaders = {psutil.Process(w.pid) for status in backend.status() for w in status.workers}
    return [each for leader in leaders for each in (leader, *leader.children())]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def answers_and_processes(backend):
    assert await complete(backend, PROMPTS, 20) == [continuation(p, 20) for p in PROMPTS]
    await until(lambda: sum(status.steps for status in backend.status()) == 20 * len(PROMPTS))
    assert holds_nothing(backend)
    return processes(backend)


def test_a_pipeline_over_two_hosts_serves_and_leaves_no_process(vllm, model, monkeypatch):
    monkeypatch.setenv("MIXFLEET_VLLM_FLAGS", "--trust-remote-code")
    seen = serving(two_hosts(model), answers_and_processes, LocalLauncher())
    assert len(seen) == 4
    wait_for(lambda: all(map(is_gone, seen)))
    nodes = fake_vllm.records(vllm)
    assert sorted(node["node_rank"] for node in nodes) == [0, 1]
    assert all(node["environment"]["VLLM_PP_LAYER_PARTITION"] == "4,2" for node in nodes)
    assert all(node["trust_remote_code"] and node["model"] == model for node in nodes)


@isolated
def test_on_a_ray_cluster_a_worker_that_freezes_on_another_host_is_noticed(vllm, model, caplog):
    async def session(backend):
        seen = await answers_and_processes(backend)
        leaders = [psutil.Process(worker.pid) for worker in backend.status()[0].workers]
        assert [*map(cluster.node_of, leaders)] == ["a", "b"]
        (worker,) = leaders[1].children()
        worker.suspend()
        await until(lambda: (status := backend.status()[0]).restarts and status.state == "ready")
        assert f"process {worker.pid} of vLLM on b is frozen" in caplog.text
        assert await complete(backend, PROMPTS[:1], 5) == [continuation(PROMPTS[0], 5)]
        return seen + processes(backend)

    with two_nodes("a", "b") as cluster:
        seen = serving(two_hosts(model), session, launcher_for(cluster.address))
        assert len(seen) == 8
        wait_for(lambda: all(map(is_gone, seen)))


def test_settings_stop_tokens_refusals_and_aborts(vllm, model):
    prompt = PROMPTS[2]
    expected = continuation(prompt, 5)

    async def session(backend):
        stopping = Generation(prompt, 50, SamplingParams(top_p=0), frozenset(expected[-1:]))
        pieces = [piece async for piece in backend.generate(stopping)]
        assert [token for piece in pieces for token in piece.ids] == expected
        assert (pieces[-1].finish_reason, pieces[-1].cached_tokens) == ("stop", 16)

        assert "seed" not in fake_vllm.last_body(vllm)

        logits_options = LogitsOptions(0.5, 0.25, 1.5, 0.125, ((7, -3.0),), GRAMMAR)
        steered = Generation(
            prompt, 1, SamplingParams(0.5, 0.75, 9, 42, logits_options, logprobs=2)
        )
        (piece,) = [piece async for piece in backend.generate(steered)]
        assert piece.logprobs == [(-9.0, ((VOCAB, -1.0), (VOCAB + 1, -2.0)))]
        sent = {
            "temperature": 0.5,
            "top_p": 0.75,
            "top_k": 9,
            "seed": 42,
            "min_p": 0.125,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.25,
            "repetition_penalty": 1.5,
            "logit_bias": {"7": -3.0},
            "structured_outputs": {"grammar": GRAMMAR.lark + GUIDANCE_ONLY},
            "stop_token_ids": [VOCAB],
        }
        assert sent.items() <= fake_vllm.last_body(vllm).items()

        with pytest.raises(GenerationError, match="repetition_penalty must be"):
            await complete(
                backend,
                [prompt],
                5,
                SamplingParams(logits_options=LogitsOptions(repetition_penalty=0)),
            )

        await anext(stream := backend.generate(Generation(prompt, 1000, GREEDY)))
        await stream.aclose()
        assert holds_nothing(backend)
        steps = []
        while len(steps) < 3 or len(set(steps[-3:])) > 1:
            await asyncio.sleep(0.6)
            steps.append(sum(status.steps for status in backend.status()))
        assert 0 < steps[-1] < 1000
        for status in backend.status():
            assert (status.state, status.restarts) == ("ready", 0)
            assert status.preemptions == (3 if status.steps else 0)

    serving(two_replicas(model), session, LocalLauncher())


def test_what_vllm_would_refuse_is_refused_at_once(model):
    plan = two_replicas(model)
    require_valid(
        Generation([1], 1, SamplingParams(temperature=2, logprobs=20)),
        capabilities_of(plan.engine),
        VOCAB,
        2,
    )
    with pytest.raises(InputError, match="temperature is at most 2"):
        require_valid(
            Generation([1], 1, SamplingParams(temperature=2.5)),
            capabilities_of(plan.engine),
            VOCAB,
            2,
        )
    with pytest.raises(InputError, match="logprobs is at most 20"):
        require_valid(
            Generation([1], 1, SamplingParams(logprobs=21)), capabilities_of(plan.engine), VOCAB, 2
        )


def test_a_steered_request_is_written_again_and_checked_when_it_moves(vllm, model):
    async def session(backend):
        streams = [
            backend.generate(
                Generation(prompt, 300, SamplingParams(logits_options=logits_options, logprobs=0))
            )
            for prompt in (PROMPTS[0], UNSTEADY)
            for logits_options in (
                LogitsOptions(grammar=GRAMMAR),
                LogitsOptions(presence_penalty=1),
            )
        ]
        firsts = await asyncio.gather(*map(anext, streams))
        os.kill(backend.status()[0].workers[0].pid, signal.SIGKILL)

        async def whole(first, stream):
            pieces = [first, *[piece async for piece in stream]]
            assert all(len(piece.logprobs) == len(piece.ids) for piece in pieces)
            return [token for piece in pieces for token in piece.ids]

        return await asyncio.gather(*map(whole, firsts, streams), return_exceptions=True)

    plan = vllm_plan(model, {"a": [CPU]}, pin(("a/0", 6)))
    *same, departed, penalised = serving(plan, session, LocalLauncher())
    assert same == [continuation(PROMPTS[0] + STEERED, 300)] * 2
    assert isinstance(departed, GenerationError) and "middle of a grammar" in str(departed)
    assert len(penalised) == 300


@pytest.mark.parametrize(
    ("number", "reason"),
    [
        (signal.SIGKILL, "was ended by signal 9"),
        (signal.SIGSTOP, "is frozen|has not answered"),
    ],
)
def test_requests_outlive_a_server_which_then_restarts(vllm, model, caplog, number, reason):
    async def session(backend):
        answers = asyncio.ensure_future(complete(backend, PROMPTS, 400))
        await until(lambda: backend.status()[0].steps and backend.status()[0].running)
        server = psutil.Process(backend.status()[0].workers[0].pid)
        (worker,) = server.children()
        server.send_signal(number)
        assert await answers == [continuation(prompt, 400) for prompt in PROMPTS]
        await until(lambda: (status := backend.status()[0]).restarts and status.state == "ready")
        assert is_gone(server) and is_gone(worker) and holds_nothing(backend)

    serving(two_replicas(model), session, LocalLauncher())
    assert any(each in caplog.text for each in reason.split("|"))


def test_a_request_that_ends_every_server_is_given_up(vllm, model, caplog):
    async def session(backend):
        with pytest.raises(GenerationError, match="given up"):
            await complete(backend, [fake_vllm.POISON], 5)

    serving(two_replicas(model), session, LocalLauncher())
    assert fake_vllm.OUT_OF_MEMORY in caplog.text


def test_a_prefill_replica_hands_off(vllm, model):
    async def session(backend):
        await answers_and_processes(backend)
        return {s.name: (s.hand_offs, s.steps) for s in backend.status()}

    plan = two_replicas(model, ("prefill", "decode"))
    totals = serving(plan, session, LocalLauncher())
    by_role = {replica.role: totals[replica.name] for replica in plan.replicas}
    assert by_role == {"prefill": (len(PROMPTS), 0), "decode": (0, 20 * len(PROMPTS))}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FAKE_VLLM_AT_START", "fail", r"status 1 \(torch.OutOfMemoryError.*Its log is /"),
        ("MIXFLEET_VLLM", "no-such-vllm", "needs vLLM on its PATH"),
        ("MIXFLEET_VLLM_FLAGS", "'unclosed", "not a list of shell words"),
    ],
)
def test_a_failed_start_says_why(vllm, model, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(MixfleetError, match=message):
        serving(two_replicas(model), None, LocalLauncher())


def test_serve_plans_for_vllm_and_answers_a_real_client(vllm, model, tmp_path):
    for path in smollm_tokenizer_folder().glob("tokenizer*.json"):
        shutil.copy(path, model)
    fleet = write_fleet(tmp_path, {"hosts": [{"name": "a", "cards": [CPU]}]})
    with ServeProcess(tmp_path, fleet, "--model", model, "--engine", "vllm") as server:
        server.wait_until_ready()
        options = {"ignore_eos": True, "return_token_ids": True}
        body = {"prompt": PROMPTS[2], "max_tokens": 8, **options}
        reply = server.client.post("/completions", body=body, cast_to=object)
        assert reply["choices"][0]["token_ids"] == continuation(PROMPTS[2], 8)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
        assert server.get("/metrics").is_success
        assert len(server.descendants()) >= 2
        server.process.kill()
        wait_for(lambda: not server.survivors())


def test_salts_reach_vllm_and_an_answer_moves_when_it_outgrows_its_server(vllm, model):
    async def session(backend):
        async def answer(prompt, sampling):
            asked = Generation(prompt, 60, sampling, open_ended=True, cache_salt="tenant")
            pieces = [piece async for piece in backend.generate(asked)]
            return [id for piece in pieces for id in piece.ids], pieces[-1].finish_reason

        assert await answer(PROMPTS[0], GREEDY) == (continuation(PROMPTS[0], 60), "length")
        moved = fake_vllm.last_body(vllm)
        assert (len(moved["prompt"]), moved["max_tokens"], moved["cache_salt"]) == (
            32,
            31,
            "tenant",
        )
        # A grammar has to start again. If it then goes another way, the answer ends where it was.
        formatted = SamplingParams(logits_options=LogitsOptions(grammar=GRAMMAR))
        assert len((await answer(PROMPTS[0], formatted))[0]) == 60
        output, reason = await answer(UNSTEADY, formatted)
        assert (len(output), reason) == (29, "length")

    pins = [pin(("a/0", 6), limits={"max_context": 32}), pin(("a/1", 6))]
    short, roomy = (plan := vllm_plan(model, {"a": [CPU, CPU]}, *pins)).replicas
    replicas = (replace(short, share=0.99), replace(roomy, share=0.01))
    serving(replace(plan, replicas=replicas, workload=Workload(8, 8)), session, LocalLauncher())
