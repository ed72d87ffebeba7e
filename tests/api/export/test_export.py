"""`mixfleet export`: scripts are run by a real shell, and manifests meet Kubernetes' schema."""

import json
import os
import re
import subprocess
from dataclasses import replace

import fake_vllm
import kubernetes_validate
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from small_fleets import write_model
from typer.testing import CliRunner
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.api.cli.app import app
from mixfleet.api.export.files import safe_name
from mixfleet.api.export.kubernetes import NVIDIA_IMAGE, kubernetes_files
from mixfleet.api.export.scripts import vllm_scripts
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import save_plan
from mixfleet.planner.plan.placement import Speculation

AWKWARD = 'it\'s "$(touch pwned)" `touch pwned` $$; #é'
UUID = "GPU-8f6d2c1e-0b3a-4c5d-9e7f-123456789abc"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / AWKWARD)


@pytest.fixture(scope="module")
def fleet_wide(model):
    """A pipeline over two hosts, and two replicas on a third whose cards differ."""
    hosts = {
        "big": {"cards": "2x L40S", "address": "127.0.0.2", "interface": "eth1"},
        "1e3": {"cards": "2x L4", "address": "localhost"},
        "mixed": {"cards": ["A10", {"type": "L4", "uuid": UUID}], "address": "127.0.0.3"},
    }
    pins = [pin(("big/0,big/1", 4), ("1e3/0,1e3/1", 2))]
    pins += [pin((f"mixed/{index}", 6)) for index in range(2)]
    return vllm_plan(model, hosts, *pins, name=AWKWARD)


@pytest.fixture
def export(tmp_path):
    def run(plan, *arguments):
        save_plan(plan, tmp_path / "plan.json")
        words = ["export", tmp_path / "plan.json", *arguments]
        return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)

    return run


@pytest.fixture
def started(tmp_path, export):
    """What vLLM is given by each of a plan's scripts, by the script's name."""

    def run(plan, *arguments):
        environment = fake_vllm.install(tmp_path) | {"FAKE_VLLM_AT_START": "exit"}
        export(plan, "--to", "vllm", "-o", tmp_path / "out")
        scripts = sorted((tmp_path / "out").glob("*.sh"))
        for script in scripts:
            subprocess.run(
                [script, *arguments], env=os.environ | environment, cwd=tmp_path, check=True
            )
        assert not (tmp_path / "pwned").exists()
        return dict(zip((s.stem for s in scripts), fake_vllm.records(environment), strict=True))

    return run


def manifests(plan, *images):
    (text,) = kubernetes_files(plan, images).values()
    documents = list(yaml.safe_load_all(text))
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", document["metadata"]["name"])
    assert len({(d["kind"], d["metadata"]["name"]) for d in documents}) == len(documents)
    return documents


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
    assert head["master_port"] == tail["master_port"]
    first, second = (runs[f"mixed.{name_of[card]}"] for card in ("mixed/0", "mixed/1"))
    assert [run["environment"]["CUDA_VISIBLE_DEVICES"] for run in (first, second)] == ["0", UUID]
    assert first["port"] != second["port"]
    assert all(run["model"] == model and run["trust_remote_code"] for run in runs.values())

    routes = json.loads(vllm_scripts(fleet_wide)["routes.json"])["replicas"]
    heads = {f"http://{run['host']}:{run['port']}" for run in (head, first, second)}
    assert {route["url"] for route in routes} == heads
    assert sum(route["share"] for route in routes) == pytest.approx(1, abs=1e-3)


def test_a_name_cannot_break_out_of_a_script(started, model):
    hosts = {AWKWARD: {"cards": ["L4"], "interface": "e$(touch pwned)"}}
    plan = vllm_plan(model, hosts, pin((f"{AWKWARD}/0", 6)))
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


def test_a_draft_model_is_named_and_must_divide_among_the_cards(model, tmp_path):
    def drafting(heads):
        sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 64}
        draft = load_model(write_model(tmp_path / "draft", num_hidden_layers=1, **sizes))
        replica = pin(("a/0,a/1", 6), speculation=Speculation(draft.source, 2, 0.6))
        return replace(vllm_plan(model, {"a": "2x L4"}, replica), draft_model=draft)

    assert "cannot be cut in 2" in capabilities_of(load_engine("vllm")).plan_refusal(
        drafting(heads=3)
    )
    plan = drafting(heads=4)
    assert capabilities_of(plan.engine).plan_refusal(plan) is None
    (pod,) = (d["spec"]["template"]["spec"] for d in manifests(plan) if d["kind"] == "Deployment")
    assert fake_vllm.parse(pod["containers"][0]["args"], {}).speculative_config == {
        "method": "draft_model",
        "model": plan.draft_model.source,
        "num_speculative_tokens": 2,
    }
    assert {"name": "draft", "hostPath": {"path": plan.draft_model.source}} in pod["volumes"]


def test_a_host_with_more_stages_runs_more_nodes(model):
    stages = [("a/0", 2), ("a/1", 2), ("b/0", 2)]
    files = vllm_scripts(vllm_plan(model, {"a": "2x L4", "b": "L4"}, pin(*stages)))
    assert [*files] == ["a.r0-0.sh", "a.r0-1.sh", "b.r0-2.sh", "routes.json"]


def test_split_phases_get_their_roles_and_a_port_each(started, export, model):
    pins = [pin((f"a/{n}", 6), role=role) for n, role in enumerate(["prefill", "decode"])]
    runs = started(vllm_plan(model, {"a": "2x L4"}, *pins)).values()
    by_card = {run["environment"]["CUDA_VISIBLE_DEVICES"]: run for run in runs}
    roles = {card: run["kv_transfer_config"]["kv_role"] for card, run in by_card.items()}
    assert roles == {"0": "kv_producer", "1": "kv_consumer"}
    assert len({run["environment"]["VLLM_NIXL_SIDE_CHANNEL_PORT"] for run in runs}) == 2
    with pytest.raises(InputError, match="same activation and KV formats"):
        export(vllm_plan(model, {"a": ["L4", "T4"]}, *pins), "--to", "vllm")


def test_manifests_meet_the_schema_and_join_up(fleet_wide, model):
    documents = manifests(fleet_wide)
    pods = [d["spec"]["template"] for d in documents if d["kind"] == "Deployment"]
    services = {d["metadata"]["name"]: d["spec"] for d in documents if d["kind"] == "Service"}
    on = {pod["spec"]["nodeSelector"]["kubernetes.io/hostname"]: pod for pod in pods}
    assert len(pods) == 4 and on.keys() == {"big", "1e3", "mixed"}
    for service in services.values():
        assert sum(service["selector"] == pod["metadata"]["labels"] for pod in pods) == 1
    for host, pod in on.items():
        (container,) = pod["spec"]["containers"]
        environment = {each["name"]: each.get("value") for each in container["env"]}
        assert not any("$(" in word.replace("$$", "") for word in container["args"])
        flags = fake_vllm.parse([w.replace("$$", "$") for w in container["args"]], environment)
        assert flags.model == model in [each["mountPath"] for each in container["volumeMounts"]]
        if host == "mixed":
            assert environment["CUDA_VISIBLE_DEVICES"] in ("0", UUID)
        else:
            assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
            assert services[flags.master_addr]["selector"] == on["big"]["metadata"]["labels"]
            assert ("readinessProbe" in container) != flags.headless


def test_text_that_kubernetes_would_take_for_a_number_is_quoted(fleet_wide):
    assert "hostname: '1e3'" in kubernetes_files(fleet_wide)["mixfleet.yaml"]


def test_what_kubernetes_cannot_be_given(model):
    amd = vllm_plan(model, {"a": "MI300X"}, pin(("a/0", 6)))
    with pytest.raises(InputError, match="--image"):
        manifests(amd)
    assert "amd.com/gpu" in json.dumps(manifests(amd, "rocm"))
    cpu = vllm_plan(model, {"a": [CPU | {"memory": "8 GiB"}]}, pin(("a/0", 6)))
    assert "/gpu" not in json.dumps(manifests(cpu, "cpu"))
    with pytest.raises(InputError, match="cannot be a Kubernetes node"):
        manifests(vllm_plan(model, {"my box": "L4"}, pin(("my box/0", 6))))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.text("aA0-_.é \n", max_size=40), max_size=3).map(tuple), unique=True))
def test_safe_names_are_labels_and_stay_apart(lists):
    names = [safe_name("vllm", *parts) for parts in lists]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,50}[a-z0-9]", name) for name in names)


def test_nothing_of_the_users_is_overwritten(export, fleet_wide, tmp_path):
    arguments = ("--to", "vllm", "-o", out := tmp_path / "out")
    export(fleet_wide, *arguments)
    export(fleet_wide, *arguments)  # the same again is no conflict
    edited, missing = sorted(out.glob("*.sh"))[:2]
    edited.write_text("mine")
    missing.unlink()
    with pytest.raises(InputError, match=f"{edited.name}.*--force"):
        export(fleet_wide, *arguments)
    assert edited.read_text() == "mine" and not missing.exists()
    with pytest.raises(InputError, match="Cannot write"):
        export(fleet_wide, "--to", "vllm", "-o", edited)
    export(fleet_wide, *arguments, "--force")
    assert {path.name: path.read_text() for path in out.iterdir()} == vllm_scripts(fleet_wide)


def test_without_a_folder_it_prints(export, fleet_wide):
    printed = export(fleet_wide, "--to", "kubernetes").stdout
    assert list(yaml.safe_load_all(printed)) == manifests(fleet_wide)
    files = json.loads(export(fleet_wide, "--to", "ray", "--json").stdout)["files"]
    assert sum("ray start" in text for name, text in files.items() if name.endswith(".sh")) == 3


def test_plans_that_vllm_cannot_run_are_refused(export, model):
    hosts, pinned = {"a": "L4"}, pin(("a/0", 6))
    with pytest.raises(InputError, match="--engine vllm"):
        export(vllm_plan(model, hosts, pinned, engine="native"), "--to", "kubernetes")
    with pytest.raises(InputError, match="only from a checkpoint"):
        export(vllm_plan(model, hosts, pinned | {"weights": "int4"}), "--to", "vllm")
    with pytest.raises(InputError, match="one TP degree"):
        export(vllm_plan(model, {"a": "3x L4"}, pin(("a/0,a/1", 3), ("a/2", 3))), "--to", "vllm")


@pytest.mark.parametrize("to", ["vllm", "ray"])
@pytest.mark.parametrize(
    ("name", "address", "warned"),
    [("my box", None, True), ("007", None, True), ("my box", "gpu01", False), ("a", None, False)],
)
def test_a_name_that_cannot_resolve_gets_a_warning(export, model, to, name, address, warned):
    hosts = {name: {"cards": "L4", "address": address}, "b": "L4"}
    plan = vllm_plan(model, hosts, pin((f"{name}/0", 3), ("b/0", 3)))
    assert ("Give it an 'address'" in export(plan, "--to", to).stderr) == warned


def test_a_radeon_is_not_taken_for_an_nvidia_card(model):
    plan = vllm_plan(model, {"a": {"cards": "RX 7900 XTX"}}, pin(("a/0", 6)))
    with pytest.raises(InputError, match="--image"):
        manifests(plan)
    assert "nvidia" not in json.dumps(manifests(plan, "rocm"))


def test_a_script_for_amd_cards_overrides_the_hosts_own_choice(started, model, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    cards = ["MI300X", {"type": "MI300X", "uuid": "66323463"}]
    runs = started(vllm_plan(model, {"a": cards}, pin(("a/0", 6)), pin(("a/1", 6))))
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        assert sorted(run["environment"][variable] for run in runs.values()) == ["0", "1"]


def test_cards_are_numbered_among_their_own_makers(started, model):
    cards = [CPU | {"memory": "8 GiB"}, "L4", "MI300X", "L4", "MI300X"]
    plan = vllm_plan(model, {"a": cards}, *(pin((f"a/{index}", 6)) for index in range(5)))
    runs = started(plan)
    environments = {r.ranks[0].id: runs[f"a.{r.name}"]["environment"] for r in plan.replicas}
    picked = [environments[f"a/{index}"].get("CUDA_VISIBLE_DEVICES") for index in range(5)]
    assert picked == [None, "0", "0", "1", "1"]


def test_each_kind_of_device_gets_its_own_image(model):
    def images(*flags):
        pods = (d["spec"]["template"] for d in manifests(plan, *flags) if d["kind"] == "Deployment")
        containers = (pod["spec"]["containers"][0] for pod in pods)
        return {next(iter(c["resources"]["limits"])): c["image"] for c in containers}

    plan = vllm_plan(model, {"a": "L4", "b": "MI300X"}, pin(("a/0", 6)), pin(("b/0", 6)))
    assert images("rocm=red") == {"nvidia.com/gpu": NVIDIA_IMAGE, "amd.com/gpu": "red"}
    assert images("rocm=red", "cuda=green") == {"nvidia.com/gpu": "green", "amd.com/gpu": "red"}
    for flags, message in {
        (): "Give --image rocm=NAME",
        ("red",): "takes .*rocm=NAME",
        ("amd=red",): "takes .*rocm=NAME",
        ("rocm=",): "takes .*rocm=NAME",
        ("rocm=red", "rocm=blue"): "two images for rocm",
    }.items():
        with pytest.raises(InputError, match=message):
            images(*flags)


def test_a_given_address_is_listened_on(started, fleet_wide, monkeypatch):
    monkeypatch.setenv("MIXFLEET_HOST_IP", "127.0.0.9")
    runs = started(fleet_wide)
    assert {run["host"] for run in runs.values() if not run["node_rank"]} == {"127.0.0.9"}


def test_another_plans_scripts_are_named(export, fleet_wide, model, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "mine.sh").write_text("true")
    for target in ("vllm", "ray"):
        assert "still holds" not in export(fleet_wide, "--to", target, "-o", out).stderr
    smaller = vllm_plan(model, {"a": {"cards": "L4"}}, pin(("a/0", 6)))
    warning = export(smaller, "--to", "vllm", "-o", out, "--force").stderr
    assert set(re.findall(r"\S+\.sh", warning)) == vllm_scripts(fleet_wide).keys() - {"routes.json"}
