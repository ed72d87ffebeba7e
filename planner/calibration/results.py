"""Reads the results of `mixfleet bench --json` and `vllm bench serve` as measurements."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path
from random import Random
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from mixfleet.common.errors import InputError, invalid_json, suggestion
from mixfleet.planner.calibration.measurements import Measurement, find_model, measurement_of
from mixfleet.planner.calibration.plan_runs import PlanRun
from mixfleet.planner.plan.file import plan_from_document
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan, model_plan
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.simulator.arrivals import (
    AllAtOnce,
    TraceReplay,
    arriving_at,
    draw_requests,
    poisson_times,
)
from mixfleet.planner.simulator.limits import check_drawn
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.workload.traces import Trace
from mixfleet.planner.workload.workload import Workload

_MOST_FAILED = 0.05  # of a run's requests
_NEAR = 0.1  # lengths, rates and hit rates within this of each other count as the same
# A longer run is in steady state, and is simulated by this many requests, or rounds of its clients.
_SIMULATED_REQUESTS, _SIMULATED_ROUNDS = 1000, 10
_HAD_DRAFTS = (
    "this run had speculative decoding, whose acceptance would be taken for the cards' speed. "
    "Measure a run without it."
)
_NOT_A_RESULT = "not a result of `mixfleet bench --json` or of `vllm bench serve --save-result`."

Amount = Annotated[float, Field(gt=0, lt=1e12)]
Latency = Annotated[float, Field(ge=0, lt=1e12)]  # vLLM gives 0 where there is none
Fields = TypeVar("Fields", bound=BaseModel)


class Layout(BaseModel):
    """What served a run, as flags or a result's metadata give it. The names are `estimate`'s."""

    card: str | None = None
    tp: int | None = None
    pp: int | None = None
    hosts: int | None = None
    link: str | None = None
    p2p: bool | None = None
    power_limit: Amount | None = None  # watts
    network: str | None = None
    weights: str | None = None
    kv: str | None = None


@dataclass(frozen=True)
class Served:
    """What the user says served the runs: a plan or one of its replicas, or else a layout."""

    plan: Plan | None = None
    replica: str | None = None
    layout: Mapping[str, Any] | None = None  # keys of Layout
    model: str | None = None


class _Result(BaseModel):
    """A run, under the names that `mixfleet bench` gives its figures."""

    model: str
    requests: PositiveInt  # with those that failed
    failed: int = 0
    clients: PositiveInt | None = None
    offered_requests_per_s: Amount | None = None
    seed: int = 0
    input_tokens_mean: Amount
    output_tokens_mean: Amount
    prefix_hit_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    output_tokens_per_s: Amount
    ttft_ms_p50: Latency | None = None
    tpot_ms_p50: Latency | None = None


class _VllmResult(BaseModel):
    """The keys of `vllm bench serve` that give a run."""

    model_id: str
    num_prompts: PositiveInt
    completed: PositiveInt
    request_rate: Annotated[float, Field(gt=0)]  # or "inf"
    max_concurrency: PositiveInt | None = None
    max_concurrent_requests: int | None = None
    request_throughput: Amount
    total_input_tokens: PositiveInt
    total_output_tokens: PositiveInt
    output_throughput: Amount
    median_ttft_ms: Latency | None = None
    median_tpot_ms: Latency | None = None
    failed: int | None = None

    def offered_rate(self) -> float | None:
        """The rate of arrivals, or None if requests were sent as fast as they were answered."""
        if self.max_concurrency and self.request_throughput < (1 - _NEAR) * self.request_rate:
            return None
        if isfinite(self.request_rate):
            return self.request_rate
        # Requests with no limit overlap, unless a trace's own times spaced them out.
        spaced = (self.max_concurrent_requests or self.completed) < self.completed / 2
        return self.request_throughput if spaced else None

    def as_result(self) -> _Result:
        failed = self.num_prompts - self.completed if self.failed is None else self.failed
        rate = self.offered_rate()
        return _Result(
            model=self.model_id,
            requests=self.completed + max(failed, 0),
            failed=failed,
            clients=None if rate else min(self.max_concurrency or self.completed, self.completed),
            offered_requests_per_s=rate,
            input_tokens_mean=self.total_input_tokens / self.completed,
            output_tokens_mean=self.total_output_tokens / self.completed,
            output_tokens_per_s=self.output_throughput,
            ttft_ms_p50=self.median_ttft_ms,
            tpot_ms_p50=self.median_tpot_ms,
        )


def is_result(path: Path, text: str) -> bool:
    """Tell a result, which is JSON, from a table."""
    return path.suffix in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))


def read_results(
    path: Path, text: str, served: Served, engine: str | None
) -> Iterator[Measurement | PlanRun]:
    """Read a file's runs. `engine` is the profile that the user named, if any."""
    for origin, document in _documents(path, text):
        try:
            yield _run(origin, document, served, engine, path.parent)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None


def _documents(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each JSON value with its place. `--append-result` puts several in one file."""
    if not text.strip():
        raise InputError(f"{path}: it is empty. The command that wrote it may have failed.")
    decoder, start = json.JSONDecoder(), 0
    while (start := len(text) - len(text[start:].lstrip())) < len(text):
        line = text.count("\n", 0, start) + 1
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise invalid_json(path, error) from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}:{line}: {_NOT_A_RESULT}") from None
        for document in value if isinstance(value, list) and value else [value]:
            yield f"{path}:{line}", document


def _run(
    origin: str, document: Any, served: Served, engine: str | None, folder: Path
) -> Measurement | PlanRun:
    result = _result(document)
    if result.failed > _MOST_FAILED * result.requests:
        raise InputError(
            f"{result.failed:,} of {result.requests:,} requests failed, so the rest do not show "
            "the speed of that load. Run it again."
        )
    plan = served.plan
    if not plan and document.get("plan"):
        plan = model_plan(plan_from_document(document["plan"]), None)
    if plan:
        if served.layout or served.model:
            flag = next(iter(served.layout or ["model"])).replace("_", "-")
            raise InputError(f"a plan already says what served this run. Drop --{flag}.")
        return _plan_run(origin, result, plan, served.replica)
    layout = {**(served.layout or {}), **_read(Layout, document).model_dump(exclude_none=True)}
    if "card" not in layout or served.replica:
        raise InputError(
            "this result does not say which cards served it. Give their plan with --plan, or "
            "one replica's layout with --card, --tp and --pp."
        )
    if not engine and "model_id" not in document:
        raise InputError("this result does not say which engine served it. Give --engine.")
    if (result.prefix_hit_rate or 0) > _NEAR:
        raise InputError(
            "this run had cached prefixes, which only a plan can predict. Give --plan."
        )
    row = {"engine": engine or "vllm", "model": served.model or result.model, **layout}
    if "power_limit" in row:
        row["power_limit_w"] = row.pop("power_limit")
    return measurement_of(origin, row | _as_row(result), lambda name: find_model(name, folder))


def _result(document: Any) -> _Result:
    keys = document.keys() if isinstance(document, dict) else ()
    if "replicas" in keys and "fleet" in keys:
        raise InputError("this is a plan. Give it with --plan, beside the results of its runs.")
    if "ramp_up_strategy" in keys:
        raise InputError("this run's rate was ramped up. Run it again at one rate.")
    if "spec_decode_acceptance_rate" in keys:
        raise InputError(_HAD_DRAFTS)
    if "model_id" in keys and "completed" in keys:
        return _read(_VllmResult, document).as_result()
    if "measured_s" in keys and document.get("figures") == "measured":
        return _read(_Result, document)
    raise InputError(_NOT_A_RESULT)


def _read(kind: type[Fields], document: Any) -> Fields:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"is {first['input']!r:.40}: {first['msg'].lower()}"
        if first["type"] == "missing" or first["input"] is None:
            cause = "is missing"
        raise InputError(f"'{first['loc'][0]}' {cause}.") from None


def _as_row(result: _Result) -> dict[str, Any]:
    """Return the load and the figures of a run, as a row of a table has them."""
    prompt, answer = result.input_tokens_mean, result.output_tokens_mean
    row: dict[str, Any] = {"input_tokens": round(prompt), "output_tokens": round(answer)}
    if result.clients:
        row |= {"concurrency": result.clients, "output_tokens_per_s": result.output_tokens_per_s}
        if result.clients >= result.requests > 1:
            return row | {"mode": "static_batch"}
        if result.clients == 1 and result.ttft_ms_p50:
            row["ttft_ms"] = result.ttft_ms_p50
    elif result.ttft_ms_p50 and result.tpot_ms_p50:
        # Arrivals set the throughput, so only the latency tells of the cards. By Little's law,
        # so many clients keep as many requests in flight.
        latency_s = (result.ttft_ms_p50 + (answer - 1) * result.tpot_ms_p50) / 1e3
        row["concurrency"] = max(1, round(result.output_tokens_per_s / answer * latency_s))
    else:
        raise InputError("a run at a set rate needs its TTFT and TPOT, and this one lacks them.")
    if result.tpot_ms_p50:
        row["itl_ms"] = result.tpot_ms_p50
    return row


def _plan_run(origin: str, result: _Result, plan: Plan, name: str | None) -> PlanRun:
    if Path(result.model).name.casefold() != Path(plan.model.source).name.casefold():
        logging.getLogger(__name__).warning(
            f"{origin}: this run asked for {result.model}, and the plan serves {plan.model.source}."
        )
    replicas = (_replica(plan, name),) if name else plan.replicas
    if any(replica.speculation for replica in replicas):
        raise InputError(_HAD_DRAFTS)
    workload = servable(plan.workload, *replicas) or plan.workload
    lengths = result.input_tokens_mean, result.output_tokens_mean
    planned = workload.input_tokens, workload.output_tokens
    far = any(abs(own / other - 1) > _NEAR for own, other in zip(lengths, planned, strict=True))
    if far or not workload.lengths:
        workload = Workload(*lengths)
    workload = replace(workload, prefix_hit_rate=result.prefix_hit_rate or 0.0)
    if not servable(workload, *replicas):
        longest = max(longest_request(replica.limits) for replica in replicas)
        raise InputError(
            f"this run's requests have {sum(lengths):,.0f} tokens, and the plan holds at most "
            f"{longest:,}. Give the plan that served it."
        )
    names = ["output_tokens_per_s", "ttft_ms_p50"]
    if round(workload.output_tokens) > 1:
        names.append("tpot_ms_p50")
    figures = {name: value for name in names if (value := getattr(result, name))}
    return PlanRun(origin, plan, replicas, _load(result, workload), figures)


def _replica(plan: Plan, name: str) -> Replica:
    whole = {replica.name: replica for replica in plan.replicas if replica.role == "both"}
    if name not in whole:
        hint = suggestion(name, whole) if whole else "Measure the whole plan."
        raise InputError(f"the plan has no replica '{name}' that serves both phases. {hint}")
    return replace(whole[name], share=1.0)


def _load(result: _Result, workload: Workload) -> AllAtOnce | TraceReplay:
    """Draw a run's requests again, as `bench` does."""
    most = max(_SIMULATED_REQUESTS, _SIMULATED_ROUNDS * (result.clients or 0))
    count = min(result.requests, most)
    check_drawn(count, workload, "Measure a smaller run.")
    if result.clients or not result.offered_requests_per_s:
        return AllAtOnce(workload, count, result.clients)
    rng = Random(result.seed)
    requests = draw_requests(workload, count, rng)
    requests = arriving_at(requests, poisson_times(count, result.offered_requests_per_s, rng))
    return TraceReplay(Trace("bench", tuple(requests), timed=True), None, workload.prefix_hit_rate)
