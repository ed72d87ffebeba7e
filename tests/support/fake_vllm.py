"""A stand-in for `vllm serve`, with the flags, checks and wire format of vLLM 0.35.

Its "model" is a hash of the tokens so far, so a token that is lost or repeated changes all that
follow. A grammar or a presence penalty makes it mind where the prompt ends. Like vLLM it has a
child process, and its nodes must meet before it answers. Each start leaves its arguments and
environment in the folder $FAKE_VLLM_RECORDS, and the last request's body goes there too.

Its own chat route answers as `chat_deltas` says, and hangs at the word in $FAKE_VLLM_HANGS_AT.
It gives embeddings only under `--runner pooling`.

WEDGE stops its engine, or starts that again, while its HTTP side goes on answering. SIGTERM aborts
its requests before it exits. $FAKE_VLLM_LACKS may name "nixl", so that no KV cache arrives, or
the routes "health_generate" and "models".
"""

import argparse
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

VOCAB = 200
POISON = [13, 13, 13]  # a prompt that ends the server
UNSTEADY = [14, 14, 14]  # one that each server answers differently, as unlike cards may
STEERED = [-1]  # in the hash, after the prompt
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
TOKEN_S = 0.005
IMAGE_TOKENS = 600
CALL_ID = "a1b2c3d4e"  # Mistral's templates accept no other form
WEDGE = signal.SIGUSR1
BODY_DEFAULTS = {
    **dict.fromkeys(("model", "stream", "logprobs", "kv_transfer_params", "presence_penalty")),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1),
    "stop_token_ids": [],
}


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(zlib.crc32(repr(tokens).encode()) % VOCAB)
    return tokens[len(prompt) :]


def prompt_logprobs(prompt, count):
    """A hash has no probabilities. `transformers_vllm.py` puts a real model in its place."""
    return []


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
    add("--mm-encoder-tp-mode", choices=["weights", "data"])
    add("--hf-overrides", type=json.loads)
    for flag in ("headless", "enforce-eager", "language-model-only", "trust-remote-code"):
        add(f"--{flag}", action="store_true")
    for flag in ("enable-prompt-tokens-details", "disable-uvicorn-access-log"):
        add(f"--{flag}", action="store_true")
    add("--enable-auto-tool-choice", action="store_true")
    for flag in ("tool-call-parser", "reasoning-parser", "runner"):
        add(f"--{flag}")
    add("--max-num-queued-reqs", type=int)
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
    assert flags.tool_call_parser or not flags.enable_auto_tool_choice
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


class Engine:
    """Runs `max_num_seqs` requests at a time, and makes the others wait."""

    def __init__(self, flags, peers):
        self.steps, self.running, self.waiting = 0, set(), set()
        self.wedged = self.stopping = False
        self._slots, self._peers = threading.Semaphore(flags.max_num_seqs), peers

    @property
    def lost_a_node(self):
        return bool(select.select(self._peers, [], [], 0)[0])

    @contextmanager
    def slot(self, request):
        self.waiting.add(request)
        with self._slots:
            self.waiting.remove(request)
            self.running.add(request)
            try:
                yield
            finally:
                self.running.remove(request)

    def step(self, within_s=float("inf")):
        """False if no step ended in that time."""
        deadline_s = time.monotonic() + within_s
        time.sleep(TOKEN_S)
        while self.wedged and time.monotonic() < deadline_s:
            time.sleep(0.02)
        return not self.wedged


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.engine, self.flags = self.server.engine, self.server.flags
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path == "/health":
            self.begin(200)
        elif path == "/health_generate" and not lacks("health_generate"):
            self.probe(float(parse_qs(query).get("timeout_s", [20])[0]))
        elif path == "/metrics":
            self.metrics()
        elif path != "/v1/models" or lacks("models"):
            self.reply(404, {"detail": "Not Found"})
        elif self.authorized():
            flags = self.flags
            card = {"id": flags.served_model_name, "root": flags.model}
            self.reply(200, {"data": [card | {"max_model_len": flags.max_model_len}]})

    def probe(self, timeout_s):
        if self.engine.stopping or self.engine.lost_a_node:
            self.reply(503, {"status": "not_ready", "reason": "probe_failed"})
        elif not self.engine.step(timeout_s):
            self.reply(503, {"status": "not_ready", "reason": "probe_timeout"})
        else:
            self.begin(200)

    def metrics(self):
        labels, engine = '{engine="0",model_name="a} b"}', self.engine
        counts = {
            "iteration_tokens_total_count": engine.steps,
            "num_preemptions_total": 3 * bool(engine.steps),
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.waiting),
        }
        self.begin(200)
        self.send("".join(f"vllm:{name}{labels} {n:.1f}\n" for name, n in counts.items()))

    def authorized(self):
        key = os.environ.get("VLLM_API_KEY")
        if refused := key and self.headers["Authorization"] != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
        return not refused

    def do_POST(self):
        given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.authorized():
            return
        draft = Path(os.environ["FAKE_VLLM_RECORDS"], f"body-{threading.get_native_id()}")
        draft.write_text(json.dumps(given))
        draft.rename(draft.with_name("body"))
        body, flags = BODY_DEFAULTS | given, self.flags
        transfer, connector = body["kv_transfer_params"] or {}, flags.kv_transfer_config or {}
        queued = len(self.engine.running) + len(self.engine.waiting)
        if body["model"] not in (None, flags.served_model_name):
            self.refuse(404, f"The model `{body['model']}` does not exist.")
        elif not 0 <= body["temperature"] <= 2 or not 0 < body["top_p"] <= 1:
            self.refuse(400, "temperature must be in [0, 2]")
        elif body["repetition_penalty"] <= 0:
            self.refuse(400, "repetition_penalty must be greater than zero")
        elif self.path == "/v1/embeddings":
            self.embed(body)
        elif self.path == "/v1/chat/completions":
            self.chat(body)
        elif len(body["prompt"]) + body["max_tokens"] > flags.max_model_len:
            self.refuse(400, f"This model's maximum context length is {flags.max_model_len}")
        elif flags.max_num_queued_reqs and queued >= flags.max_num_queued_reqs:
            self.refuse(503, "The engine is currently busy and cannot accept new requests")
        elif body["prompt"] == POISON:
            print(OUT_OF_MEMORY, flush=True)
            os._exit(1)
        elif not body["stream"]:
            self.complete(body, keep=transfer.get("do_remote_decode") and connector)
        elif transfer and connector and (lacks("nixl") or transfer["prompt"] != body["prompt"]):
            self.lose_kv(body, connector.get("kv_load_failure_policy", "fail"))
        else:
            self.stream(body)

    def complete(self, body, keep):
        with self.engine.slot(self):
            self.engine.step()
        choice = {"token_ids": continuation(body["prompt"], 1), "finish_reason": "length"}
        if count := body.get("prompt_logprobs"):
            choice["prompt_logprobs"] = [None, *prompt_logprobs(body["prompt"], count)]
        kept = {"prompt": body["prompt"], "remote_prefill_cached_tokens": cached_tokens(body)}
        self.reply(200, {"choices": [choice], "kv_transfer_params": kept if keep else None})

    def lose_kv(self, body, policy):
        if policy == "recompute":
            self.stream(body)
        else:
            self.begin(200)
            self.event({"error": {"message": "Internal server error", "code": 500}})
            self.send("data: [DONE]\n\n")

    def stream(self, body):
        self.begin(200)
        with self.engine.slot(self):
            self.generate(body)
        details = {"cached_tokens": cached_tokens(body)}
        self.event({"choices": [], "usage": {"prompt_tokens_details": details}})
        self.send("data: [DONE]\n\n")

    def generate(self, body):
        tokens = body["prompt"] + [os.getpid()] * (body["prompt"] == UNSTEADY)
        if body["presence_penalty"] or "structured_outputs" in body:
            tokens += STEERED
        for left in reversed(range(body["max_tokens"])):
            self.engine.step()
            if self.engine.stopping:
                self.event({"choices": [{"token_ids": [], "finish_reason": "abort"}]})
                break
            tokens += (new := continuation(tokens, 1))
            self.engine.steps += 1
            reason = "stop" if new[0] in body["stop_token_ids"] else None if left else "length"
            choice = {"text": "\u2028", "finish_reason": reason, "token_ids": new}
            if (count := body["logprobs"]) is not None:
                best = {f"token_id:{VOCAB + rank}": -1.0 - rank for rank in range(count)}
                top = {f"token_id:{new[0]}": -9.0} | best
                choice["logprobs"] = {"token_logprobs": [-9.0], "top_logprobs": [top]}
            self.event({"choices": [choice]})
            if reason:
                break

    def embed(self, body):
        if self.flags.runner != "pooling":
            return self.reply(404, {"detail": "Not Found"})
        sizes = [len(each) for each in body["input"]]
        data = [{"object": "embedding", "index": i, "embedding": [n]} for i, n in enumerate(sizes)]
        usage = {"prompt_tokens": sum(sizes), "total_tokens": sum(sizes)}
        return self.reply(200, {"model": body["model"], "data": data, "usage": usage})

    def chat(self, body):
        prompt, transfer = chat_prompt(body["messages"]), body["kv_transfer_params"] or {}
        if body.get("tools") and not self.flags.enable_auto_tool_choice:
            self.refuse(400, '"auto" tool choice requires --enable-auto-tool-choice')
        elif len(prompt) >= (most := self.flags.max_model_len):
            self.refuse(400, f"This model's maximum context length is {most} tokens.")
        elif not body["stream"]:
            kept = {"prompt": prompt, "remote_prefill_cached_tokens": 0}
            reply = {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}
            self.reply(200, reply | {"kv_transfer_params": kept if transfer else None})
        else:
            assert not transfer or transfer["prompt"] == prompt
            self.begin(200)
            with self.engine.slot(self):
                self.write_chat(body, prompt)
            self.send("data: [DONE]\n\n")

    def write_chat(self, body, prompt):
        deltas, most = chat_deltas(body), body["max_tokens"]
        ending = "length" if most and most < len(deltas) else "tool_calls"
        ending = "stop" if ending != "length" and "content" in deltas[-1] else ending
        deltas, usage = deltas[:most], {"prompt_tokens": len(prompt), "completion_tokens": 0}
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        for count, delta in enumerate(deltas, 1):
            self.engine.step()
            if delta.get("content", "") == os.environ.get("FAKE_VLLM_HANGS_AT"):
                threading.Event().wait()
            if count == 1:
                self.event({"choices": [role], "prompt_token_ids": prompt, "usage": usage})
            self.engine.steps += 1
            reason = ending if count == len(deltas) else None
            choice = {"delta": delta, "finish_reason": reason, "token_ids": [count % VOCAB]}
            if body["logprobs"]:
                scored = {"token": f"token_id:{count % VOCAB}", "logprob": -9.0}
                best = [scored] * body.get("top_logprobs", 0)
                choice["logprobs"] = {"content": [scored | {"top_logprobs": best}]}
            usage["completion_tokens"] = count
            self.event({"choices": [choice], "usage": usage})
        details = {"prompt_tokens_details": {"cached_tokens": cached_tokens({"prompt": prompt})}}
        self.event({"choices": [], "usage": usage | details})

    def event(self, document):
        self.send(f"data: {json.dumps(document, ensure_ascii=False)}\n\n")

    def refuse(self, status, message):
        self.reply(status, {"error": {"message": message, "code": status}})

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
    request_queue_size = 256


def lacks(feature):
    return feature in os.environ.get("FAKE_VLLM_LACKS", "").split()


def cached_tokens(body):
    return len(body["prompt"]) // 16 * 16


def chat_prompt(messages):
    """A token for each message, and many for each image."""
    parts = [part for each in messages if type(each["content"]) is list for part in each["content"]]
    return [1] * (len(messages) + IMAGE_TOKENS * sum("image_url" in part for part in parts))


def chat_deltas(body):
    """It reasons, and then calls the first tool, or repeats the last message a word at a time."""
    last = body["messages"][-1]
    if body.get("tools") and last["role"] != "tool":
        named = {"name": body["tools"][0]["function"]["name"]}
        calls = [{"id": CALL_ID, "type": "function", "function": named}]
        calls += [{"function": {"arguments": part}} for part in ('{"city": ', '"Köln"}')]
        return [{"reasoning": "Hm."}, {}, *({"tool_calls": [{"index": 0} | c]} for c in calls)]
    text = last["content"] if type(last["content"]) is str else "A picture."
    return [{"reasoning": "Hm."}, *({"content": word} for word in re.findall(r"\S+ ?", text))]


def meet(flags):
    place = (flags.master_addr, flags.master_port)
    if flags.node_rank == 0:
        with socket.create_server(place) as listener:
            return [listener.accept()[0] for _ in range(flags.nnodes - 1)]
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(place)
        time.sleep(0.05)


def main():
    flags = parse(sys.argv[1:], os.environ)
    ours = ("VLLM_", "CUDA_", "HIP_", "ZE_", "GLOO_", "NCCL_", "OMP_")
    environment = {name: value for name, value in os.environ.items() if name.startswith(ours)}
    record = Path(os.environ["FAKE_VLLM_RECORDS"], f"{time.time_ns()}-{os.getpid()}")
    record.write_text(json.dumps(vars(flags) | {"environment": environment}))
    record.rename(record.with_suffix(".json"))
    if action := os.environ.get("FAKE_VLLM_AT_START"):
        time.sleep(0.5 * (action == "fail"))
        sys.exit({"exit": 0, "fail": f"{OUT_OF_MEMORY}\nRuntimeError: Engine core failed"}[action])
    worker = subprocess.Popen(["sleep", "600"])
    peers = meet(flags) if flags.nnodes > 1 else []
    if flags.headless:
        sys.exit(worker.wait())
    server = Server((flags.host, flags.port), Handler)
    server.flags, server.engine = flags, (engine := Engine(flags, peers))

    def shut_down(*_):
        engine.stopping = True
        worker.kill()
        threading.Timer(0.3, os._exit, [0]).start()

    signal.signal(signal.SIGTERM, shut_down)
    signal.signal(WEDGE, lambda *_: setattr(engine, "wedged", not engine.wedged))
    server.serve_forever()


if __name__ == "__main__":
    main()
