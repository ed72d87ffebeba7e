"""`export --to kubernetes`: a real API server and scheduler judge the manifests."""

import base64
import json
import os
import random
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import fake_vllm
import kubernetes_validate
import psutil
import pytest
import yaml
from exports import KEYS, UUID, container_process, install_vllm, two_models, wide_plan
from kube import control_plane
from manual import ROOT, blocks
from serving import wait_for
from small_fleets import write_model
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.api.export.containers import NVIDIA_IMAGE
from mixfleet.api.export.kubernetes.manifests import export_kubernetes
from mixfleet.api.export.names import replica_label
from mixfleet.common.errors import InputError
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import load_plan

ALL_KINDS = "deployments,leaderworkersets,services,configmaps,networkpolicies,poddisruptionbudgets"


def manifests(plan, *images):
    return list(yaml.safe_load_all(export_kubernetes(plan, "x", None, images).files["x.yaml"]))


def templates(plan, *images, component=None):
    found = []
    for spec in (document.get("spec", {}) for document in manifests(plan, *images)):
        holder = spec.get("leaderWorkerTemplate", spec)
        found += (value for key, value in holder.items() if key.lower().endswith("template"))
    return [each for each in found if component in (None, component_of(each))]


def component_of(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def gpus_of(pod):
    return int(container_of(pod)["resources"].get("limits", {}).get("nvidia.com/gpu", 0))


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def deep_plan(model):
    """r0 has two workers on b and one on c, and so has r1 the other way round. d's cards differ."""
    hosts = {"a": "2x L4", "b": "3x L4", "c": "3x L4", "d": ["A10", "L4"]}
    first = pin(("a/0", 1), ("b/0", 1), ("b/1", 2), ("c/0", 2))
    second = pin(("a/1", 1), ("c/1", 1), ("c/2", 2), ("b/2", 2))
    return vllm_plan(model, hosts, first, second, pin(("d/0", 6)), pin(("d/1", 6)))


def large(plan):
    """A plan of more than 1 MiB, which does not compress to fit one ConfigMap either."""
    notes = (base64.b64encode(random.Random(0).randbytes(2**18)).decode(), 'é"<' * 2**18)
    return replace(plan, notes=notes)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def apply(cluster, export, request):
    """Applies a plan to the test's own namespace, and returns that."""
    namespace = re.sub("_", "-", request.node.name)[:60].strip("-")
    cluster.kubectl("create", "namespace", namespace)

    def run(plan, *flags, kubectl=()):
        text = export(plan, "--to", "kubernetes", "--namespace", namespace, *flags).stdout
        cluster.kubectl("apply", "--validate=strict", "-f", "-", *kubectl, text=text)
        return namespace

    return run


@pytest.mark.slow
def test_a_second_model_changes_nothing_of_the_first(cluster, apply, fleet_wide, tmp_path):
    def objects():
        listed = cluster.get(ALL_KINDS, namespace)
        return {(each["kind"], each["metadata"]["name"]): each for each in listed}

    namespace = apply(fleet_wide)
    first = objects()
    apply(wide_plan(write_model(tmp_path / "other")))
    both = objects()
    assert len(both) == 2 * len(first) and all(both[key] == first[key] for key in first)

    cluster.create_pods(namespace)
    pods = cluster.get("pods", namespace)
    for (kind, name), service in both.items():
        if kind == "Service":
            chosen = [pod for pod in pods if selects(service["spec"]["selector"], pod)]
            assert len(chosen) == (2 if name.endswith("gateway") else 1)
            assert all(pod["metadata"]["name"].startswith(name) for pod in chosen)
            assert all(container_of(pod)["ports"][0]["containerPort"] == 8000 for pod in chosen)
        elif kind == "ConfigMap" and name.endswith("routes"):
            for route in json.loads(service["data"]["routes.json"])["replicas"]:
                assert ("Service", re.fullmatch("http://(.*):8000", route["url"])[1]) in both
    cluster.kubectl("delete", "pods", "--all", "-n", namespace, "--wait=false")


@pytest.mark.slow
def test_the_scheduler_puts_every_node_on_its_planned_host(cluster, apply, model):
    gpus = {"a": 2, "b": 3, "c": 3, "d": 2}
    cluster.add_nodes(gpus | {"spare": 8})
    namespace = apply(deep_plan(model), "--name", name := "n" * 42)
    cluster.create_pods(namespace)

    def scheduled():
        pods = cluster.get("pods", namespace)
        return all("nodeName" in pod["spec"] for pod in pods) and pods

    pods = {pod["metadata"]["name"]: pod for pod in wait_for(scheduled)}
    on = {name: pod["spec"]["nodeName"] for name, pod in pods.items()}
    assert [on[f"{name}-r0-lws-0-{index}"] for index in range(4)] == list("abbc")
    assert [on[f"{name}-r1-lws-0-{index}"] for index in range(4)] == list("accb")
    assert on[f"{name}-r2-0"] == on[f"{name}-r3-0"] == "d"
    assert {on[f"{name}-gateway-{index}"] for index in range(2)} <= gpus.keys()  # for the tokenizer
    reserved = {host: sum(gpus_of(pods[n]) for n in pods if on[n] == host) for host in gpus}
    assert reserved == gpus


@pytest.mark.slow
def test_a_large_plan_is_applied_and_reaches_the_gateway_whole(
    cluster, apply, fleet_wide, tmp_path
):
    namespace = apply(plan := large(fleet_wide), "--name", "x")
    (deployment,) = cluster.get(
        "deployments", namespace, "--field-selector=metadata.name=x-gateway"
    )
    pod = deployment["spec"]["template"]
    config_maps = {each["metadata"]["name"]: each for each in cluster.get("cm", namespace)}
    (mounted := tmp_path / "mounted").mkdir()
    for source in pod["spec"]["volumes"][0]["projected"]["sources"]:
        config_map = config_maps[source["configMap"]["name"]]
        for name, text in config_map.get("data", {}).items():
            (mounted / name).write_text(text)
        for name, encoded in config_map.get("binaryData", {}).items():
            (mounted / name).write_bytes(base64.b64decode(encoded))
    assert len([*mounted.glob("plan.json.gz.*")]) > 1

    (program := tmp_path / "mixfleet").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    process = container_process(container_of(pod))
    process = process.moved({"/tmp/": f"{tmp_path}/unpacked-", "/etc/mixfleet": mounted})
    started = process.start(install_vllm(tmp_path), stdout=subprocess.PIPE, text=True)
    _, plan_path, _, routes_path, *_ = started.communicate()[0].splitlines()
    assert load_plan(plan_path).notes == plan.notes
    assert routes_path == str(mounted / "routes.json")


@pytest.mark.slow
def test_a_new_plan_is_applied_over_the_old(cluster, apply, model):
    """Selectors cannot change, and the manual's way to remove what is left must work."""
    apply(deep_plan(model), "--name", "x")
    roles = [pin((f"d/{n}", 6), role=role) for n, role in enumerate(["prefill", "decode"] * 2)]
    new = vllm_plan(model, {"d": "4x L4"}, *roles)
    commands = (c for b in blocks(ROOT / "docs/deploying.md") for c in b.commands)
    (words,) = (command.words for command in commands if "--prune" in command.words)
    flags = [word.replace("=chat", "=x") for word in words[words.index("--prune") :]]
    namespace = apply(new, "--name", "x", kubectl=flags)
    left = {(each["kind"], each["metadata"]["name"]) for each in cluster.get(ALL_KINDS, namespace)}
    assert left == {(each["kind"], each["metadata"]["name"]) for each in manifests(new)}


def test_manifests_meet_the_schema_of_the_oldest_release(fleet_wide):
    for document in manifests(fleet_wide):
        if document["kind"] != "LeaderWorkerSet":
            kubernetes_validate.validate(document, "1.33", strict=True)


@pytest.fixture
def started(tmp_path):
    """What vLLM is given in a pod."""
    environment = install_vllm(tmp_path) | {"FAKE_VLLM_AT_START": "exit"}

    def run(pod, index=0):
        injected = {"LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": str(index)}
        process = container_process(container_of(pod), injected)
        assert process.start(environment, cwd=tmp_path).wait() == 0
        assert not (tmp_path / "pwned").exists()
        return fake_vllm.records(environment)[-1]

    return run


def test_each_pod_starts_its_own_node(started, fleet_wide, model):
    head, first, second = map(started, templates(fleet_wide, component="server"))
    (worker,) = (started(pod, 1) for pod in templates(fleet_wide, component="worker"))
    for rank, node in enumerate([head, worker]):
        assert (node["nnodes"], node["node_rank"], node["master_addr"]) == (2, rank, "leader")
        assert node["environment"]["GLOO_SOCKET_IFNAME"] == "eth0"
        assert "CUDA_VISIBLE_DEVICES" not in node["environment"]  # the device plugin chooses
    assert [run["environment"]["CUDA_VISIBLE_DEVICES"] for run in (first, second)] == ["0", UUID]
    assert {run["model"] for run in (head, worker, first, second)} == {model}
    for pod in templates(fleet_wide):
        if component_of(pod) in ("server", "worker", "gateway"):
            assert model in [each["mountPath"] for each in container_of(pod)["volumeMounts"]]


def test_workers_of_one_template_pick_their_own_cards(started, model):
    """c's cards differ, so r0's workers on b must pick too, and so must r1, which is also on b."""
    hosts = {"a": "L4", "b": "2x L4", "c": ["A10", {"type": "L4", "uuid": UUID}]}
    pins = pin(("a/0", 2), ("b/1", 2), ("c/1", 2)), pin(("b/0", 6))
    plan = vllm_plan(model, hosts, *pins)
    (workers,) = templates(plan, component="worker")
    runs = [started(workers, index) for index in (1, 2)]
    picked = [(run["node_rank"], run["environment"]["CUDA_VISIBLE_DEVICES"]) for run in runs]
    assert picked == [(1, "1"), (2, UUID)]
    head, alone = templates(plan, component="server")
    assert started(alone)["environment"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert [gpus_of(pod) for pod in (head, workers, alone)] == [1, 0, 0]
    (reservation,) = templates(plan, component="gpu-reservation")
    assert (gpus_of(reservation), *reservation["spec"]["nodeSelector"].values()) == (2, "b")
    assert "no GPUs are reserved on c." in export_kubernetes(plan, "x").warnings[0]


def test_nodes_on_a_host_of_unlike_cards_share_a_pod_and_end_together(model, tmp_path):
    """Tensor parallelism over cards of two generations, which vLLM takes for two nodes."""
    plan = vllm_plan(model, {"a": ["A10", "L4"]}, pin(("a/1,a/0", 6)))
    assert "LeaderWorkerSet" not in [each["kind"] for each in manifests(plan)]
    (pod,) = templates(plan, component="server")
    assert container_of(pod)["resources"] == {"requests": {"cpu": 4, "memory": "10Gi"}}
    process, environment = container_process(container_of(pod)), install_vllm(tmp_path)
    process = process.moved({"0.0.0.0": "127.0.8.1", "127.0.0.1": "127.0.8.1"})
    with process.start(environment, process_group=0) as shell:
        try:
            wait_for(lambda: len(fake_vllm.records(environment)) == 2)
            head, worker = psutil.Process(shell.pid).children()
            worker.kill()
            assert shell.wait() != 0 and not head.is_running()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # as the container's end would
    runs = fake_vllm.records(environment)
    cards = {run["node_rank"]: run["environment"]["CUDA_VISIBLE_DEVICES"] for run in runs}
    assert cards == {0: "1", 1: "0"}


def test_it_says_when_stages_on_one_host_are_in_separate_pods(model, fleet_wide):
    assert "of r0, r1 share a host" in export_kubernetes(deep_plan(model), "x").warnings[0]
    assert export_kubernetes(fleet_wide, "x", None, ["gateway=mine"]).warnings == []


def test_no_server_starts_without_a_key(fleet_wide, tmp_path):
    environment = install_vllm(tmp_path) | {"FAKE_VLLM_AT_START": "exit"}
    for pod in templates(fleet_wide, component="server"):
        process = container_process(container_of(pod))
        assert process.environment["VLLM_API_KEY"] == KEYS["VLLM_API_KEY"]
        process.environment["VLLM_API_KEY"] = ""
        assert process.start(environment).wait() != 0
    assert fake_vllm.records(environment) == []
    keys = [each for pod in templates(fleet_wide) for each in container_of(pod).get("env", [])]
    sources = [each["valueFrom"]["secretKeyRef"] for each in keys if each["name"] in KEYS]
    assert [source["optional"] for source in sources] == [False] * 5


def test_probes_run_a_step_and_outwait_a_slow_one(model):
    hosts = {"a": "L4", "b": [CPU | {"memory": "8 GiB"}]}
    limits = {"max_batch_tokens": 1024}
    plan = vllm_plan(model, hosts, pin(("a/0", 6)), pin(("b/0", 6), limits=limits))
    patience = []
    for container in map(container_of, templates(plan, "cpu=c", component="server")):
        start, live = container["startupProbe"], container["livenessProbe"]
        assert start["periodSeconds"] * start["failureThreshold"] == 3600
        step_s = re.fullmatch(r"/health_generate\?timeout_s=(\d+)", live["httpGet"]["path"])[1]
        assert 60 <= int(step_s) < live["timeoutSeconds"]
        patience.append(int(step_s))
    assert patience[0] < patience[1]


def test_only_pods_that_answer_have_a_role(model):
    pins = pin(("a/0", 3), ("b/0", 3), role="prefill"), pin(("c/0", 6), role="decode")
    pods = templates(vllm_plan(model, dict.fromkeys("abc", "L4"), *pins))
    roles = [(component_of(pod), pod["metadata"]["labels"].get("llm-d.ai/role")) for pod in pods]
    assert roles == [
        ("server", "prefill"),
        ("worker", None),
        ("server", "decode"),
        ("gateway", None),
    ]


def test_a_draft_is_mounted_and_a_snapshot_with_its_blobs(tmp_path, model):
    (snapshots := tmp_path / "models--acme--chat" / "snapshots").mkdir(parents=True)
    snapshot = write_model(snapshots / "0123")
    plan = replace(vllm_plan(snapshot, {"a": "L4"}, pin(("a/0", 6))), draft_model=load_model(model))
    (pod,) = templates(plan, component="server")
    folders = [each["hostPath"]["path"] for each in pod["spec"]["volumes"][-2:]]
    assert folders == [model, str(snapshots.parent)]


def test_text_that_kubernetes_would_take_for_a_number_is_quoted(fleet_wide):
    assert "hostname: '1e3'" in export_kubernetes(fleet_wide, "x").files["x.yaml"]


def test_what_kubernetes_cannot_be_given(model):
    with pytest.raises(InputError, match="cannot be a Kubernetes node"):
        manifests(vllm_plan(model, {"my box": "L4"}, pin(("my box/0", 6))))
    with pytest.raises(InputError, match="only NVIDIA's by name"):
        manifests(vllm_plan(model, {"a": ["MI300X", "RX 7900 XTX"]}, pin(("a/0", 6))), "rocm=red")


def test_each_kind_of_device_gets_its_own_image_and_resource(model):
    def images(*flags):
        containers = map(container_of, templates(plan, "cpu=grey", *flags, component="server"))
        return {c["image"]: [*c["resources"].get("limits", {})] for c in containers}

    cards = ["L4", "RX 7900 XTX", CPU | {"memory": "8 GiB"}]
    plan = vllm_plan(model, {"a": cards}, *(pin((f"a/{index}", 6)) for index in range(3)))
    others = {"red": ["amd.com/gpu"], "grey": []}
    assert images("rocm=red") == {NVIDIA_IMAGE: ["nvidia.com/gpu"], **others}
    assert images("rocm=red", "cuda=green") == {"green": ["nvidia.com/gpu"], **others}
    (gateway,) = templates(plan, "rocm=red", "cpu=grey", "gateway=mine", component="gateway")
    assert container_of(gateway)["image"] == "mine"
    for flags, message in {
        (): "Give --image rocm=NAME",
        ("red",): "takes .*rocm=NAME",
        ("amd=red",): "takes .*rocm=NAME",
        ("rocm=",): "takes .*rocm=NAME",
        ("rocm=red", "rocm=blue"): "two images for rocm",
    }.items():
        with pytest.raises(InputError, match=message):
            images(*flags)


@pytest.mark.slow
def test_several_models_share_a_node_and_one_gateway(cluster, model, tmp_path):
    plan = two_models(model, write_model(tmp_path / "other"))
    cluster.kubectl("create", "namespace", "several")
    text = export_kubernetes(plan, "x", "several").files["x.yaml"]
    cluster.kubectl("apply", "--validate=strict", "-f", "-", text=text)
    services = {each["metadata"]["name"] for each in cluster.get("services", "several")}
    assert services == {"x-gateway", "x-chat-r0", f"x-{replica_label(plan.replicas[1].name)}"}
    folders = [
        [v["hostPath"]["path"] for v in pod["spec"]["volumes"] if v["name"].startswith("model")]
        for pod in templates(plan)
    ]
    assert [len(each) for each in folders] == [1, 1, 2] and folders[2] == folders[0] + folders[1]
