"""`mixfleet export`: its names, its files and its refusals, whatever the target."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import yaml
from exports import KEYS, wide_plan
from hypothesis import given, settings
from hypothesis import strategies as st
from small_fleets import write_model
from vllm_plans import pin, vllm_plan

from mixfleet.api.export.names import checked_name, default_name, object_name, replica_label
from mixfleet.api.export.scripts import export_scripts
from mixfleet.common.errors import InputError

SERVICES = ["kubernetes", "compose", "systemd"]
TEXTS = st.text("aA0-_./é \n", max_size=60)


def named(fleet, source):
    only = SimpleNamespace(model=SimpleNamespace(source=source))
    return default_name(SimpleNamespace(fleet=SimpleNamespace(name=fleet), models=[only]))


def test_the_default_name_holds_the_fleets_and_the_models():
    assert re.fullmatch(r"support-desk-qwen3-32b-\w{6}", named("support-desk", "Qwen/Qwen3-32B"))
    assert re.fullmatch(r"fleet-7-my-model-\w{6}", named("7", "/data/My_Model/config.json"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), unique=True))
def test_names_are_labels_and_stay_apart(cases):
    names = [
        object_name(checked_name(named(fleet, model)), replica_label(replica), "lws")
        for fleet, model, replica in cases
    ]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,48}[a-z0-9]", name) for name in names)


@pytest.mark.parametrize("to", SERVICES)
def test_two_models_share_a_folder(export, fleet_wide, tmp_path, to):
    arguments = ("--to", to, "-o", out := tmp_path / "out")
    export(fleet_wide, *arguments)
    first = {path: path.read_text() for path in out.iterdir()}
    second = export(wide_plan(write_model(tmp_path / "other")), *arguments)
    assert {path: path.read_text() for path in first} == first
    assert len([*out.iterdir()]) == 2 * len(first) - 2  # the image's two files serve both
    assert "still holds" not in second.stderr


def test_two_deployments_on_one_host_have_no_port_in_common(export, fleet_wide):
    def ports(name):
        printed = export(fleet_wide, "--to", "systemd", "--name", name).stdout
        return set(re.findall(r"port[ =](\d+)", printed))

    assert len(ports("chat")) == len(ports("code")) == 5
    assert not ports("chat") & ports("code")


@pytest.mark.parametrize("to", [*SERVICES, "vllm"])
def test_a_hub_model_is_fixed_to_a_commit_and_no_key_is_written(
    export, fleet_wide, monkeypatch, to
):
    commit = "0123abcd" * 5
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(sha=commit))
    for name, key in (KEYS | {"HF_TOKEN": "key-of-the-hub"}).items():
        monkeypatch.setenv(name, key)
    plan = replace(fleet_wide, model=replace(fleet_wide.model, source="acme/chat"))
    text = export(plan, "--to", to).stdout
    assert len(re.findall(rf"--revision[-\s']+{commit}", text)) == 4  # one for each node
    assert re.search(rf'"revision[": \\]+{commit}', text)  # in the gateway's plan
    assert "key-of-the" not in text


def test_a_hub_model_with_no_commit_gets_a_warning(export, fleet_wide, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    plan = replace(fleet_wide, model=replace(fleet_wide.model, source="acme/chat"))
    assert "which commit of acme/chat" in export(plan, "--to", "systemd").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to systemd --name Chat", "lower-case"),
        ("--to systemd --name ../x", "lower-case"),
        ("--to systemd --name=", "lower-case"),
        (f"--to kubernetes --name {'a' * 43}", "up to 42"),
        ("--to kubernetes --namespace my_team", "lower-case"),
        ("--to compose --namespace team", "goes with --to kubernetes"),
        ("--to systemd --image x", "goes with --to kubernetes or compose"),
        ("--to kubernetes --port 9000", "goes with"),
        ("--to ray --name x", "goes with"),
        ("--to compose --port 65530", "up to 65538"),
    ],
)
def test_bad_flags_are_refused(export, fleet_wide, arguments, message):
    with pytest.raises(InputError, match=message):
        export(fleet_wide, *arguments.split())


@pytest.mark.parametrize("to", ["compose", "systemd"])
def test_it_says_that_gpus_are_not_reserved(export, fleet_wide, to):
    assert "cannot reserve GPUs" in export(fleet_wide, "--to", to).stderr


def test_the_plans_own_folder_can_take_the_export(export, fleet_wide, tmp_path):
    export(fleet_wide, "--to", "vllm", "-o", tmp_path)
    assert "mixfleet_checksum" not in Path(tmp_path, "plan.json").read_text()


def test_units_of_an_earlier_plan_are_named(export, fleet_wide, model, tmp_path):
    arguments = ("--to", "systemd", "--name", "x", "-o", tmp_path / "out")
    export(fleet_wide, *arguments)
    smaller = vllm_plan(model, {"mixed": "2x L4"}, pin(("mixed/0", 6)), pin(("mixed/1", 6)))
    stale = re.search(r"still holds (.*)\.", export(smaller, *arguments).stderr)[1]
    units = ["1e3.r0-1.service", "1e3.target", "big.r0-0.service", "big.target", "mixed.r2.service"]
    assert stale.split(", ") == [f"x.{unit}" for unit in units]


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
    assert {path.name: path.read_text() for path in out.iterdir()} == export_scripts(
        fleet_wide
    ).files


def test_without_a_folder_it_prints(export, fleet_wide):
    printed = export(fleet_wide, "--to", "kubernetes").stdout
    assert all("kind" in document for document in yaml.safe_load_all(printed))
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


@pytest.mark.parametrize("to", ["vllm", "ray", "systemd", "compose"])
@pytest.mark.parametrize(
    ("name", "address", "warned"),
    [("my box", None, True), ("007", None, True), ("my box", "gpu01", False), ("a", None, False)],
)
def test_a_name_that_cannot_resolve_gets_a_warning(export, model, to, name, address, warned):
    hosts = {name: {"cards": "L4", "address": address}, "b": "L4"}
    plan = vllm_plan(model, hosts, pin((f"{name}/0", 3), ("b/0", 3)))
    assert ("Give it an 'address'" in export(plan, "--to", to).stderr) == warned


def test_another_plans_scripts_are_named(export, fleet_wide, model, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "mine.sh").write_text("true")
    for target in ("vllm", "ray"):
        assert "still holds" not in export(fleet_wide, "--to", target, "-o", out).stderr
    smaller = vllm_plan(model, {"a": {"cards": "L4"}}, pin(("a/0", 6)))
    warning = export(smaller, "--to", "vllm", "-o", out, "--force").stderr
    stale = ["1e3.r0-1.sh", "big.r0-0.sh", "mixed.r1.sh", "mixed.r2.sh"]
    assert re.findall(r"\S+\.sh", warning) == stale
