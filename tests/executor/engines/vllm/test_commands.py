from dataclasses import replace

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.executor.engines.vllm.commands import Ports, Site, command_for, nodes_of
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
