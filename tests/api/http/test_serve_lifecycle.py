"""How `mixfleet serve` refuses to start, fails, and stops."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from itertools import chain
from pathlib import Path

import openai
import psutil
import pytest
from serving import (
    MIXFLEET,
    PATIENCE_S,
    SMOLLM,
    ServeProcess,
    is_alive,
    openai_client,
    pinned_fleet,
    text_completions,
    wait_for,
)

from mixfleet.api.cli.extras import GATEWAY_EXTRA, SERVE_EXTRA
from mixfleet.planner.workload.traces import read_trace

pytestmark = [pytest.mark.slow, text_completions]

ROOT = Path(__file__).parents[3]
ENDLESS = {"model": SMOLLM, "prompt": "Hi", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    fleet = pinned_fleet(folder, [[(1, 18), (1, 12)]], max_context=2048)
    subprocess.run([MIXFLEET, "plan", fleet, "-o", folder / "plan.json"], check=True)
    return folder / "plan.json"


def ended(server, status):
    """Its output, having checked that it left no process and no traceback."""
    assert server.process.wait(PATIENCE_S) == status, server.log
    assert server.survivors() == []
    assert "Traceback" not in server.log
    return server.log


def refusal(tmp_path, *arguments, env=None):
    with ServeProcess(tmp_path, *arguments, env=env) as server:
        log = ended(server, 2)
    assert "Loading" not in log
    return log.partition("error: ")[2]


def test_a_busy_port(tmp_path, plan):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        assert f"port {port} on 127.0.0.1" in refusal(tmp_path, plan, "--port", port)


def test_planning_flags_with_a_plan(tmp_path, plan):
    assert "--input-tokens cannot apply" in refusal(tmp_path, plan, "--input-tokens", "5")


def test_an_empty_key(tmp_path, plan):
    assert "--api-key is empty" in refusal(tmp_path, plan, "--api-key", "")
    assert "MIXFLEET_API_KEY is empty" in refusal(tmp_path, plan, env={"MIXFLEET_API_KEY": ""})


def test_no_key_beyond_loopback(tmp_path, plan):
    assert "--no-auth" in refusal(tmp_path, plan, "--host", "0.0.0.0")


def test_a_missing_file_is_named_before_the_slow_imports(tmp_path):
    with ServeProcess(tmp_path, "absent.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        log = ended(server, 2)
    assert "error: absent.yaml" in log
    assert not {"torch", "transformers"} & set(imported := re.findall(r"\| +(\w+)$", log, re.M))
    assert "typer" in imported


def test_a_missing_corpus(tmp_path, plan):
    assert "absent.jsonl" in refusal(tmp_path, plan, "--draft-corpus", tmp_path / "absent.jsonl")


def test_cards_that_are_not_here(tmp_path):
    fleet = tmp_path / "fleet.yaml"
    fleet.write_text(
        "hosts: [{name: big, cards: [H200, H200]}]\n"
        "pin: [{stages: [{cards: [big/0]}, {cards: [big/1]}]}]\n"
    )
    message = refusal(tmp_path, fleet, "--model", "Qwen/Qwen3-32B")
    assert re.search("not on this machine: .*big/[01]", message)


def test_without_the_serve_extra(plan):
    program = "import sys; sys.modules['torch'] = None; import mixfleet.api.cli.app as a; a.main()"
    run = subprocess.run(
        [sys.executable, "-c", program, "serve", plan], capture_output=True, text=True
    )
    assert run.returncode == 1
    assert re.fullmatch(r'error: .*torch.*pip install "\.\[serve\]"\n', run.stderr)


def test_the_whole_of_each_extra_is_checked_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]

    def modules(extra):
        return {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in extras[extra]}

    assert modules("gateway") == set(GATEWAY_EXTRA)
    unchecked = {"mixfleet", "nvidia_ml_py"}  # only GPUs need the latter
    assert (modules("serve") | modules("gateway")) - unchecked == set(SERVE_EXTRA)


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_ctrl_c_while_loading(tmp_path, plan, send):
    with ServeProcess(tmp_path, plan) as server:
        wait_for(lambda: len(server.descendants()) >= 2)
        send(server.process.pid, signal.SIGINT)
        assert "Serving" not in ended(server, 0)


@pytest.mark.parametrize(
    ("send", "numbers"),
    [(os.killpg, [signal.SIGINT]), (os.kill, [signal.SIGTERM, signal.SIGINT])],
    ids=["^C", "two signals"],
)
def test_a_signal_mid_stream_tells_the_client_behind_a_key(tmp_path, plan, send, numbers):
    with ServeProcess(tmp_path, plan, env={"MIXFLEET_API_KEY": "secret"}) as server:
        server.wait_until_ready()
        assert [server.get(path).status_code for path in ("/health", "/status")] == [200, 401]
        stream = openai_client(server.url, "secret").completions.create(**ENDLESS, stream=True)
        next(stream)
        assert len(server.descendants()) >= 2
        for number in numbers:
            send(server.process.pid, number)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        ended(server, 0)


def test_a_stream_outlives_a_death_a_new_plan_and_a_sigterm(tmp_path, plan):
    path, trace = Path(shutil.copy(plan, tmp_path)), tmp_path / "trace.csv"
    asked = ENDLESS | {"max_tokens": 30, "temperature": 0}

    def begun():
        """Gives a way to read the whole text."""
        stream = create(**asked, stream=True)
        first = next(stream)
        return lambda: "".join(chunk.choices[0].text for chunk in chain([first], stream))

    def refused():
        with pytest.raises(openai.APIStatusError) as refusal:
            create(**asked)
        return refusal.value.status_code == server.get("/health").status_code == 503

    with ServeProcess(tmp_path, path, "--record-trace", trace, "--drain-timeout", "999") as server:
        create = server.wait_until_ready().client.completions.create
        expected, text = create(**asked).choices[0].text, begun()
        server.descendants()
        os.kill(server.replicas()[0]["workers"][1]["pid"], signal.SIGKILL)
        wait_for(lambda: server.get("/health").status_code == 503)
        assert refused()
        assert text() == expected
        wait_for(lambda: server.get("/health").status_code == 200)

        path.write_text("{")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "The old plan stays in force" in server.log)
        shutil.copy(pinned_fleet(tmp_path, [[(1, 30)]], max_context=2048), path)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "being drained" in server.log)
        assert begun()() == expected
        wait_for(lambda: "The new plan is in force" in server.log)
        (replica,) = server.replicas()
        assert (
            len(replica["workers"]) == len(server.get("/plan").json()["replicas"][0]["stages"]) == 1
        )

        server.descendants()
        text, worker = begun(), psutil.Process(replica["workers"][0]["pid"])
        worker.suspend()  # so that the request is still open
        server.process.terminate()
        wait_for(lambda: "Draining" in server.log)
        assert refused()
        worker.resume()
        assert text() == expected
        ended(server, 0)
    assert [(r.input_tokens, r.output_tokens) for r in read_trace(trace).requests] == [(1, 30)] * 4


def test_a_sighup_at_start_up_is_obeyed_later_and_its_planner_dies_with_the_front(tmp_path, plan):
    def planners():
        return [
            p for p in server.descendants() if "mixfleet.executor.launch.process" in command_of(p)
        ]

    def command_of(process):
        with suppress(psutil.NoSuchProcess):
            return process.cmdline()
        return []

    # Whoever reads a pipe waits for a writer, which holds each reading where the test wants it.
    os.mkfifo(corpus := tmp_path / "corpus.txt")
    path = Path(shutil.copy(plan, tmp_path))
    with ServeProcess(tmp_path, path, "--draft-corpus", corpus) as server:
        with corpus.open("w") as pipe:
            server.process.send_signal(signal.SIGHUP)
            pipe.write("Hello\n")
        server.wait_until_ready()
        wait_for(lambda: "The new plan is in force" in server.log)

        path.unlink()
        os.mkfifo(path)
        server.process.send_signal(signal.SIGHUP)
        with path.open("w"):
            assert any(map(is_alive, planners()))
            server.process.kill()
            wait_for(lambda: not server.survivors())


def test_a_sighup_during_the_first_imports_does_not_kill_it():
    program = (
        "import os, sys, mixfleet.api.cli.__main__ as entry;"
        "sys.addaudithook(lambda event, about:"
        " event == 'import' and about[0] == 'typer' and os.kill(os.getpid(), 1)); entry.main()"
    )
    command = [sys.executable, "-c", program, "serve", "absent.yaml", "--port", "0"]
    assert subprocess.run(command, capture_output=True).returncode == 2


def test_the_demo():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py"], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert re.search(r"support-desk.*two-cpus.*Answer: .*Paris", demo.stdout, re.DOTALL)
    assert "Traceback" not in demo.stderr
