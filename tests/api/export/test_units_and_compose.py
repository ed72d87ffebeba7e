"""`export --to systemd` and `--to compose`: their tools read them, and we run what they read."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import fake_vllm
import httpx
import openai
import psutil
import pytest
from exports import (
    HOST,
    KEYS,
    PROCESSES,
    UUID,
    compose_config,
    compose_services,
    install_vllm,
    systemd_dump,
    two_models,
    wide_plan,
)
from serving import MIXFLEET, mixfleet, openai_client, smollm_tokenizer_folder, wait_for
from small_fleets import write_model
from vllm_plans import pin, vllm_plan
from vllm_servers import without_torch

from mixfleet.api.export.routes import read_routes
from mixfleet.planner.plan.file import load_plan, save_plan


@pytest.mark.parametrize("to", PROCESSES)
def test_each_node_starts_with_its_cards_and_names_stay_text(export, model, tmp_path, to):
    export(wide_plan(model, big=HOST), "--to", to, "-o", out := tmp_path / "out")
    environment = install_vllm(tmp_path) | KEYS | {"MIXFLEET_VLLM_FLAGS": "--trust-remote-code"}
    with ExitStack() as running:
        for name, process in PROCESSES[to](out).items():
            if not name.endswith("gateway"):
                started = running.enter_context(process.start(environment, cwd=tmp_path))
                running.callback(started.send_signal, signal.SIGTERM)
        wait_for(lambda: len(fake_vllm.records(environment)) == 4)
    runs = sorted(
        fake_vllm.records(environment), key=lambda r: (r["node_rank"], r["host"], r["port"])
    )
    head, first, second, tail = runs
    assert all(run["model"] == model and run["trust_remote_code"] for run in runs)
    for node, own, interface in [(head, "127.0.0.2", "eth1"), (tail, "127.0.0.1", "lo")]:
        assert (node["master_addr"], node["master_port"]) == ("127.0.0.2", head["port"] + 1)
        assert node["environment"]["VLLM_HOST_IP"] == own
        assert node["environment"]["GLOO_SOCKET_IFNAME"] == interface
    assert [run["environment"]["CUDA_VISIBLE_DEVICES"] for run in (first, second)] == ["0", UUID]
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize("to", PROCESSES)
def test_no_server_starts_without_a_key(export, model, tmp_path, to):
    export(vllm_plan(model, {"a": "L4"}, pin(("a/0", 6))), "--to", to, "-o", tmp_path)
    process, environment = PROCESSES[to](tmp_path)["a.r0"], install_vllm(tmp_path)
    process.environment["VLLM_API_KEY"] = " "
    started = process.start(environment, stderr=subprocess.PIPE, text=True)
    assert "VLLM_API_KEY is not set" in started.communicate()[1]
    assert started.returncode and fake_vllm.records(environment) == []


@pytest.mark.slow
def test_the_gateway_answers_from_a_replica_over_two_hosts(export, tmp_path):
    model = str(smollm_tokenizer_folder())
    hosts = {name: {"cards": "L4", "address": f"127.0.9.{n}"} for n, name in enumerate("ab", 1)}
    plan = vllm_plan(model, hosts, pin(("a/0", 20), ("b/0", 10)))
    export(plan, "--to", "systemd", "-o", out := tmp_path / "out")
    exported = json.loads(export(plan, "--to", "compose", "-o", out, "--json").stdout)
    processes = PROCESSES["compose"](out)
    unit = PROCESSES["systemd"](out)["gateway"]
    assert unit.words == ["/usr/bin/env", *processes["a.gateway"].words]  # so one run tests both
    url, environment = exported["gateways"][0], install_vllm(tmp_path) | KEYS
    environment["PATH"] += f"{os.pathsep}{MIXFLEET.parent}"

    def ready():
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    with httpx.Client(base_url=url, trust_env=False) as http, ExitStack() as running:
        for name, process in processes.items():
            if name != "b.gateway":
                process = process.moved({"0.0.0.0": "127.0.9.1"})
                process.environment["HF_HOME"] = str(tmp_path)
                if name == "a.gateway":
                    process.environment.update(without_torch(tmp_path))
                running.callback(running.enter_context(process.start(environment)).terminate)
        wait_for(ready)
        request = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        client = openai_client(url, KEYS["MIXFLEET_API_KEY"])
        assert client.chat.completions.create(**request, seed=0).usage.completion_tokens > 0
        with pytest.raises(openai.AuthenticationError):
            openai_client(url, KEYS["VLLM_API_KEY"]).chat.completions.create(**request)
        check = compose_services(out)["a.gateway"]["healthcheck"]["test"]
        code, address = check[-2], check[-1].replace("127.0.0.1", "127.0.9.1")
        subprocess.run([sys.executable, "-c", code, address], check=True)


def test_a_target_starts_and_stops_its_hosts_units(export, model, tmp_path):
    export(wide_plan(model, big=HOST), "--to", "systemd", "--name", "x", "-o", tmp_path)
    dumps = systemd_dump(*tmp_path.glob("*.service"), *tmp_path.glob("*.target"))

    def related(unit, how):
        return set(re.findall(rf"^\t\t{how}: (x\.\S+)", dumps[unit], re.MULTILINE))

    assert related("x.mixed.target", "Wants") == {"x.mixed.r1.service", "x.mixed.r2.service"}
    assert related("x.1e3.target", "Wants") == {"x.1e3.r0-1.service", "x.gateway.service"}
    assert len(related("x.gateway.service", "PartOf")) == 2
    for unit, dump in dumps.items():
        if unit.endswith(".service"):
            assert all(unit in related(target, "Wants") for target in related(unit, "PartOf"))
            assert "Restart: always" in dump
            assert "EnvironmentFile: /etc/mixfleet/mixfleet.env" in dump


def test_compose_wants_both_keys_and_takes_them_from_a_file(export, fleet_wide, tmp_path):
    export(fleet_wide, "--to", "compose", "--name", "x", "-o", tmp_path)
    path = tmp_path / "x.big.compose.yaml"
    for name in KEYS:
        refused = compose_config(path, KEYS | {name: ""})
        assert refused.returncode and name in refused.stderr
    (tmp_path / ".env").write_text("VLLM_API_KEY=one\nMIXFLEET_API_KEY=two\nHF_TOKEN=three\n")
    assert '"HF_TOKEN": "three"' in compose_config(path, {}).stdout


def test_a_container_gets_only_its_cards_in_the_planned_order(export, model, tmp_path):
    pins = pin(("a/3", 3), ("a/1", 3)), pin(("b/1", 6))
    plan = vllm_plan(model, {"a": "4x L4", "b": "2x MI300X"}, *pins)
    export(plan, "--to", "compose", "--image", "rocm=red", "-o", tmp_path)
    services = compose_services(tmp_path)
    (request,) = services["a.r0"]["deploy"]["resources"]["reservations"]["devices"]
    assert request["device_ids"] == ["3", "1"]
    assert services["a.r0"]["environment"]["CUDA_VISIBLE_DEVICES"] == "1,0"
    assert services["b.r1"]["environment"]["HIP_VISIBLE_DEVICES"] == "1"  # it sees both
    assert "/dev/kfd" in str(services["b.r1"]["devices"])
    assert services["a.gateway"]["build"]["context"] == str(tmp_path)


def test_a_replicas_nodes_on_one_host_share_a_container(export, model, tmp_path):
    plan = vllm_plan(model, {"a": ["L4", "A10", "L4"]}, pin(("a/2,a/1", 6)))
    export(plan, "--to", "compose", "-o", tmp_path)
    processes, environment = PROCESSES["compose"](tmp_path), install_vllm(tmp_path)
    assert processes.keys() == {"a.r0", "a.gateway"}
    with processes["a.r0"].start(environment, cwd=tmp_path) as shell:
        try:
            wait_for(lambda: [*tmp_path.glob("*mixfleet-ready")])
            supervisors = psutil.Process(shell.pid).children()
        finally:
            shell.terminate()
    assert len(supervisors) == 2 and not any(each.is_running() for each in supervisors)
    runs = fake_vllm.records(environment)
    cards = {run["node_rank"]: run["environment"]["CUDA_VISIBLE_DEVICES"] for run in runs}
    assert cards == {0: "1", 1: "0"} and {run["model"] for run in runs} == {model}


def test_a_server_reached_by_name_listens_wherever_that_name_leads(export, model, tmp_path):
    hosts = {"gpu01": "L4", "gpu02": {"cards": "L4", "address": "192.0.2.2"}}
    plan = vllm_plan(model, hosts, pin(("gpu01/0", 6)), pin(("gpu02/0", 6)))
    export(plan, "--to", "systemd", "--port", 9000, "-o", tmp_path)
    lines = {name: " ".join(each.words) for name, each in PROCESSES["systemd"](tmp_path).items()}
    assert re.search("--probe=127.0.0.1:9001 .* --host 0.0.0.0 ", lines["gpu01.r0"], re.DOTALL)
    assert re.search("--probe=192.0.2.2:9001 .* --host 192.0.2.2 ", lines["gpu02.r1"], re.DOTALL)


@pytest.mark.parametrize("to", PROCESSES)
def test_several_models_get_their_own_servers_and_one_gateway(model, tmp_path, to):
    plan = two_models(model, other := write_model(tmp_path / "other"))
    save_plan(plan, tmp_path / "plan.json")
    done = mixfleet("export", tmp_path / "plan.json", "--to", to, "-o", out := tmp_path / "out")
    assert done.returncode == 0, done.stderr
    processes, environment = PROCESSES[to](out), install_vllm(tmp_path) | KEYS
    servers = [process for name, process in processes.items() if not name.endswith("gateway")]
    assert sorted((model in each.words, other in each.words) for each in servers) == [
        (False, True),
        (True, False),
    ]
    with ExitStack() as running:
        for process in servers:
            started = running.enter_context(process.start(environment, cwd=tmp_path))
            running.callback(started.send_signal, signal.SIGTERM)
        wait_for(lambda: len(fake_vllm.records(environment)) == 2)
    ports = {record["port"] for record in fake_vllm.records(environment)}
    routes = read_routes(next(out.glob("*routes.json")), load_plan(next(out.glob("*plan.json"))))
    assert {int(url.rpartition(":")[2]) for url in routes.values()} == ports and len(ports) == 2
