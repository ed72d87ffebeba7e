"""Real worker processes: what they compute, what they listen on, and how they end."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

import psutil
import pytest
from checkpoints import greedy
from deployments import (
    CPU,
    GREEDY,
    ONE_CARD,
    PATIENCE_S,
    UNEVEN,
    complete,
    plan_for,
    prompts,
    rest_of,
    run,
)

from mixfleet.common.errors import InputError
from mixfleet.executor.control import supervisor
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.engines.watchdog import SILENCE_S
from mixfleet.executor.launch.devices import usable_cores
from mixfleet.executor.types import Generation, UnavailableError

pytestmark = pytest.mark.slow


def processes(status):
    return [psutil.Process(worker.pid) for worker in status.workers]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_an_uneven_replica_from_start_to_end(tiny, capfd):
    model, reference = tiny("glm4", files="many")
    asked, core = prompts(20, 9, 31, 14, 40), max(usable_cores())
    plan = plan_for(model, UNEVEN, kv_tokens=128, max_context=128)
    first, *others = plan.fleet.hosts[0].cards
    host = replace(plan.fleet.hosts[0], cards=(replace(first, cores=(core,)), *others))

    async def main():
        async with Deployment(replace(plan, fleet=replace(plan.fleet, hosts=(host,)))) as backend:
            workers = processes(backend.status()[0])
            assert len(set(workers)) == 6
            for thread in workers[0].threads():
                assert os.sched_getaffinity(thread.id) == {core}
            assert workers[1].environ()["OMP_NUM_THREADS"] == str(CPU["threads"])

            sockets = [s for p in (psutil.Process(), *workers) for s in p.net_connections()]
            listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
            assert listening and all(ip_address(ip).is_loopback for ip in listening)

            for worker in workers:
                worker.send_signal(signal.SIGINT)
            time.sleep(SILENCE_S + 1)  # a pause of the front is not the workers' silence
            answers = await complete(backend, asked, 30)
            assert backend.status()[0].preemptions > 0
        assert not any(worker.is_running() for worker in workers)
        return answers

    assert run(main()) == [greedy(reference, prompt, 30) for prompt in asked]
    assert "Loading 6 cards" in capfd.readouterr().err


def test_killed_and_frozen_workers_fail_their_own_replicas_only(tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", PATIENCE_S)  # the soak test has restarts
    model, _ = tiny()
    plan = plan_for(model, [(1, [1]), (1, [1]), (2, [1])], [(4, [1, 1])], ONE_CARD)
    asked = prompts(10, 11, 12)

    async def main():
        async with Deployment(plan) as backend:
            streams = [backend.generate(Generation(prompt, 200, GREEDY)) for prompt in asked]
            firsts = await asyncio.gather(*map(anext, streams))
            assert [status.running for status in backend.status()] == [1, 1, 1]
            pipeline, pair, single = map(processes, backend.status())
            pipeline[0].kill()
            pair[1].suspend()
            rests = await asyncio.gather(*map(rest_of, streams))
            texts = [[*first.ids, *rest] for first, rest in zip(firsts, rests, strict=True)]
            assert texts == await complete(backend, asked, 200)

            killed, frozen, _ = backend.status()
            assert "box/0 was ended by signal 9" in killed.error
            assert "box/4 has been silent" in frozen.error
            assert [status.state for status in backend.status()] == ["failed", "failed", "ready"]
            assert [status.kv_tokens_in_use for status in backend.status()] == [0, 0, 0]
            while any(worker.is_running() for worker in pipeline + pair):
                await asyncio.sleep(0.05)

            single[0].kill()  # while it is idle
            while backend.status()[2].state != "failed":
                await asyncio.sleep(0.05)
            with pytest.raises(UnavailableError):
                backend.generate(Generation([1], 1))

    run(main())


def test_a_worker_that_cannot_load_ends_the_start(tiny):
    (model, _), (shorter, _) = tiny(), tiny(num_hidden_layers=3)
    plan = plan_for(replace(model, source=shorter.source), [(2, [1]), (2, [1])])
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match=r"has no tensor model\.layers\.3"):
        run(Deployment(plan).__aenter__())
    assert set(psutil.Process().children()) <= before


def test_cancelling_the_start_leaves_no_process(tiny):
    async def main():
        backend = Deployment(plan_for(tiny()[0], [(4, [1, 1])]))
        starting = asyncio.create_task(backend.__aenter__())
        while not any(status.workers for status in backend.status()):
            await asyncio.sleep(0)
        assert backend.status()[0].state == "loading"
        starting.cancel()
        await asyncio.wait([starting])

    before = set(psutil.Process().children())
    run(main())
    assert set(psutil.Process().children()) <= before


FRONT = """
import asyncio, pickle, sys
from mixfleet.executor.deployment import Deployment

async def main():
    async with Deployment(pickle.load(sys.stdin.buffer)):
        print("torch" in sys.modules, flush=True)
        await asyncio.Future()

asyncio.run(main())
"""


def test_workers_do_not_outlive_a_killed_front_which_never_imports_torch(tiny, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-P", "-c", FRONT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as front:
        try:
            front.stdin.write(pickle.dumps(plan_for(tiny()[0], [(4, [1, 1])])))
            front.stdin.close()
            assert front.stdout.readline() == b"False\n"
            frozen, running = psutil.Process(front.pid).children()
            frozen.suspend()
            while frozen.status() != psutil.STATUS_STOPPED:
                time.sleep(0.05)
        finally:
            front.kill()
    deadline = time.monotonic() + PATIENCE_S
    while (left := [*filter(alive, (frozen, running))]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in left:
        worker.kill()
    assert not left
