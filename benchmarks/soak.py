"""Streams requests through `mixfleet serve` while its workers are killed and frozen.

A tiny random model runs on one prefill replica and two decode replicas, one of them a pipeline.
Every text must equal an undisturbed run's, and the server must end with no page in use, no orphan
and flat memory. Exits 1 if not.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil
import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from mixfleet.executor.launch.local import WORKER

VOCAB, CLIENTS = 256, 12
PATIENCE_S = 600  # only a hang should exceed it
STUCK_S = 0.5  # with no token for this long, a request is behind the worker that was just paused
MOST_GROWTH_BYTES, MOST_NEW_FILES = 8 * 2**20, 4
FAULTS = [
    ("kill", "prefill"),
    ("freeze", "hand-off"),
    ("kill", "decode"),
    ("freeze", "prefill"),
    ("kill", "hand-off"),
    ("freeze", "decode"),
]


@dataclass(eq=False)
class Stream:
    tokens: int = 0
    moved_s: float = field(default_factory=time.monotonic)

    @property
    def phase(self) -> str:
        """The first token comes from the prefill replica, and the second after the hand-off."""
        return ("prefill", "hand-off", "decode")[min(self.tokens, 2)]


class Soak:
    def __init__(self, web: httpx.AsyncClient, front: psutil.Process, prompts: int) -> None:
        self._web, self._front, self._random = web, front, random.Random(0)
        self._bodies = [self._body() for _ in range(prompts)]
        self._open: set[Stream] = set()
        self.seen: set[psutil.Process] = set()  # every process that the server has started

    async def run(self, requests: int, faults: int) -> dict[str, Any]:
        slots = asyncio.Semaphore(CLIENTS)

        async def undisturbed(body: dict[str, object]) -> str:
            async with slots:
                return await self._text(body)

        expected = await asyncio.gather(*map(undisturbed, self._bodies))
        turns, equal = cycle(zip(self._bodies, expected, strict=True)), []
        disturbing = asyncio.create_task(self._disturb(faults))

        async def client() -> None:
            while len(equal) < requests or not disturbing.done():
                body, text = next(turns)
                equal.append(await self._text(body) == text)

        (first, *rest), *_ = await asyncio.gather(disturbing, *(client() for _ in range(CLIENTS)))
        replicas = await self._all_ready()
        workers = {worker["pid"] for replica in replicas for worker in replica["workers"]}
        return {
            "requests": len(equal),
            "wrong_texts": equal.count(False),
            "faults": [first, *rest],
            "restarts": sum(replica["restarts"] for replica in replicas),
            "hand_off_failures": sum(replica["hand_off_failures"] for replica in replicas),
            "kv_tokens_in_use": sum(replica["kv_tokens_in_use"] for replica in replicas),
            "orphans": sum(_is_worker(each) and each.pid not in workers for each in self.seen),
            "front_bytes": [first["front_bytes"], self._front.memory_info().rss],
            "front_files": [first["front_files"], self._files()],
        }

    def _body(self) -> dict[str, object]:
        prompt = self._random.choices(range(VOCAB), k=self._random.randint(8, 160))
        asked = {"prompt": prompt, "max_tokens": self._random.randint(8, 48)}
        return asked | {"temperature": 0, "ignore_eos": True, "stream": True}

    async def _text(self, body: dict[str, object]) -> str:
        """Raises unless it ends exactly once, with all its tokens."""
        self._open.add(stream := Stream())
        choices = []
        async with self._web.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"]["message"])
                    choices += chunk["choices"]
                    stream.tokens, stream.moved_s = len(choices), time.monotonic()
        self._open.remove(stream)
        reasons = [choice["finish_reason"] for choice in choices]
        if len(choices) != body["max_tokens"] or any(reasons[:-1]) or reasons[-1] != "length":
            raise RuntimeError(f"A stream for {body['max_tokens']} tokens ended with {reasons}.")
        return "".join(choice["text"] for choice in choices)

    async def _disturb(self, faults: int) -> list[dict[str, Any]]:
        return [await self._fault(*fault) for fault in islice(cycle(FAULTS), faults)]

    async def _fault(self, kind: str, phase: str) -> dict[str, Any]:
        """A worker is paused until a pause catches requests in that phase, and then not resumed."""
        replicas = await self._all_ready()
        while True:
            index = 0 if phase == "prefill" else self._random.choice([1, 2])
            worker = self._random.choice(replicas[index]["workers"])
            (victim := psutil.Process(worker["pid"])).suspend()
            struck_s = time.monotonic()
            await asyncio.sleep(2 * STUCK_S)
            since_s = time.monotonic() - STUCK_S
            if caught := sum(s.phase == phase and s.moved_s < since_s for s in self._open):
                break
            victim.resume()
            await asyncio.sleep(STUCK_S)
        if kind == "kill":
            victim.kill()
            struck_s = time.monotonic()
        while (await self._replicas())[index]["state"] == "ready":
            await asyncio.sleep(0.05)
        noticed_s = round(time.monotonic() - struck_s, 1)
        await self._all_ready()
        fault = {"kind": kind, "phase": phase, "card": worker["card"], "caught": caught}
        fault |= {"noticed_s": noticed_s, "front_bytes": self._front.memory_info().rss}
        fault |= {"front_files": self._files()}
        print(fault, file=sys.stderr, flush=True)
        return fault

    def _files(self) -> int:
        """Open descriptors, other than those of clients."""
        return self._front.num_fds() - len(self._front.net_connections("tcp"))

    async def _replicas(self) -> Any:
        return (await self._web.get("/status")).json()["replicas"]

    async def _all_ready(self) -> Any:
        async with asyncio.timeout(PATIENCE_S):
            while any(each["state"] != "ready" for each in await self._replicas()):
                await asyncio.sleep(0.2)
        self.seen.update(self._front.children(recursive=True))
        return await self._replicas()


def write_fleet(folder: Path) -> Path:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=VOCAB, num_hidden_layers=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(VOCAB)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    # Few pages, so that a prompt has left the prefix cache by the time it comes round again.
    limits = {"max_sequences": 8, "max_batch_tokens": 64, "kv_tokens": 1536}
    layouts = [("prefill", [0]), ("decode", [1, 2]), ("decode", [3])]
    fleet = {
        "defaults": {"model": str(folder), "input_tokens": 84, "output_tokens": 28, "tpot": "none"},
        "hosts": [{"name": "box", "cards": [{"type": "cpu", "memory": "1 GiB", "threads": 1}] * 4}],
        "pin": [
            {"role": role, "limits": limits, "stages": [{"cards": [f"box/{n}"]} for n in cards]}
            for role, cards in layouts
        ],
    }
    (path := folder / "fleet.yaml").write_text(json.dumps(fleet))
    return path


def complaints(result: dict[str, Any]) -> list[str]:
    counts = ("wrong_texts", "kv_tokens_in_use", "orphans", "left_after_exit", "exit_status")
    found = [f"{name} is {result[name]}" for name in counts if result[name]]
    for name, most in (("front_bytes", MOST_GROWTH_BYTES), ("front_files", MOST_NEW_FILES)):
        first, last = result[name]
        if last - first > most:
            found.append(f"{name} grew from {first:,} to {last:,}")
    return found


def _is_worker(process: psutil.Process) -> bool:
    """Whether it is a live worker. The front's other children are counted once it has exited."""
    try:
        return WORKER[-1] in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def _soak(
    server: subprocess.Popen[bytes], log: Path, asked: argparse.Namespace
) -> dict[str, Any]:
    while not (ready := re.search(r"Serving .* at (\S+)/v1 ", log.read_text())):
        if server.poll() is not None:
            raise RuntimeError("The server did not start.")
        await asyncio.sleep(0.2)
    async with httpx.AsyncClient(base_url=ready[1], timeout=PATIENCE_S, trust_env=False) as web:
        soak = Soak(web, psutil.Process(server.pid), asked.prompts)
        result = await soak.run(asked.requests, asked.faults)
    server.terminate()
    status = server.wait(PATIENCE_S)
    return result | {"exit_status": status, "left_after_exit": sum(map(_alive, soak.seen))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="at least, while disturbed")
    parser.add_argument("--faults", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=100, help="distinct ones")
    asked = parser.parse_args()
    with TemporaryDirectory() as name:
        mixfleet, log = Path(sys.executable).with_name("mixfleet"), Path(name, "serve.log")
        command = [mixfleet, "serve", write_fleet(Path(name)), "--port", "0"]
        with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
            try:
                result = asyncio.run(_soak(server, log, asked))
            except BaseException:
                server.terminate()
                print(log.read_text(), file=sys.stderr)
                raise
    print(json.dumps(result, indent=2))
    if found := complaints(result):
        sys.exit(f"The soak test failed: {'; '.join(found)}.")


if __name__ == "__main__":
    main()
