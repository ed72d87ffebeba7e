"""`mixfleet gateway` as an operator runs it: exported scripts, stand-in servers, and no torch."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import fake_vllm
import httpx
import pytest
from fake_vllm import continuation
from serving import (
    MIXFLEET,
    PATIENCE_S,
    ServeProcess,
    mixfleet,
    openai_client,
    smollm_tokenizer_folder,
    wait_for,
)
from small_fleets import write_model
from vllm_plans import CPU, joint_plan, pin, vllm_plan
from vllm_servers import KEY, VllmServers, without_torch

from mixfleet.api.http.keys import read_vllm_key
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.plan.file import plan_to_json
from mixfleet.planner.workload.workload import Workload

PROMPTS = [[index + 1] * (3 + 10 * index) for index in range(6)]
TOKENS = 600
TENANTS = ("first-tenant", "second-tenant")


@pytest.fixture
def exported(tmp_path):
    """A plan of two replicas and its scripts. The model's folder has no weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 49152}
    model = write_model(tmp_path / "model", **sizes)
    for path in smollm_tokenizer_folder().glob("tokenizer*.json"):
        shutil.copy(path, model)
    plan = vllm_plan(model, {"a": [CPU, CPU]}, pin(("a/0", 6)), pin(("a/1", 6)))
    plan = replace(plan, workload=Workload(32, 8))
    (path := tmp_path / "plan.json").write_text(plan_to_json(plan))
    done = mixfleet("export", path, "--to", "vllm", "-o", folder := tmp_path / "scripts")
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(plan=plan, path=path, folder=folder)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def replicas(gateway):
    return gateway.get("/status", headers=bearer(TENANTS[0])).json()["replicas"]


def states(gateway):
    """Each replica's state, and how many of this gateway's requests it has."""
    return [(each["state"], each["running"] + each["waiting"]) for each in replicas(gateway)]


def stream(gateway, prompt, tokens=TOKENS, key=TENANTS[0]):
    """The answer's id, and its tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    url, chunks = f"{gateway.url}/v1/completions", []
    options = {"json": body | {"stream": True}, "headers": bearer(key), "timeout": PATIENCE_S}
    with httpx.stream("POST", url, **options) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line.removeprefix("data: ")))
    return chunks[0]["id"], [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]


@pytest.mark.slow
def test_one_gateways_requests_outlive_a_server_and_the_other_gateway(exported, tmp_path):
    scripts = {name: exported.folder / f"a.{name}.sh" for name in ("r0", "r1")}
    (keys := tmp_path / "keys").write_text("\n".join(TENANTS))
    with ExitStack() as stack:
        servers = stack.enter_context(VllmServers(exported.plan, tmp_path, scripts))
        routes = json.loads((routes_path := exported.folder / "routes.json").read_text())
        for replica in routes["replicas"]:  # the exported ports may be taken on this machine
            replica["url"] = servers.urls[replica["name"]]
        routes_path.write_text(json.dumps(routes))
        env = {"VLLM_API_KEY": KEY, "MIXFLEET_PROGRAM": str(MIXFLEET)} | without_torch(tmp_path)

        def start(name):
            (folder := tmp_path / name).mkdir()
            program = [exported.folder / "gateway.sh"]
            process = ServeProcess(folder, "--api-key-file", keys, env=env, program=program)
            return stack.enter_context(process)

        doomed, survivor = gateways = [start("doomed"), start("survivor")]
        for gateway in gateways:
            gateway.wait_until_ready()
            assert [gateway.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        servers.start_all()
        wait_for(lambda: all(states(each) == [("ready", 0)] * 2 for each in gateways))

        def salt(gateway, key):
            stream(gateway, PROMPTS[0], 1, key)
            return fake_vllm.last_body(servers.environment)["cache_salt"]

        salts = [[salt(gateway, key) for key in TENANTS] for gateway in gateways]
        assert salts[0] == salts[1] and len(set(salts[0])) == 2
        assert stream(doomed, PROMPTS[0], 1)[0] != stream(survivor, PROMPTS[0], 1)[0]

        pool = stack.enter_context(ThreadPoolExecutor(2 * len(PROMPTS)))
        for name in scripts:  # so that no answer can end before both faults
            servers.send_signal(name, fake_vllm.WEDGE)
        lost = [pool.submit(stream, doomed, prompt) for prompt in PROMPTS]
        kept = [pool.submit(stream, survivor, prompt) for prompt in PROMPTS]
        wait_for(lambda: all(sum(held for _, held in states(g)) == len(PROMPTS) for g in gateways))
        servers.send_signal("r0", fake_vllm.WEDGE)
        steps = replicas(survivor)[0]["steps"]
        wait_for(lambda: replicas(survivor)[0]["steps"] > steps + 50)
        assert states(survivor)[0][1]
        servers.kill("r0")
        wait_for(lambda: states(survivor)[0][0] != "ready")
        assert doomed.descendants()
        doomed.process.kill()
        servers.send_signal("r1", fake_vllm.WEDGE)
        assert [each.result()[1] for each in kept] == [continuation(p, TOKENS) for p in PROMPTS]
        assert any(isinstance(each.exception(), httpx.TransportError) for each in lost)
        wait_for(lambda: not doomed.survivors())

        chat = openai_client(survivor.url, TENANTS[1]).chat.completions.create(
            model=survivor.model,
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=4,
            response_format={"type": "json_object"},
        )
        assert chat.usage.prompt_tokens_details.cached_tokens >= 16
        metrics, page = (
            survivor.get(path, headers=bearer(TENANTS[0])).text
            for path in ("/metrics", "/dashboard")
        )
        assert re.search(r'replica_up{.*"r0"} 0', metrics)
        assert f"waits for {servers.urls['r0']}" in page
        assert re.search(r"prompt_tokens_cached_total{.*} [1-9]", metrics)

        routes_path.write_text("{")
        survivor.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "The old plan stays in force" in survivor.log)
        last = pool.submit(stream, survivor, PROMPTS[0], 200)
        wait_for(lambda: last.done() or states(survivor)[1][1])
        survivor.process.terminate()
        assert last.result()[1] == continuation(PROMPTS[0], 200)
        assert survivor.process.wait(PATIENCE_S) == 0
        assert "Traceback" not in survivor.log and KEY not in survivor.log


@pytest.mark.slow
def test_what_the_gateway_cannot_serve_is_refused_at_once(exported, tmp_path):
    def refusal(*arguments):
        done = mixfleet("gateway", exported.path, "--port", 0, *arguments)
        assert done.returncode == 2
        return " ".join(done.stderr.split())

    shutil.rmtree(exported.plan.model.source)
    assert "name a folder that has them with --tokenizer" in refusal()
    exported.path.write_text(plan_to_json(replace(exported.plan, engine=load_engine("sglang"))))
    assert "Plan again with --engine vllm" in refusal()


def test_the_servers_key_comes_from_a_file_or_else_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert read_vllm_key(None) is None
    monkeypatch.setenv("VLLM_API_KEY", "from-the-environment\n")
    assert read_vllm_key(None) == "from-the-environment"
    (file := tmp_path / "key").write_text("from-a-file\r\n")
    assert read_vllm_key(file) == "from-a-file"
    for text, message in (("one\ntwo\n", "holds 2 keys"), ("clé", "only ASCII")):
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            read_vllm_key(file)


@pytest.mark.slow
def test_one_gateway_stands_in_front_of_several_models(exported, tmp_path):
    other = shutil.copytree(exported.plan.model.source, tmp_path / "other")
    hosts = {"a": [CPU, CPU]}
    plan = joint_plan(
        first=vllm_plan(exported.plan.model.source, hosts, pin(("a/0", 6))),
        second=vllm_plan(str(other), hosts, pin(("a/1", 6))),
    )
    (path := tmp_path / "joint.json").write_text(plan_to_json(plan))
    mixfleet("export", path, "--to", "vllm", "-o", out := tmp_path / "joint").check_returncode()
    scripts = {f"{name}.r0": out / f"a.{name}-r0.sh" for name in ("first", "second")}
    with VllmServers(plan, tmp_path, scripts) as servers:
        routes = json.loads((out / "routes.json").read_text())
        for replica in routes["replicas"]:
            replica["url"] = servers.urls[replica["name"]]
        (out / "routes.json").write_text(json.dumps(routes))
        env = {"VLLM_API_KEY": KEY, "MIXFLEET_PROGRAM": str(MIXFLEET)} | without_torch(tmp_path)
        flags = ["--tokenizer", f"second={other}"]
        with ServeProcess(tmp_path, *flags, env=env, program=[out / "gateway.sh"]) as gateway:

            def status_of(name):
                body = {"model": name, "prompt": PROMPTS[0], "max_tokens": 2}
                url = f"{gateway.url}/v1/completions"
                return httpx.post(url, json=body, timeout=PATIENCE_S).status_code

            gateway.wait_until_ready()
            servers.start("second.r0")
            wait_for(lambda: status_of("second") == 200)
            assert (status_of("first"), gateway.get("/health").status_code) == (503, 200)
            servers.start("first.r0")
            wait_for(lambda: status_of("first") == 200)

            (out / "gateway.plan.json").write_text(plan_to_json(replace(plan, notes=("Newer.",))))
            gateway.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "The new plan is in force" in gateway.log)
            assert gateway.get("/plan").json()["notes"] == ["Newer."]
