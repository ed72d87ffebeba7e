"""A real Ray cluster of two nodes, on one machine and with nothing but loopback."""

import asyncio
import json
import math
import socket
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from checkpoints import greedy
from deployments import (
    GREEDY,
    ONE_CARD,
    complete,
    on_hosts,
    plan_for,
    prompts,
    rest_of,
    until,
)
from ray_cluster import SECOND_ADDRESS, SECOND_INTERFACE, isolated, two_nodes
from serving import ServeProcess, is_alive, mixfleet, text_completions
from trials import save_tokenizer

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.control import replica_set
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.launch.ray import launcher_for
from mixfleet.executor.types import Generation
from mixfleet.planner.plan.file import save_plan

pytestmark = [pytest.mark.slow, text_completions]


def with_last_host(plan, **changes):
    *others, last = plan.fleet.hosts
    return replace(plan, fleet=replace(plan.fleet, hosts=(*others, replace(last, **changes))))


@isolated
def test_a_pipeline_that_spans_two_nodes(tiny, tmp_path):
    (model, reference), asked = tiny(files="many"), prompts(20, 9, 31, 60)
    save_tokenizer(model.source)
    plan = on_hosts(plan_for(model, [(1, [1]), (3, [2, 1])]), a=1, b=2)
    save_plan(with_last_host(plan, interface=SECOND_INTERFACE), path := tmp_path / "plan.json")

    with two_nodes("a", "b") as cluster:
        fetched = mixfleet("fetch", path, "--ray", cluster.address, "--json")
        assert fetched.returncode == 0, fetched.stderr
        assert [host["name"] for host in json.loads(fetched.stdout)["hosts"]] == ["a", "b"]

        with ServeProcess(tmp_path, path, "--ray", cluster.address) as server:
            workers = server.wait_until_ready().replicas()[0]["workers"]
            processes = [psutil.Process(worker["pid"]) for worker in workers]
            assert [cluster.node_of(process) for process in processes] == ["a", "b", "b"]
            assert [
                {s.laddr.ip for s in process.net_connections() if s.status == psutil.CONN_LISTEN}
                for process in processes
            ] == [{"127.0.0.1"}, {SECOND_ADDRESS}, {SECOND_ADDRESS}]
            for worker in workers:
                assert f"This is {worker['card']} of replica r0" in Path(worker["log"]).read_text()
            reply = server.client.completions.create(
                model=server.model,
                prompt=asked,
                temperature=0,
                max_tokens=20,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
        assert server.process.returncode == 0, server.log
        assert "SIGTERM received" not in server.log
        assert not any(process.is_running() for process in processes)

        (texts := tmp_path / "prompts.txt").write_text("w10 w11 w12\nw20 w21")
        flags = ("--prompts", texts, "--answer-tokens", 4, "--ray", cluster.address, "--json")
        validated = mixfleet("validate", path, *flags)
        assert validated.returncode == 0, validated.stderr
        report = json.loads(validated.stdout)
        assert report["served_agreement"] == 1 and "the CPU for cpu" in report["notes"][-1]
    assert [c.token_ids for c in reply.choices] == [greedy(reference, p, 20) for p in asked]


@isolated
def test_a_node_that_dies_and_comes_back(tiny, monkeypatch):
    (model, reference), asked = tiny(), prompts(10, 11)
    plan = on_hosts(plan_for(model, ONE_CARD, [(2, [1]), (2, [1])]), a=2, b=1)
    monkeypatch.setattr(replica_set, "GONE_S", math.inf)  # the plan stays, however slow the machine

    async def main(cluster):
        launcher = launcher_for(cluster.address)
        async with Deployment(plan, launcher) as backend:
            program = await launcher.run("b", "program", ["/bin/sh", "-c", "sleep 600"], {})
            doomed = [psutil.Process(p.pid) for p in (program, backend.status()[1].workers[1])]
            streams = [backend.generate(Generation(prompt, 300, GREEDY)) for prompt in asked]
            firsts = await asyncio.gather(*map(anext, streams))
            doomed[1].suspend()  # so that it is still mid-request, and cannot end itself
            assert backend.status()[1].running == 1
            await asyncio.to_thread(cluster.kill, "b")

            rests = await asyncio.gather(*map(rest_of, streams))
            answers = [[*first.ids, *rest] for first, rest in zip(firsts, rests, strict=True)]
            assert await program.wait() == "was lost with host b"
            while await launcher.alive_hosts(plan.fleet) != {"a"}:
                await asyncio.sleep(0.1)
            await until(lambda: "Host b is not in the Ray cluster" in backend.status()[1].error)
            await until(lambda: not any(map(is_alive, doomed)))

            cluster.revive("b")  # Ray starts nodes only from the main thread
            await until(lambda: backend.status()[1].state == "ready")
            status = backend.status()[1]
            assert [cluster.node_of(psutil.Process(w.pid)) for w in status.workers] == ["a", "b"]
            again = await complete(backend, asked, 20)
            assert backend.status()[1].steps > status.steps
            assert backend.status()[0].restarts == 0
        return answers, again

    with two_nodes("a", "b") as cluster:
        answers, again = asyncio.run(asyncio.wait_for(main(cluster), 400))
    assert answers == [greedy(reference, prompt, 300) for prompt in asked]
    assert again == [answer[:20] for answer in answers]


@isolated
def test_what_is_wrong_is_named_before_anything_loads(tiny):
    def spanning(**options):
        return on_hosts(plan_for(model, [(2, [1]), (2, [1])], **options), a=1, b=1)

    async def refusal(launcher, plan):
        with pytest.raises(MixfleetError) as refused:
            await launcher.find_cards(plan)
            await launcher.fetch(plan)
        return refused.value.exit_code, str(refused.value)

    async def main(cluster):
        launcher, plan = launcher_for(cluster.address), spanning()
        (card,) = plan.fleet.hosts[1].cards
        gpu = replace(card, type=replace(card.type, name="L4", device="cuda"), uuid="GPU-none")
        wrong = {
            "Host b: There is no interface eth9": with_last_host(plan, interface="eth9"),
            "Host c is not in the Ray cluster": on_hosts(plan_for(model, ONE_CARD), c=1),
            "not on this machine: b/0 (GPU-none)": with_last_host(plan, cards=(gpu,)),
            "/0, but only": spanning(kv_tokens=2**36),
            "no such folder here": replace(plan, model=replace(model, source="/no/such")),
        }
        try:
            for message, each in wrong.items():
                code, said = await refusal(launcher, each)
                assert (code, said[:5]) == (2, "Host ") and message in said
            with socket.socket() as closed:  # as a firewall would refuse it
                closed.bind(("127.0.0.1", 0))
                launcher._hosts["b"].address = closed.getsockname()
                code, said = await refusal(launcher, plan)
            assert code == 1 and said.startswith("Host a: It cannot reach host b at 127.0.0.1")
        finally:
            await launcher.close()

    model, _ = tiny()
    for address in ("local", "ray://head:10001", "head", "head:port"):
        with pytest.raises(InputError, match="HOST:PORT"):
            launcher_for(address)
    with pytest.raises(MixfleetError, match=r"Cannot join the Ray cluster at .*refused"):
        asyncio.run(launcher_for("127.0.0.1:1").alive_hosts(spanning().fleet))
    with two_nodes("a", "b") as cluster:
        asyncio.run(main(cluster))
