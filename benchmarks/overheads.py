"""What the engine costs with no model: would the driver or the front end hold back a GPU?

Both run on a null worker, with 256 requests decoding on one replica that is planned for an H100.

Steps: the CPU time of scheduling and messaging, in the driver and the worker together, up to
putting each token in its request's stream. The target is under 1 ms a step.
Streaming: `mixfleet serve`'s own server sends chat completions to 256 clients over HTTP, a chunk
for each token. The target is 10,000 tokens a second.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event

import psutil
from null_worker import WORDS, NullLauncher
from servers import SMOLLM, keep_to_cores, spread

import mixfleet
from mixfleet.api.http import server
from mixfleet.api.http.port import claim
from mixfleet.common.threads import collect_seldom
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.joint_deployment import JointDeployment
from mixfleet.executor.types import Generation
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 1024, 512
MOST_STEP_MS, LEAST_TOKENS_PER_S = 1.0, 10_000


def one_replica(model: str = SMOLLM, **defaults: int) -> mixfleet.Plan:
    limits = {"max_sequences": REQUESTS, "max_batch_tokens": 8192}
    fleet = {
        "defaults": {"model": model, "input_tokens": 32, "output_tokens": 8, **defaults},
        "hosts": [{"name": "null", "cards": ["H100-SXM"]}],
        "pin": [{"limits": limits, "stages": [{"cards": ["null/0"]}]}],
    }
    return mixfleet.plan(fleet_from_document(fleet), tpot="none")


def cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


async def time_steps(backend: Deployment, seed: int) -> tuple[float, float, float]:
    """Milliseconds a step: the driver's CPU time, the worker's, and by the clock."""
    draw, room = random.Random(seed), backend.max_context - 2 * PROMPT_TOKENS
    lengths = (draw.randrange(1, 2 * PROMPT_TOKENS) for _ in range(REQUESTS))
    streams = [backend.generate(Generation(draw.choices(WORDS, k=n), room)) for n in lengths]
    await asyncio.gather(*map(anext, streams))  # and no more is read, which is the front end's job
    worker = psutil.Process(backend.status()[0].workers[0].pid)

    def clocks() -> tuple[float, ...]:
        (status,) = backend.status()
        assert status.running == REQUESTS
        return status.steps, time.process_time(), cpu_s(worker), time.perf_counter()

    before = clocks()
    while clocks()[0] - before[0] < 2 * OUTPUT_TOKENS:
        await asyncio.sleep(0.5)  # seldom, for a status takes as long as a step
    steps, *seconds = (now - then for now, then in zip(clocks(), before, strict=True))
    for stream in streams:
        await stream.aclose()
    driver_ms, worker_ms, clock_ms = (1000 * each / steps for each in seconds)
    return driver_ms, worker_ms, clock_ms


async def steps(plan: mixfleet.Plan, rounds: int) -> None:
    async with Deployment(plan, NullLauncher()) as backend:
        collect_seldom()  # as the server does
        timed = [await time_steps(backend, seed) for seed in range(rounds)]
    driver_ms, worker_ms, clock_ms = zip(*timed, strict=True)
    row("The driver's CPU time, ms a step", spread(driver_ms))
    row("The worker's CPU time, ms a step", spread(worker_ms))
    row("Both, ms a step", spread([d + w for d, w, _ in timed]), f"under {MOST_STEP_MS:g}")
    row("By the clock, ms a step", spread(clock_ms))


def serve(plan: mixfleet.Plan, claimed: socket.socket, ready: Event) -> None:
    backend = JointDeployment(plan, NullLauncher())
    options = server.ServerOptions(
        name=SMOLLM,
        api_keys=(),
        max_queue=None,
        drain_s=0,
        reload=lambda: backend.move_to(plan),
    )
    asyncio.run(server.serve(backend, claimed, options, ready.set))


class Client(asyncio.Protocol):
    """As cheap as a client can be, since it shares the machine."""

    def __init__(self, done: Callable[[bytes], None]) -> None:
        self._done, self._received = done, bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data

    def connection_lost(self, error: Exception | None) -> None:
        self._done(bytes(self._received))


async def chat(port: int, number: int) -> None:
    messages = [{"role": "user", "content": f"Tell story number {number}."}]
    body = json.dumps({"messages": messages, "max_tokens": OUTPUT_TOKENS, "stream": True})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: benchmark\r\nConnection: close\r\n"
    loop, answer = asyncio.get_running_loop(), asyncio.Future[bytes]()
    link, _ = await loop.create_connection(lambda: Client(answer.set_result), "127.0.0.1", port)
    link.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    if (await answer).count(b"data: {") != OUTPUT_TOKENS:
        raise RuntimeError(f"A stream lacks chunks. It ends: {answer.result()[-400:]!r}")


async def time_streams(port: int, front: psutil.Process) -> tuple[float, float]:
    """Tokens a second, with the requests' set-up: by the clock, and of the front's CPU time."""
    started_s, used_s, tokens = time.perf_counter(), cpu_s(front), REQUESTS * OUTPUT_TOKENS
    await asyncio.gather(*(chat(port, number) for number in range(REQUESTS)))
    return tokens / (time.perf_counter() - started_s), tokens / (cpu_s(front) - used_s)


@contextmanager
def null_server(plan: mixfleet.Plan) -> Iterator[tuple[int, psutil.Process]]:
    """The real front, in a process of its own, over a null worker. Gives its port and process."""
    context = multiprocessing.get_context("spawn")
    with claim("127.0.0.1", 0) as claimed:
        port, ready = claimed.getsockname()[1], context.Event()
        (front := context.Process(target=serve, args=(plan, claimed, ready))).start()
        try:
            while not ready.wait(0.2):
                if not front.is_alive():
                    raise RuntimeError("The server did not start.")
            yield port, psutil.Process(front.pid)
        finally:
            front.terminate()
            front.join()


def streaming(plan: mixfleet.Plan, rounds: int) -> None:
    with null_server(plan) as (port, front):
        timed = [asyncio.run(time_streams(port, front)) for _ in range(rounds)]
    by_clock, by_cpu = zip(*timed, strict=True)
    row("Tokens streamed a second", spread(by_clock, 0), f"{LEAST_TOKENS_PER_S:,}")
    row("The same, a second of the front's CPU time", spread(by_cpu, 0))


def row(name: str, figure: str, target: str = "") -> None:
    print(f"| {name} | {figure} | {target} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["steps", "streaming"])
    asked = parser.parse_args()
    keep_to_cores(2)
    plan = one_replica()
    print("\n| Measured on a null worker | Median (range) | Target |\n|---|---|---|")
    if asked.only != "streaming":
        asyncio.run(steps(plan, asked.rounds))
    if asked.only != "steps":
        streaming(plan, asked.rounds)


if __name__ == "__main__":
    main()
