"""`mixfleet gateway` in front of two real vLLM servers that fail, against transformers.

    MIXFLEET_VLLM=/path/to/vllm python benchmarks/vllm_gateway.py

It needs a CPU build of vLLM, in an environment of its own, and the exported scripts' ports on
loopback. MIXFLEET_PROGRAM may name another installation to run the gateway from. It exits 1 if any
check fails.
"""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import psutil
from servers import API_KEY, Server, cpu_fleet, keep_to_cores, when_ready
from vllm_parity import OUTPUT_TOKENS, Check, Reference, report, sampling_checks

MIXFLEET = str(Path(sys.executable).with_name("mixfleet"))
LIMITS = {"max_sequences": 8, "max_batch_tokens": 64, "kv_tokens": 4096}
PATIENCE_S = 1800


def wait_for(condition: Callable[[], object]) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline_s:
            sys.exit(f"Nothing happened for {PATIENCE_S} s.")
        time.sleep(0.1)


def replicas(gateway: Server) -> list[dict[str, Any]]:
    status = gateway.client.get(str(gateway.client.base_url.join("/status")), cast_to=object)
    return status["replicas"]


def all_ready(gateway: Server) -> bool:
    return all(replica["state"] == "ready" for replica in replicas(gateway))


class Cluster(ExitStack):
    """A plan of two replicas, and the processes that its exported scripts start."""

    def __init__(self) -> None:
        super().__init__()
        self.folder, self._key = Path(mkdtemp(prefix="vllm-gateway-")), secrets.token_hex()
        self.servers: dict[int, psutil.Process] = {}
        cards = [{"memory": "2 GiB", "cores": [core]} for core in keep_to_cores(2)]
        pins = [{"limits": LIMITS, "stages": [{"cards": [f"local/{n}"]}]} for n in (0, 1)]
        workload = {"input_tokens": 32, "output_tokens": OUTPUT_TOKENS, "max_context": 512}
        fleet = cpu_fleet(cards, pins, engine="vllm-eager", **workload)
        (self.folder / "fleet.yaml").write_text(json.dumps(fleet))
        for command in ("plan fleet.yaml -o plan.json", "export plan.json --to vllm -o ."):
            words = [MIXFLEET, *command.split()]
            subprocess.run(words, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        print(f"The scripts and logs are in {self.folder}", flush=True)

    def start_server(self, index: int, *flags: str) -> None:
        process = self._start(f"r{index}", f"local.r{index}.sh", flags, self._key)
        self.servers[index] = psutil.Process(process.pid)

    def start_gateway(self, name: str, key: str | None = None) -> Server:
        flags = ("--port", "0", "--api-key", API_KEY)
        process = self._start(name, "gateway.sh", flags, key or self._key)
        return when_ready(process, self.folder / f"{name}.log")

    def last_failure(self) -> str:
        return re.findall(r"failed: at \S+ (.*)\. It", (self.folder / "gateway.log").read_text())[
            -1
        ]

    def _start(
        self, name: str, script: str, flags: tuple[str, ...], key: str
    ) -> subprocess.Popen[bytes]:
        environment = {"MIXFLEET_PROGRAM": MIXFLEET, **os.environ, "VLLM_API_KEY": key}
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [self.folder / script, *flags],
                env=environment,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.callback(send_to_group, process.pid, signal.SIGKILL)
        return process


def send_to_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def fault_checks(cluster: Cluster, gateway: Server, reference: Reference) -> Iterator[Check]:
    expected = [reference.greedy(prompt)[0] for prompt in reference.prompts]

    def outlive(fault: str, index: int, cause: Callable[[], None]) -> Check:
        """Cause a fault while this server is in the middle of its answers."""
        wait_for(lambda: all_ready(gateway))
        steps = replicas(gateway)[index]["steps"]
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(gateway.run, reference.prompts, OUTPUT_TOKENS)
            wait_for(lambda: replicas(gateway)[index]["steps"] > steps + 4)
            open_requests = replicas(gateway)[index]["running"]
            cause()
            same = sum(a == b for a, b in zip(run.result().answers, expected, strict=True))
        finding = f"{fault} with {open_requests} open: {same} of {len(expected)} answers equal"
        return f"{finding} ({cluster.last_failure()})", same == len(expected) and open_requests > 0

    first, second = cluster.servers[0], cluster.servers[1]
    yield outlive("A frozen server", 0, lambda: send_to_group(first.pid, signal.SIGSTOP))
    send_to_group(first.pid, signal.SIGCONT)

    (core,) = (each for each in second.children() if "EngineCore" in each.name())
    yield outlive("A frozen engine core", 1, core.suspend)
    time.sleep(10)
    yield "it stays out while it passes /health", replicas(gateway)[1]["state"] != "ready"
    core.resume()

    yield outlive("SIGTERM", 0, first.terminate)
    first.wait(PATIENCE_S)
    cluster.start_server(0)
    yield outlive("SIGKILL", 1, lambda: send_to_group(second.pid, signal.SIGKILL))

    cluster.start_server(1, "--max-model-len", "256")
    wait_for(lambda: "context" in (replicas(gateway)[1]["error"] or "") or all_ready(gateway))
    yield f"A short context: {replicas(gateway)[1]['error']}", not all_ready(gateway)


def checks(cluster: Cluster) -> Iterator[Check]:
    gateway, reference = cluster.start_gateway("gateway"), Reference()
    yield "The gateway starts before its servers", not all_ready(gateway)
    for index in (0, 1):
        cluster.start_server(index)
    wait_for(lambda: all_ready(gateway))
    yield from sampling_checks(gateway, reference)

    stranger = cluster.start_gateway("stranger", key="wrong")
    wait_for(lambda: replicas(stranger)[0]["restarts"] or all_ready(stranger))
    error = replicas(stranger)[0]["error"] or ""
    yield f"A wrong key: {error}", "rejects our API key" in error
    yield from fault_checks(cluster, gateway, reference)


if __name__ == "__main__":
    with Cluster() as running:
        report(checks(running))
