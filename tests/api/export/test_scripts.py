"""`export --to vllm`: a real shell runs the scripts."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import fake_vllm
import pytest
from exports import HOST, KEYS, UUID
from small_fleets import write_model
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.api.export.files import require_same_model, write_files
from mixfleet.api.export.scripts import export_scripts
from mixfleet.common.errors import InputError
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.placement import Speculation


@pytest.fixture
def started(tmp_path):
    """What vLLM is given by each of a plan's scripts, by the script's name."""

    def run(plan, *arguments):
        environment = fake_vllm.install(tmp_path) | {"FAKE_VLLM_AT_START": "exit"} | KEYS
        assert capabilities_of(plan.engine).plan_refusal(plan) is None
        write_files(tmp_path / "out", export_scripts(plan).files, {}, force=False)
        scripts = sorted((tmp_path / "out").glob("*.r*.sh"))
        for script in scripts:
            subprocess.run(
                [script, *arguments], env=os.environ | environment, cwd=tmp_path, check=True
            )
        assert not (tmp_path / "pwned").exists()
        return dict(zip((s.stem for s in scripts), fake_vllm.records(environment), strict=True))

    return run


@pytest.mark.parametrize(
    ("address", "settings", "arguments", "status"),
    [
        ("192.0.2.1", {}, [], 2),
        ("192.0.2.1", {"VLLM_API_KEY": ""}, [], 2),
        ("127.0.0.1", {"MIXFLEET_HOST_IP": "0.0.0.0"}, [], 2),
        ("127.0.0.1", {}, [], 0),
        ("192.0.2.1", KEYS, [], 0),
        ("192.0.2.1", {}, ["--api-key", "secret"], 0),
        ("192.0.2.1", {"MIXFLEET_NO_AUTH": "1"}, [], 0),
    ],
)
def test_no_server_listens_beyond_loopback_without_a_key(
    tmp_path, model, address, settings, arguments, status
):
    plan = vllm_plan(model, {"a": {"cards": ["L4"], "address": address}}, pin(("a/0", 6)))
    write_files(tmp_path / "out", export_scripts(plan).files, {}, force=False)
    environment = {"PATH": os.environ["PATH"], "MIXFLEET_VLLM": "true"} | settings
    run = subprocess.run([tmp_path / "out" / "a.r0.sh", *arguments], env=environment, check=False)
    assert run.returncode == status


def test_scripts_start_each_node_with_its_cards_and_layers(started, fleet_wide, model):
    runs = started(fleet_wide, "--trust-remote-code")
    name_of = {replica.ranks[0].id: replica.name for replica in fleet_wide.replicas}
    head, tail = runs[f"big.{name_of['big/0']}-0"], runs[f"1e3.{name_of['big/0']}-1"]
    for rank, (node, own) in enumerate([(head, "127.0.0.2"), (tail, "127.0.0.1")]):
        assert (node["nnodes"], node["node_rank"], node["master_addr"]) == (2, rank, "127.0.0.2")
        assert (node["tensor_parallel_size"], node["pipeline_parallel_size"]) == (2, 2)
        assert node["environment"]["VLLM_PP_LAYER_PARTITION"] == "4,2"
        assert node["environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert node["environment"]["VLLM_HOST_IP"] == own
    assert head["environment"]["NCCL_SOCKET_IFNAME"] == "=eth1"
    assert tail["environment"]["GLOO_SOCKET_IFNAME"] == "lo"  # which holds its address
    assert head["master_port"] == tail["master_port"]
    first, second = (runs[f"mixed.{name_of[card]}"] for card in ("mixed/0", "mixed/1"))
    assert [run["environment"]["CUDA_VISIBLE_DEVICES"] for run in (first, second)] == ["0", UUID]
    assert first["port"] != second["port"]
    assert all(run["model"] == model and run["trust_remote_code"] for run in runs.values())

    routes = json.loads(export_scripts(fleet_wide).files["routes.json"])["replicas"]
    heads = {f"http://{run['host']}:{run['port']}" for run in (head, first, second)}
    assert {route["url"] for route in routes} == heads
    assert sum(route["share"] for route in routes) == pytest.approx(1, abs=1e-3)


def test_a_name_cannot_break_out_of_a_script(started, model):
    hosts = {HOST: {"cards": ["L4"], "interface": "e$(touch pwned)"}}
    plan = vllm_plan(model, hosts, pin((f"{HOST}/0", 6)))
    renamed = replace(plan.replicas[0], name="../x\ntouch pwned\n")
    (run,) = started(replace(plan, replicas=(renamed,))).values()
    assert run["served_model_name"] == model


def test_vllm_gets_the_planned_cache_and_no_card_more(started, model):
    limits = {"max_sequences": 64, "max_batch_tokens": 32, "kv_tokens": 65536}
    plan = vllm_plan(model, {"a": "2x L4"}, pin(("a/0", 1), ("a/1", 5), limits=limits))
    (run,) = started(plan).values()
    token_bytes = [layers * 2 * 4 * 128 * 2 for layers in (1, 5)]  # K and V, of 4 heads, in bf16
    blocks = min(run["kv_cache_memory_bytes"] // (128 * each) for each in token_bytes)
    assert 65536 <= (blocks - 1) * 128 < 65536 + 256
    assert (run["max_num_seqs"], run["max_model_len"]) == (64, 1024)
    for rank in plan.replicas[0].ranks:
        total_bytes = plan.fleet.cards[rank.id].type.memory_bytes
        assert run["gpu_memory_utilization"] * total_bytes <= rank.memory.used_bytes


def test_formats_and_speculation(started, model):
    pins = [
        pin(("a/0", 6), weights="fp8", kv="int8", speculation=Speculation("ngram", 3, 0.6)),
        pin(("a/1", 6), kv="fp8"),
        pin(("a/2", 6)),
    ]
    plan = vllm_plan(model, {"a": ["L4", "L4", "T4"]}, *pins)
    runs = {run["environment"]["CUDA_VISIBLE_DEVICES"]: run for run in started(plan).values()}
    formats = {n: (r["dtype"], r["quantization"], r["kv_cache_dtype"]) for n, r in runs.items()}
    assert formats == {
        "0": ("bfloat16", "fp8_per_tensor", "int8_per_token_head"),
        "1": ("bfloat16", None, "fp8"),
        "2": ("float16", None, None),
    }
    assert runs["0"]["speculative_config"].items() >= {"num_speculative_tokens": 3}.items()
    assert runs["2"]["speculative_config"] is None


def test_a_draft_model_is_named_and_must_divide_among_the_cards(started, model, tmp_path):
    def drafting(heads):
        sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 64}
        draft = load_model(write_model(tmp_path / "draft", num_hidden_layers=1, **sizes))
        replica = pin(("a/0,a/1", 6), speculation=Speculation(draft.source, 2, 0.6))
        return replace(vllm_plan(model, {"a": "2x L4"}, replica), draft_model=draft)

    assert "cannot be cut in 2" in capabilities_of((odd := drafting(3)).engine).plan_refusal(odd)
    plan = drafting(heads=4)
    (run,) = started(plan).values()
    assert run["speculative_config"] == {
        "method": "draft_model",
        "model": plan.draft_model.source,
        "num_speculative_tokens": 2,
    }


def test_a_host_with_more_stages_runs_more_nodes(model):
    stages = [("a/0", 2), ("a/1", 2), ("b/0", 2)]
    files = export_scripts(vllm_plan(model, {"a": "2x L4", "b": "L4"}, pin(*stages))).files
    scripts = [name for name in files if name.endswith(".sh")]
    assert scripts == ["a.r0-0.sh", "a.r0-1.sh", "b.r0-2.sh", "gateway.sh"]


def test_split_phases_get_their_roles_and_a_port_each(started, export, model):
    pins = [pin((f"a/{n}", 6), role=role) for n, role in enumerate(["prefill", "decode"])]
    runs = started(vllm_plan(model, {"a": "2x L4"}, *pins)).values()
    by_card = {run["environment"]["CUDA_VISIBLE_DEVICES"]: run for run in runs}
    roles = {card: run["kv_transfer_config"]["kv_role"] for card, run in by_card.items()}
    assert roles == {"0": "kv_producer", "1": "kv_consumer"}
    assert len({run["environment"]["VLLM_NIXL_SIDE_CHANNEL_PORT"] for run in runs}) == 2
    with pytest.raises(InputError, match="same activation and KV formats"):
        export(vllm_plan(model, {"a": ["L4", "T4"]}, *pins), "--to", "vllm")


def test_a_script_for_amd_cards_overrides_the_hosts_own_choice(started, model, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    cards = ["MI300X", {"type": "MI300X", "uuid": "66323463"}]
    runs = started(vllm_plan(model, {"a": cards}, pin(("a/0", 6)), pin(("a/1", 6))))
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        assert sorted(run["environment"][variable] for run in runs.values()) == ["0", "1"]


def test_a_script_picks_intel_cards_by_their_mask(started, model):
    cards = ["L4", "Arc Pro B60", {"type": "Arc Pro B60", "uuid": "86800be2"}]
    runs = started(vllm_plan(model, {"a": cards}, pin(("a/1", 6)), pin(("a/2", 6))))
    assert sorted(run["environment"]["ZE_AFFINITY_MASK"] for run in runs.values()) == ["0", "1"]


def test_cards_are_numbered_among_their_own_makers(started, model):
    cards = [CPU | {"memory": "8 GiB"}, "L4", "MI300X", "L4", "MI300X"]
    plan = vllm_plan(model, {"a": cards}, *(pin((f"a/{index}", 6)) for index in range(5)))
    runs = started(plan)
    environments = {r.ranks[0].id: runs[f"a.{r.name}"]["environment"] for r in plan.replicas}
    picked = [environments[f"a/{index}"].get("CUDA_VISIBLE_DEVICES") for index in range(5)]
    assert picked == [None, "0", "0", "1", "1"]


def test_a_given_address_is_listened_on(started, fleet_wide, monkeypatch):
    monkeypatch.setenv("MIXFLEET_HOST_IP", "127.0.0.9")
    runs = started(fleet_wide)
    assert {run["host"] for run in runs.values() if not run["node_rank"]} == {"127.0.0.9"}


def test_the_interface_that_holds_the_address_is_found(started, fleet_wide, tmp_path, monkeypatch):
    (ip := tmp_path / "ip").write_text(
        '#!/bin/sh\n[ "$*" = "-o address show to 192.0.2.7" ] && '
        "echo '3: enp5s0    inet 192.0.2.7/24 brd 192.0.2.255 scope global enp5s0'\n"
    )
    ip.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MIXFLEET_HOST_IP", "192.0.2.7")  # the stand-in exits before it uses this
    environment = started(fleet_wide)["1e3.r0-1"]["environment"]
    assert environment["GLOO_SOCKET_IFNAME"] == "enp5s0"
    assert environment["NCCL_SOCKET_IFNAME"] == "=enp5s0"


@pytest.mark.parametrize("name", [None, "chat"])
def test_the_gateways_script_finds_its_files_from_anywhere(export, fleet_wide, tmp_path, name):
    naming = ["--name", name, "--port", 9000] if name else []
    export(fleet_wide, "--to", "vllm", "-o", out := tmp_path / "my scripts", *naming)
    (program := tmp_path / "mixfleet").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    (script,) = out.glob("*gateway.sh")
    environment = os.environ | {"MIXFLEET_PROGRAM": str(program)}
    said = subprocess.check_output([script, "--no-auth"], env=environment, cwd="/", text=True)
    command, plan, flag, routes, *more = said.splitlines()
    assert (command, flag, more) == ("gateway", "--routes", [*map(str, naming[2:]), "--no-auth"])
    assert load_plan(plan).replicas == fleet_wide.replicas
    urls = [each["url"] for each in json.loads(Path(routes).read_text())["replicas"]]
    ports = [int(url.rpartition(":")[2]) for url in urls]
    assert ports == ([9001, 9001, 9005] if name else [8100, 8100, 8101])


def test_plain_scripts_do_not_replace_another_models(fleet_wide, tmp_path):
    require_same_model(tmp_path, "org/other")
    write_files(tmp_path, export_scripts(fleet_wide).files, {}, force=False)
    require_same_model(tmp_path, fleet_wide.model.source)
    with pytest.raises(InputError, match="Give --name"):
        require_same_model(tmp_path, "org/other")
