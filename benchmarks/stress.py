"""How long a bystander waits beside each kind of heavy request.

While a heavy request is open, one client asks for /health and another for a one-token chat, again
and again. The chats are in turn plain, in JSON mode, and large. The slowest answer of each client
is reported, beside that of an idle server in the same round.
The exit status is 1 if any took a second, other than beside a flood from its own API key.

There are two servers. One runs SmolLM2 on a CPU core. The other has a null worker and a context of
131,072 tokens, so that its front gets tokens faster than any GPU gives them.
"""

import argparse
import json
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import snapshot_download
from overheads import null_server, one_replica
from servers import API_KEY, SMOLLM, cpu_fleet, in_turn, keep_to_cores, served, spread

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
LONGEST_S = 20.0  # after which a heavy request's client hangs up
ALLOWED_S = 1.0
NULL_CONTEXT = 131_072
FLOOD = "30 schemas that take minutes to compile"


@dataclass(frozen=True)
class Heavy:
    body: Mapping[str, object]
    route: str = CHAT
    copies: int = 1


def with_schema(schema: Mapping[str, object]) -> dict[str, object]:
    named = {"name": "answer", "schema": schema}
    form = {"type": "json_schema", "json_schema": named}
    return HELLO | {"response_format": form, "max_tokens": 16, "seed": 0}


def heavy_requests(logprob_tokens: int) -> dict[str, Heavy | None]:
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(1000)
    }
    chain = {"$defs": links | {"d1000": {"type": "integer"}}, "$ref": "#/$defs/d0"}
    wide = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(600)}}
    slow = {"type": "integer", "multipleOf": 9_999_991}
    nested = {"$ref": "#/$defs/a"}
    readings = [{"type": "array", "maxItems": most, "items": nested} for most in range(1, 800)]
    ambiguous = {
        "$defs": {"a": {"type": "array", "items": {"anyOf": [nested, *readings]}}},
        "type": "object",
        "properties": {"a": nested},
        "required": ["a"],
    }
    many = {"n": 128, "ignore_eos": True, "seed": 0}

    def said(text: str, times: int = 1) -> dict[str, object]:
        return {"messages": [{"role": "user", "content": text}] * times}

    return {
        "Nothing": None,
        "1,000 `$defs` in a chain": Heavy(with_schema(chain)),
        "600 optional properties": Heavy(with_schema(wide)),
        "A schema that takes minutes to compile": Heavy(with_schema(slow)),
        "A schema whose masks take seconds": Heavy(
            with_schema(ambiguous) | {"logit_bias": {"75": 100}}  # the token of [
        ),
        FLOOD: Heavy(with_schema(slow), copies=30),
        "Eight prompts of 2.6 MB": Heavy(said("Far too many words. " * 130_000), copies=8),
        "The same, with no spaces": Heavy(said("很长的提示。" * 145_000), copies=8),
        "400,000 messages": Heavy(said("a", 400_000)),
        "`n=128` with 20 logprobs, unstreamed": Heavy(
            HELLO | many | {"logprobs": True, "top_logprobs": 20, "max_tokens": logprob_tokens}
        ),
        "`n=128` with no `max_tokens`": Heavy(HELLO | many | {"stream": True}),
        "A list of 1,000 prompts": Heavy(
            {"prompt": [[1000 + n] * 32 for n in range(1000)], "max_tokens": 8}, TEXT
        ),
    }


def send(client: httpx2.Client, route: str, body: bytes) -> tuple[str, float]:
    """How it ended, and after how many seconds."""
    started_s, outcome = time.perf_counter(), "still open"
    with (
        suppress(httpx2.ReadTimeout),
        client.stream("POST", route, content=body, timeout=LONGEST_S) as response,
    ):
        if all(time.perf_counter() - started_s < LONGEST_S for _ in response.iter_raw()):
            outcome = str(response.status_code)
    return outcome, time.perf_counter() - started_s


def slowest(ask: Callable[[], httpx2.Response], over: Callable[[], bool]) -> float:
    times_s: list[float] = []
    while len(times_s) < 3 or not over():
        started_s = time.perf_counter()
        ask().raise_for_status()
        times_s.append(time.perf_counter() - started_s)
        time.sleep(0.03)
    return max(times_s)


def beside(client: httpx2.Client, heavy: Heavy | None) -> tuple[str, float, float, float]:
    """The heavy request's outcome and seconds, and the slowest /health and one-token chat."""
    kinds = cycle([{}, {"response_format": {"type": "json_object"}}, {"ignored": "a" * 200_000}])
    with ThreadPoolExecutor(40) as pool:
        if heavy:
            body = json.dumps(heavy.body, ensure_ascii=False).encode()
            sent = [pool.submit(send, client, heavy.route, body) for _ in range(heavy.copies)]
        else:
            sent = [pool.submit(lambda: (time.sleep(2) or "", 0.0))]
        bystanders = [
            pool.submit(slowest, ask, lambda: all(each.done() for each in sent))
            for ask in (
                lambda: client.get("/health"),
                lambda: client.post(CHAT, json=HELLO | {"max_tokens": 1} | next(kinds)),
            )
        ]
    health_s, chat_s = (each.result() for each in bystanders)
    return *max(each.result() for each in sent), health_s, chat_s


def report(title: str, url: str, logprob_tokens: int, rounds: int) -> float:
    """Print a table, and return the longest wait of any bystander."""
    cases, results = heavy_requests(logprob_tokens), defaultdict(list)
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        for number in range(rounds):
            for name in in_turn(list(cases), number):
                results[name].append(beside(client, cases[name]))
    print(f"\n| {title} | Its outcome | Its seconds | Slowest `/health` | Slowest chat |")
    print("|---|---|---|---|---|")
    for name in cases:
        outcomes, *columns = zip(*results[name], strict=True)
        cells = [name, ", ".join(sorted(set(outcomes))), *map(spread, columns)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return max(max(each[2:]) for name, rows in results.items() if name != FLOOD for each in rows)


@contextmanager
def long_context_model() -> Iterator[str]:
    """SmolLM2's tokenizer and shape, with a longer context. A null worker needs no weights."""
    with TemporaryDirectory() as folder:
        source = snapshot_download(SMOLLM, allow_patterns="*.json", ignore_patterns="*/*")
        for file in Path(source).glob("*.json"):
            shutil.copyfile(file, Path(folder, file.name))
        config = json.loads((path := Path(folder, "config.json")).read_text())
        path.write_text(json.dumps(config | {"max_position_embeddings": NULL_CONTEXT}))
        yield folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["model", "null"])
    asked, waits_s = parser.parse_args(), []
    keep_to_cores(2)
    if asked.only != "null":
        pin = {"limits": {"max_sequences": 16, "max_batch_tokens": 64}}
        fleet = cpu_fleet(
            [{"memory": "3 GiB", "threads": 1}],
            [pin | {"stages": [{"cards": ["local/0"]}]}],
            max_context=8192,
            input_tokens=32,
            output_tokens=32,
        )
        with served({"model": fleet}) as servers:
            url = str(servers["model"].client.base_url.join("/"))
            waits_s.append(report("SmolLM2 on a core, beside", url, 4, asked.rounds))
    if asked.only != "model":
        with (
            long_context_model() as model,
            null_server(one_replica(model, max_context=NULL_CONTEXT)) as (port, _),
        ):
            url = f"http://127.0.0.1:{port}"
            waits_s.append(report("A null worker, beside", url, 2048, asked.rounds))
    sys.exit(max(waits_s) >= ALLOWED_S)


if __name__ == "__main__":
    main()
