"""Plans laid out by hand for the executor's tests, and quick ways to run them."""

import asyncio
import random
import socket
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import count
from threading import Thread

from checkpoints import VOCAB

from mixfleet.common.threads import unblocked
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.engines.native.worker.loop import DriverChannel, beat, serve
from mixfleet.executor.launch.base import ConnectedWorker
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.executor.types import Generation, SamplingParams
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.kv_pool import paged_layout
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import (
    MTP,
    NGRAM,
    PAGE_TOKENS,
    Formats,
    Limits,
    Rank,
    Replica,
    Speculation,
    Stage,
)
from mixfleet.planner.plan.schema import Plan, Predicted, SolverSummary
from mixfleet.planner.workload.workload import Workload

GREEDY = SamplingParams(temperature=0)
PATIENCE_S = 120  # only a hang should exceed it, however busy the machine
LEFT_BEHIND_S = 15
CPU = {"type": "cpu", "memory": "1 GiB", "threads": 1}
LIMITS = {"max_sequences": 8, "max_batch_tokens": 24, "max_context": 1024, "kv_tokens": 2048}

# A layout is its stages. Each has a count of layers, a weight for each rank, and perhaps a dtype
# and a dict of the formats that differ from it.
ONE_CARD = [(4, [1])]
UNEVEN = [(1, [1]), (2, [3, 1, 2]), (1, [1, 2])]  # its three ranks share two KV heads


def plan_for(model, *layouts, card=CPU, **limits):
    """One replica for each layout."""
    total = sum(len(stage[1]) for layout in layouts for stage in layout)
    fleet = fleet_from_document({"hosts": [{"name": "box", "cards": [card] * total}]})
    cards, engine = iter(fleet.cards.values()), load_engine("native")

    def stage(bounds, first_layer, layers, weights, dtype="fp32", quantized=None):
        span = (first_layer, first_layer + layers)
        formats, ranks = (
            Formats(**{"dtype": dtype, "weights": dtype, "kv": dtype} | (quantized or {})),
            [],
        )
        for shard in split_stage(model.architecture, weights):
            held, part = next(cards), ModelShard(model.architecture, shard, formats)
            pages = bounds.kv_tokens // PAGE_TOKENS
            kv_bytes = paged_layout(part).pool_bytes(
                span, pages, bounds.max_sequences, bounds.max_batch_tokens
            )
            rank = RankMemory(part, engine, held.type, held.free_bytes)
            memory = rank.account(span, bounds, kv_bytes)
            ranks.append(Rank(**asdict(shard), id=held.id, type=held.type.name, memory=memory))
        return Stage(**asdict(formats), layers=span, cards=tuple(ranks))

    def replica(name, layout):
        bounds, stages = Limits(**LIMITS | {"microbatches": len(layout)} | limits), []
        for each in layout:
            stages.append(stage(bounds, stages[-1].layers[1] if stages else 0, *each))
        share = 1 / len(layouts)
        return Replica(
            name=name, share=share, weights="fp32", kv="fp32", limits=bounds, stages=tuple(stages)
        )

    return Plan(
        model=model,
        engine=engine,
        fleet=fleet,
        workload=Workload(),
        replicas=tuple(replica(f"r{index}", layout) for index, layout in enumerate(layouts)),
        idle=(),
        predicted=Predicted(*[1] * len(fields(Predicted))),
        solver=SolverSummary(0, 0, 0, "laid out by hand"),
    )


def on_hosts(plan, **counts):
    """The same plan, with its cards dealt in order to hosts of these names."""
    (box,) = plan.fleet.hosts
    new = [f"{name}/{index}" for name, count in counts.items() for index in range(count)]
    ids = dict(zip(plan.fleet.cards, new, strict=True))
    cards = [replace(card, id=ids[card.id]) for card in box.cards]
    hosts = [replace(box, name=n, cards=tuple(c for c in cards if c.host == n)) for n in counts]

    def moved(stage):
        return replace(stage, cards=tuple(replace(rank, id=ids[rank.id]) for rank in stage.cards))

    replicas = tuple(replace(r, stages=tuple(map(moved, r.stages))) for r in plan.replicas)
    return replace(plan, fleet=replace(plan.fleet, hosts=tuple(hosts)), replicas=replicas)


def split(plan, prefillers=1):
    """The first replicas prefill, and hand off to all the others."""
    first, others = plan.replicas[:prefillers], plan.replicas[prefillers:]
    names = tuple(replica.name for replica in others)
    replicas = [replace(r, role="prefill", share=1 / len(first), hands_off_to=names) for r in first]
    replicas += [replace(r, role="decode", share=1 / len(others)) for r in others]
    return replace(plan, replicas=tuple(replicas))


def speculating(plan, draft=None, tokens=3, acceptance=0.7):
    """Every replica that decodes drafts with this model or MTP, or else by n-gram lookup."""
    source, draft = (MTP, None) if draft == MTP else (draft.source if draft else NGRAM, draft)
    speculation = Speculation(source, tokens, acceptance)
    replicas = [
        replica if replica.role == "prefill" else replace(replica, speculation=speculation)
        for replica in plan.replicas
    ]
    return replace(plan, replicas=tuple(replicas), draft_model=draft)


def offloading(plan, tokens=2048):
    def charged(replica, rank):
        host_kv_bytes = rank.memory.kv_bytes * tokens // replica.limits.kv_tokens
        return replace(rank, memory=replace(rank.memory, host_kv_bytes=host_kv_bytes))

    def tiered(replica):
        stages = [
            replace(stage, cards=tuple(charged(replica, rank) for rank in stage.cards))
            for stage in replica.stages
        ]
        return replace(replica, host_kv_tokens=tokens, stages=tuple(stages))

    replicas = [each if each.role == "decode" else tiered(each) for each in plan.replicas]
    return replace(plan, replicas=tuple(replicas))


def prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(VOCAB) for _ in range(length)] for length in lengths]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


def serving(plan, session, launcher=None, **options):
    """What `session(backend)` gives. Workers are threads, unless a launcher is given."""

    async def main():
        async with Deployment(plan, launcher or ThreadLauncher(), **options) as backend:
            return await session(backend)

    return run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def holds_nothing(backend):
    return not any(s.running or s.waiting or s.kv_tokens_in_use for s in backend.status())


async def rest_of(stream):
    return [token async for tokens in stream for token in tokens.ids]


async def complete(backend, prompts, tokens, sampling=GREEDY):
    """All at once."""
    streams = [backend.generate(Generation(prompt, tokens, sampling)) for prompt in prompts]
    return await asyncio.gather(*map(rest_of, streams))


async def ask(backend, prompt, tokens=6, salt=""):
    """The answer, and how many tokens of the prompt were cached."""
    generation = Generation(prompt, tokens, GREEDY, cache_salt=salt)
    pieces = [each async for each in backend.generate(generation)]
    return [token for each in pieces for token in each.ids], pieces[0].cached_tokens


async def stored(backend):
    """Wait until every copy has been made, since a page that is evicted sooner is not kept."""
    drivers = [each.instance for each in backend._replicas.supervisors]
    await until(lambda: not any(driver._copies for driver in drivers))


class ThreadLauncher(LocalLauncher):
    """The real workers, sockets and gloo links, on threads that start in no time."""

    def __init__(self):
        super().__init__()
        self._workers = []

    async def start(self, card):
        ours, theirs = socket.socketpair()
        self._workers.append(worker := await ConnectedWorker.over(ours, _Threads(theirs)))
        return worker

    async def close(self):
        for worker in self._workers:
            worker.kill()
        await super().close()
        await asyncio.gather(*(worker.wait() for worker in self._workers))


class _Threads:
    """Stands in for a worker's process."""

    _pids, log = count(1), "none"

    def __init__(self, connection):
        self.pid, self._connection = next(self._pids), connection
        channel = DriverChannel(connection)
        self._main = Thread(target=serve, args=(channel,), daemon=True)
        self._main.start()
        Thread(target=beat, args=(channel,), daemon=True).start()

    def kill(self):
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    async def wait(self):
        # A process would have been killed. A thread that waits for a lost peer is left behind.
        await unblocked(lambda: self._main.join(LEFT_BEHIND_S))
        self._connection.close()
        return "exited with status 0"
