"""What a launcher does on one machine: programs, logs, and cards that are found again."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from deployments import ONE_CARD, plan_for, run, until
from serving import is_alive, wait_for

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.launch import local
from mixfleet.executor.launch.devices import Device
from mixfleet.executor.launch.local import LocalLauncher

GIB = 2**30
FORKS = ["/bin/sh", "-c", "sleep 600 & echo $!; wait"]


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv(local.LOG_VARIABLE, str(tmp_path / "logs"))
    return tmp_path / "logs"


def launched(session):
    async def main():
        launcher = LocalLauncher()
        try:
            return await session(launcher)
        finally:
            await launcher.close()

    return run(main())


def test_a_program_has_its_variables_and_a_log_that_a_restart_adds_to(logs):
    async def session(launcher):
        for word in ("one", "two"):
            script = ["/bin/sh", "-c", "echo $WORD; echo said >&2; exit 3"]
            process = await launcher.run("box", "../a b/0", script, {"WORD": word})
            assert await process.wait() == "exited with status 3"
        assert process.last_words == "two\nsaid\n"
        assert Path(process.log).read_text() == "one\nsaid\ntwo\nsaid\n"
        assert Path(process.log).parent.parent == logs
        with pytest.raises(MixfleetError, match="Cannot start no-such-program"):
            await launcher.run("box", "absent", ["no-such-program"], {})

    launched(session)


def test_a_program_is_watched_and_ended_with_all_that_it_started():
    async def session(launcher):
        process = await launcher.run("box", "forks", FORKS, {})
        await until(Path(process.log).read_text)
        grandchild = psutil.Process(int(Path(process.log).read_text()))
        assert await process.frozen() is None
        grandchild.suspend()
        await until(lambda: grandchild.status() == psutil.STATUS_STOPPED)
        assert await process.frozen() == grandchild.pid
        process.kill()
        assert "signal 9" in await process.wait()
        await until(lambda: not is_alive(grandchild))

    before = set(psutil.Process().children())
    launched(session)
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_program_does_not_outlive_a_killed_front(tmp_path):
    log = tmp_path / "forks.log"
    front = (
        "import pathlib, sys; from mixfleet.executor.launch.process import Child;"
        f"print(Child({FORKS}, {{}}, pathlib.Path(sys.argv[1])).pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", front, log], **pipes) as process:
        pids = [int(process.stdout.readline()), int(wait_for(log.read_text))]
        started = list(map(psutil.Process, pids))
        process.kill()
    wait_for(lambda: not any(map(is_alive, started)))


def test_a_log_folder_that_cannot_be_made(monkeypatch):
    monkeypatch.setenv(local.LOG_VARIABLE, f"{os.devnull}/logs")
    with pytest.raises(InputError, match="Set MIXFLEET_LOG_DIR"):
        launched(lambda launcher: launcher.run("box", "true", ["true"], {}))


def test_a_free_port_can_be_served_on():
    socket.create_server(("127.0.0.1", local.free_port("127.0.0.1"))).close()


def test_one_replicas_cards_are_found_again_while_another_runs(tiny, monkeypatch):
    """The plan's cards 0 and 1 are this machine's 1 and 2, so indices cannot tell them apart."""
    free = {1: 20 * GIB, 2: 20 * GIB}

    async def list_devices(taken):
        devices = [
            Device("cuda", i, "NVIDIA L4", 23 * GIB, free[i], selector=f"u{i}") for i in free
        ]
        return [device for device in devices if device.index not in taken]

    async def session(launcher):
        found = await launcher.find_cards(plan)
        assert found == {"box/0": "cuda:2", "box/1": "cuda:1"}
        first = replace(plan, replicas=plan.replicas[:1])
        free[1] = 0
        assert await launcher.find_cards(first) == {"box/0": "cuda:2"}
        assert launcher.selector("box/0") == "u2"
        free[2] = 1000
        with pytest.raises(InputError, match=r"on box/0, but only .* short"):
            await launcher.find_cards(first)
        del free[2]
        with pytest.raises(InputError, match=r"not on this machine: box/0 \(L4\)"):
            await launcher.find_cards(first)

    plan = plan_for(tiny()[0], ONE_CARD, ONE_CARD, card="L4")
    monkeypatch.setattr(local, "list_devices", list_devices)
    launched(session)
