"""What the serving benchmarks share: real `mixfleet serve` processes, on the same cores."""

import json
import os
import platform
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import openai

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDINARY_TOKENS = range(100, 49_000)
API_KEY = "benchmark"

warnings.filterwarnings("ignore", "deprecated$")  # openai's, at each text completion


Batch = list[list[int]]


@dataclass(frozen=True)
class Run:
    """Some requests, all sent at once. What an engine does not tell is left empty."""

    seconds: float
    answers: Sequence[list[int]] = ()
    token_gaps_s: Sequence[float] = ()
    cached_tokens: int = 0


@dataclass(frozen=True)
class Server:
    model: str
    client: openai.OpenAI

    def complete(self, prompt: list[int], output_tokens: int) -> openai.Stream[Any]:
        """Greedy, and past any end-of-sequence token. The last chunk has only the usage."""
        return self.client.completions.create(**self._request(prompt, output_tokens))

    def run(self, prompts: Batch, output_tokens: int) -> Run:
        """Streamed, and parsed once the clock has stopped: the clients share the server's cores."""

        def receive(prompt: list[int]) -> list[tuple[float, str]]:
            create = self.client.completions.with_streaming_response.create
            with create(**self._request(prompt, output_tokens)) as response:
                lines = (line for line in response.iter_lines() if line.startswith("data: {"))
                return [(time.perf_counter(), line.removeprefix("data: ")) for line in lines]

        start_s = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = list(pool.map(receive, prompts))
        seconds, answers, gaps_s, cached_tokens = time.perf_counter() - start_s, [], [], 0
        for *chunks, (_, last) in streams:
            if "usage" not in (end := json.loads(last)):
                sys.exit(f"A request failed: {last}")
            ids = [json.loads(chunk)["choices"][0].get("token_ids") or [] for _, chunk in chunks]
            answers.append([token for each in ids for token in each])
            gaps_s += [later - earlier for (earlier, _), (later, _) in pairwise(chunks)]
            cached_tokens += (end["usage"].get("prompt_tokens_details") or {}).get(
                "cached_tokens", 0
            )
        return Run(seconds, answers, gaps_s, cached_tokens)

    def _request(self, prompt: list[int], output_tokens: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "extra_body": {"ignore_eos": True, "return_token_ids": True},
        }

    def total(self, counter: str) -> float:
        url = str(self.client.base_url.join("/status"))
        return sum(each[counter] for each in self.client.get(url, cast_to=object)["replicas"])


def cpu_fleet(
    cards: Sequence[Mapping[str, object]], pins: Sequence[object] = (), **defaults: object
) -> dict[str, object]:
    """One host, named local, that serves in float32."""
    return {
        "defaults": {"model": SMOLLM, "weights": "fp32", "kv": "fp32", "tpot": "none", **defaults},
        "hosts": [{"name": "local", "cards": [{"type": "cpu", **card} for card in cards]}],
        "pin": pins,
    }


@contextmanager
def served(fleets: Mapping[str, object]) -> Iterator[dict[str, Server]]:
    """A server for each fleet. All stay up, since an idle one takes next to no time."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        started = {}
        for index, (name, fleet) in enumerate(fleets.items()):
            path, log = Path(folder, f"{index}.yaml"), Path(folder, f"{index}.log")
            path.write_text(json.dumps(fleet))
            mixfleet = Path(sys.executable).with_name("mixfleet")
            command = [mixfleet, "serve", path, "--port", "0", "--api-key", API_KEY]
            with log.open("w") as stderr:
                process = stack.enter_context(subprocess.Popen(command, stderr=stderr))
            stack.callback(process.terminate)
            started[name] = (process, log)
        yield {name: when_ready(*each) for name, each in started.items()}


def when_ready(process: subprocess.Popen[bytes], log: Path) -> Server:
    while not (ready := re.search(r"Serving (.*) at (\S+) ", log.read_text())):
        if process.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.2)
    return Server(ready[1], openai.OpenAI(base_url=ready[2], api_key=API_KEY, max_retries=0))


def keep_to_cores(count: int) -> list[int]:
    """Every thread and process started from now on inherits them. Prints the hardware."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    if len(cores) < count:
        sys.exit(f"Only {len(cores)} cores are available, not {count}.")
    os.sched_setaffinity(0, cores)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"Measured on {name[1] if name else platform.machine()}, cores {cores}, "
        f"load average {os.getloadavg()[0]:.1f} at the start; "
        f"torch {version('torch')}, transformers {version('transformers')}",
        flush=True,
    )
    return cores


def in_turn(names: Sequence[str], number: int) -> list[str]:
    """Each goes first as often as the others, so that a drift in speed favours none."""
    first = number % len(names)
    return [*names[first:], *names[:first]]


def spread(values: Sequence[float], places: int = 2) -> str:
    """The median and the range."""
    return f"{median(values):.{places}f} ({min(values):.{places}f} to {max(values):.{places}f})"
