"""Other engines, each set up to do its best on the given cores. mixfleet needs none of them."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile

import openai
from servers import API_KEY, SMOLLM, Batch, Run, Server

from mixfleet.executor.launch.local import LOOPBACK, free_port


class Transformers:
    """`generate` on one static batch, in this process."""

    def __init__(self, cores: Sequence[int]) -> None:
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        torch.set_num_threads(len(cores))
        self._model = AutoModelForCausalLM.from_pretrained(
            SMOLLM, dtype=torch.float32, attn_implementation="sdpa"
        )
        self._model.generation_config.eos_token_id = None

    def run(self, prompts: Batch, output_tokens: int) -> Run:
        import torch

        ids, start_s = torch.tensor(prompts), time.perf_counter()
        with torch.inference_mode():
            output = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=output_tokens,
            )
        return Run(time.perf_counter() - start_s, output[:, ids.shape[1] :].tolist())


@dataclass(frozen=True)
class LlamaCpp:
    """Its own `llama-batched-bench`: one static batch, with no sampling and no HTTP to pay for."""

    program: Path
    model: Path
    cores: Sequence[int]
    _flash: dict[int, str] = field(default_factory=dict)  # the faster setting, by batch size

    def run(self, prompts: Batch, output_tokens: int) -> Run:
        """It draws random prompts of the same length by itself."""
        clients = len(prompts)
        if clients not in self._flash:
            trials = {each: self._time(prompts, output_tokens, each) for each in ("on", "off")}
            self._flash[clients] = min(trials, key=trials.__getitem__)
            return Run(min(trials.values()))
        return Run(self._time(prompts, output_tokens, self._flash[clients]))

    def _time(self, prompts: Batch, output_tokens: int, flash: str) -> float:
        clients, input_tokens, threads = len(prompts), len(prompts[0]), len(self.cores)
        flags = {
            "-m": self.model,
            "-t": threads,
            "-tb": threads,
            "-fa": flash,
            "-c": clients * (input_tokens + output_tokens),
            "-npl": clients,
            "-npp": input_tokens,
            "-ntg": output_tokens - 1,  # the prefill gives the first token
            "--output-format": "jsonl",
        }
        command = [self.program, *(str(word) for flag in flags.items() for word in flag)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if not (result := re.search(r'\{"n_kv_max.*\}', done.stdout)):
            sys.exit(f"llama.cpp gave no result: {done.stderr[-2000:]}")
        return json.loads(result[0])["t"]


@contextmanager
def vllm_server(program: Path, cores: Sequence[int], clients: int) -> Iterator[Server]:
    """Its CPU build, compiled, on all of the cores. By default it would leave one to its front."""
    port = free_port("127.0.0.1")
    command = [
        *(program, "serve", SMOLLM, "--host", "127.0.0.1", "--port", str(port)),
        *("--api-key", API_KEY, "--dtype", "float32", "--max-model-len", "2048"),
        *("--max-num-seqs", str(clients), "--enable-prompt-tokens-details"),
        *("--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.2"),
        "--disable-uvicorn-access-log",
    ]
    environment = {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        # It reports to nobody, and listens on loopback alone.
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    # Its manual asks for these two, where its environment or the system has them.
    folders = (program.parents[1] / "lib", Path("/usr/lib", f"{platform.machine()}-linux-gnu"))
    paths = (
        each / name for name in ("libtcmalloc_minimal.so.4", "libiomp5.so") for each in folders
    )
    environment["LD_PRELOAD"] = ":".join(str(path) for path in paths if path.exists())
    print(f"vLLM preloads {environment['LD_PRELOAD'] or 'nothing'}", flush=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=API_KEY, max_retries=0)
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(
            command, env=os.environ | environment, stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        try:
            while not _answers(client):
                if process.poll() is not None:
                    sys.exit(f"vLLM did not start: {Path(log.name).read_text()[-4000:]}")
                time.sleep(1)
            yield Server(SMOLLM, client)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def _answers(client: openai.OpenAI) -> bool:
    with suppress(openai.APIConnectionError):
        return bool(client.models.list(timeout=5).data)
    return False
