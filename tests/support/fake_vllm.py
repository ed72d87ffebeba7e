"""A stand-in for `vllm serve`, with the flags, checks and wire format of vLLM 0.35.

Its "model" is a hash of the tokens so far, so a token that is lost or repeated changes all that
follow. A grammar or a presence penalty makes it mind where the prompt ends. Like vLLM it has a
child process, and its nodes must meet before it answers. Each start leaves its arguments and
environment in the folder $FAKE_VLLM_RECORDS, and the last request's body goes there too.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

VOCAB = 200
POISON = [13, 13, 13]  # a prompt that ends the server
UNSTEADY = [14, 14, 14]  # one that each server answers differently, as unlike cards may
STEERED = [-1]  # in the hash, after the prompt
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
TOKEN_S = 0.005


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(zlib.crc32(repr(tokens).encode()) % VOCAB)
    return tokens[len(prompt) :]


def install(folder):
    """Gives the environment in which mixfleet and its scripts take this file for vLLM."""
    program, records = folder / "fake vllm", folder / "records"
    program.write_text(f"#!/bin/sh\nexec '{sys.executable}' -S '{__file__}' \"$@\"\n")
    program.chmod(0o755)
    records.mkdir()
    return {"MIXFLEET_VLLM": str(program), "FAKE_VLLM_RECORDS": str(records)}


def records(environment):
    paths = Path(environment["FAKE_VLLM_RECORDS"]).glob("*.json")
    return [json.loads(path.read_text()) for path in sorted(paths)]


def last_body(environment):
    return json.loads(Path(environment["FAKE_VLLM_RECORDS"], "body").read_text())


def parse(words, environment):
    """Exits on what vLLM would refuse."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("command", choices=["serve"])
    add("model")
    for flag in ("served-model-name", "revision", "host", "master-addr", "generation-config"):
        add(f"--{flag}")
    for flag in ("port", "master-port", "max-model-len", "max-num-seqs", "max-num-batched-tokens"):
        add(f"--{flag}", type=int)
    for flag in ("tensor-parallel-size", "pipeline-parallel-size", "nnodes"):
        add(f"--{flag}", type=int, default=1)
    for flag in ("speculative-config", "kv-transfer-config", "structured-outputs-config"):
        add(f"--{flag}", type=json.loads)
    for flag in ("headless", "enforce-eager", "language-model-only", "trust-remote-code"):
        add(f"--{flag}", action="store_true")
    for flag in ("enable-prompt-tokens-details", "disable-uvicorn-access-log"):
        add(f"--{flag}", action="store_true")
    add("--node-rank", type=int, default=0)
    for flag in ("kv-cache-memory-bytes", "max-num-scheduled-tokens", "pp-microbatch-min-tokens"):
        add(f"--{flag}", type=int)
    add("--gpu-memory-utilization", type=float)
    add("--distributed-executor-backend", choices=["mp", "ray"])
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--quantization", choices=["fp8_per_tensor"])
    floats = ["auto", "bfloat16", "float16"]
    add("--kv-cache-dtype", choices=[*floats, "fp8", "int8_per_token_head", "int4_per_token_head"])
    flags = parser.parse_args(words)
    workers, left_over = divmod(
        flags.tensor_parallel_size * flags.pipeline_parallel_size, flags.nnodes
    )
    assert not left_over and 0 < flags.gpu_memory_utilization <= 1
    assert flags.max_num_batched_tokens >= flags.max_num_seqs
    assert flags.headless == (0 < flags.node_rank < flags.nnodes)
    for name, separator, count in (
        ("VLLM_PP_LAYER_PARTITION", ",", flags.pipeline_parallel_size),
        ("CUDA_VISIBLE_DEVICES", ",", workers),
        ("VLLM_CPU_OMP_THREADS_BIND", "|", workers),
    ):
        if environment.get(name, "") not in ("", "nobind"):
            assert len(environment[name].split(separator)) == count, name
    return flags


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        labels = '{engine="0",model_name="a} b"}'
        counts = {"iteration_tokens_total_count": self.server.steps, "num_preemptions_total": 3}
        self.begin(200)
        if self.path == "/metrics":
            self.send("".join(f"vllm:{name}{labels} {n:.1f}\n" for name, n in counts.items()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        Path(os.environ["FAKE_VLLM_RECORDS"], "body").write_text(json.dumps(body))
        transfer, role = body.get("kv_transfer_params") or {}, self.server.role
        if self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            self.reply(401, {"error": "Unauthorized"})
        elif not 0 <= body["temperature"] <= 2 or not 0 < body["top_p"] <= 1:
            self.reply(400, {"error": {"message": "temperature must be in [0, 2]", "code": 400}})
        elif body["repetition_penalty"] <= 0:
            self.reply(400, {"error": {"message": "repetition_penalty must be greater than zero"}})
        elif body["prompt"] == POISON:
            print(OUT_OF_MEMORY, flush=True)
            os._exit(1)
        elif transfer.get("do_remote_decode") and role == "kv_producer":
            choice = {"token_ids": continuation(body["prompt"], 1), "finish_reason": "length"}
            held = {"do_remote_prefill": True, "remote_block_ids": body["prompt"]}
            self.reply(200, {"choices": [choice], "kv_transfer_params": held})
        elif transfer and (role, transfer["remote_block_ids"]) != ("kv_consumer", body["prompt"]):
            self.reply(400, {"error": {"message": "that KV is not for this request"}})
        else:
            with suppress(ConnectionError):
                self.stream(body)

    def stream(self, body):
        self.begin(200)
        tokens = body["prompt"] + [os.getpid()] * (body["prompt"] == UNSTEADY)
        if body["presence_penalty"] or "structured_outputs" in body:
            tokens += STEERED
        for left in reversed(range(body["max_tokens"])):
            time.sleep(TOKEN_S)
            tokens += (new := continuation(tokens, 1))
            self.server.steps += 1
            reason = "stop" if new[0] in body["stop_token_ids"] else None if left else "length"
            choice = {"text": "\u2028", "finish_reason": reason, "token_ids": new}
            if (count := body["logprobs"]) is not None:
                best = {f"token_id:{VOCAB + rank}": -1.0 - rank for rank in range(count)}
                top = {f"token_id:{new[0]}": -9.0} | best
                choice["logprobs"] = {"token_logprobs": [-9.0], "top_logprobs": [top]}
            self.event({"choices": [choice]})
            if reason:
                break
        details = {"cached_tokens": len(body["prompt"]) // 16 * 16}
        self.event({"choices": [], "usage": {"prompt_tokens_details": details}})
        self.send("data: [DONE]\n\n")

    def event(self, document):
        self.send(f"data: {json.dumps(document, ensure_ascii=False)}\n\n")

    def reply(self, status, document):
        self.begin(status)
        self.send(json.dumps(document))

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def send(self, text):
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, steps = 256, 0


def meet(flags):
    place = (flags.master_addr, flags.master_port)
    if flags.node_rank == 0:
        with socket.create_server(place) as listener:
            return [listener.accept() for _ in range(flags.nnodes - 1)]
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(place)
        time.sleep(0.05)


def main():
    flags = parse(sys.argv[1:], os.environ)
    ours = ("VLLM_", "CUDA_", "HIP_", "GLOO_", "NCCL_", "OMP_")
    environment = {name: value for name, value in os.environ.items() if name.startswith(ours)}
    record = Path(os.environ["FAKE_VLLM_RECORDS"], f"{time.time_ns()}-{os.getpid()}")
    record.write_text(json.dumps(vars(flags) | {"environment": environment}))
    record.rename(record.with_suffix(".json"))
    if action := os.environ.get("FAKE_VLLM_AT_START"):
        time.sleep(0.5 * (action == "fail"))
        sys.exit({"exit": 0, "fail": f"{OUT_OF_MEMORY}\nRuntimeError: Engine core failed"}[action])
    worker = subprocess.Popen(["sleep", "600"])
    _peers = flags.nnodes > 1 and meet(flags)
    if flags.headless:
        sys.exit(worker.wait())
    server = Server((flags.host, flags.port), Handler)
    server.role = (flags.kv_transfer_config or {}).get("kv_role")
    server.serve_forever()


if __name__ == "__main__":
    main()
