import json
from dataclasses import replace

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.api.export.containers import needs_of
from mixfleet.executor.engines.vllm.commands import Ports, Site, command_for, nodes_of
from mixfleet.planner.cost.offload import with_host_tier
from mixfleet.planner.plan.placement import MTP, Speculation

SITE = Site(listen="127.0.0.1", head="127.0.0.1", ports=Ports(8100, 8101, 8102), interface="eth1")


def commands(plan, site=SITE, replica=0):
    return [command_for(plan, node, site) for node in nodes_of(plan.fleet, plan.replicas[replica])]


@pytest.mark.parametrize("stages", [[("a/0", 18), ("a/1", 18)], [("a/0,a/1", 36)]])
@pytest.mark.parametrize(("second", "nodes"), [("L40S", 1), ("RTX 3090", 2)])
def test_a_node_holds_one_compute_capability(stages, second, nodes):
    started = commands(vllm_plan("Qwen3-8B", {"a": ["RTX 4090", second]}, pin(*stages)))
    assert len(started) == nodes
    assert started[0].environment["GLOO_SOCKET_IFNAME"] == ("lo" if nodes == 1 else "eth1")


def test_both_ends_of_a_transfer_name_the_model_alike_wherever_their_hosts_keep_it():
    ends = (pin(("a/0", 64), role="prefill"), pin(("b/0", 64), role="decode"))
    plan = vllm_plan("Qwen3.5-27B", {"a": "H200", "b": "H200"}, *ends)
    for replica, folder in enumerate(["/home/a/cache", "/data/cache"]):
        (command,) = commands(plan, replace(SITE, model=folder), replica)
        assert command.arguments[0] == ("serve", "Qwen/Qwen3.5-27B")
        assert command.environment["VLLM_SSM_CONV_STATE_LAYOUT"] == "DS"


def test_an_mtp_head_comes_from_the_planned_revision():
    speculation = Speculation(MTP, tokens=2, acceptance=0.8)
    plan = vllm_plan("Qwen3.5-27B", {"a": "H200"}, pin(("a/0", 64), speculation=speculation))
    (command,) = commands(replace(plan, model=replace(plan.model, revision="abc")))
    config = '{"method": "mtp", "num_speculative_tokens": 2, "revision": "abc"}'
    assert ("--speculative-config", config) in command.arguments


def test_host_memory_reaches_vllm_and_its_container():
    plan = vllm_plan(
        "Qwen3-8B", {"a": {"cards": "2x L40S", "kv_offload": "40 GiB"}}, pin(("a/0", 36))
    )
    replica = with_host_tier(plan.replicas[0], plan.fleet, plan.engine, plan.model.architecture)
    (command,) = commands(replace(plan, replicas=(replica,)))
    transfer = json.loads(next(a[1] for a in command.arguments if a[0] == "--kv-transfer-config"))
    assert transfer["kv_connector"] == "OffloadingConnector"
    assert 19.9 < transfer["kv_connector_extra_config"]["cpu_bytes_to_use"] / 2**30 <= 20
    before, after = (needs_of(nodes_of(plan.fleet, each)) for each in (*plan.replicas, replica))
    assert after.memory_gib - before.memory_gib == 20
    assert after.shared_memory_gib - before.shared_memory_gib == 20
