"""Which replica gets a request: by share, live speed and load, context limit and cached prefix.

route = router.route(prompt, max_tokens)    # then send the request to `route.replica`
router.choose_decoder(route)                # if that only prefills: which replica is to decode
router.first_token(route)                   # when its first token comes back
router.release(route)                       # when it ends, for any reason
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.scheduling.prefix_index import CachedPrefixes, prefix_hashes
from mixfleet.planner.scheduling.scheduler import longest_request

# Load is counted in decoding requests. One that awaits its first token, with the mean of tokens to
# compute, counts as this many more: a deep pipeline holds many decodes and is healthy, but a queue
# is always bad.
QUEUED_LOAD = 16
# How much costlier than the best a replica may be, and still get a prompt that it holds whole.
AFFINITY_SLACK = 0.25
# The most queued requests that a prompt waits behind to save a miss. With no limit, a prefix that
# all prompts share would keep them all on the replica that first had it.
LONGEST_DETOUR = 4
REMEMBERED_PREFIXES, FEWEST_REMEMBERED = 200_000, 2000  # over all replicas, and for each
# The weight of the latest news of other routers' load. It is stale, and if each router believed it
# fully, they would all rush to the same replica.
OTHERS_SMOOTHING, NEGLIGIBLE_LOAD = 0.15, 0.01


@dataclass(eq=False)
class Route:
    """One request's claim on a replica.

    A prefill replica's lasts until the request ends, like any other, so that loads compare.
    """

    replica: str  # its name
    load: int  # what the request adds to that replica's load now
    length: int = 0  # of its prompt and longest output
    decoder: str | None = None  # the replica that it was handed off to
    longest: int = 0  # the most tokens that it can grow to there


@dataclass(eq=False)
class _ReplicaLoad:
    """The router's view of one replica."""

    name: str
    share: float
    longest: int
    cached: CachedPrefixes
    up: bool = True
    speed: float = 1.0
    decoders: list["_ReplicaLoad"] = field(default_factory=list)  # that it hands off to
    load: int = 0
    other_load: float = 0.0  # that did not come through this router
    stamp: int = 0  # of its one current heap entry

    def cost(self, added_load: float = 1 + QUEUED_LOAD) -> float:
        return (self.load + self.other_load + added_load) / (self.share * self.speed)

    def observe_others(self, load: float) -> None:
        self.other_load += OTHERS_SMOOTHING * (load - self.other_load)
        if self.other_load < NEGLIGIBLE_LOAD:  # or it would break ties for ever
            self.other_load = 0.0

    @property
    def usable(self) -> bool:
        return self.up and (not self.decoders or any(decoder.up for decoder in self.decoders))


class Router:
    """Sends each request where load over share is least, in time logarithmic in the replicas.

    Every replica starts up. One with no share gets no requests. Decode replicas get them only by
    `choose_decoder`, and a prefill replica only while one of its decode replicas is up.
    """

    def __init__(self, replicas: Iterable[Replica]) -> None:
        self._targets: dict[str, _ReplicaLoad] = {}  # those that take arrivals
        self._decoders: dict[str, _ReplicaLoad] = {}
        self._sources: dict[str, list[_ReplicaLoad]] = {}  # prefill replicas, by decoder
        serving = [replica for replica in replicas if replica.share > 0]
        for replica in sorted(serving, key=lambda replica: replica.role != "decode"):
            self._add_replica(replica, max(REMEMBERED_PREFIXES // len(serving), FEWEST_REMEMBERED))
        # One heap for each context limit. A change adds an entry, and leaves the old one stale.
        self._heaps: dict[int, list[tuple[float, int, _ReplicaLoad]]] = {}
        self._stamps = count()  # ties go to the replica left alone for longest
        self._holders: OrderedDict[int, _ReplicaLoad] = OrderedDict()
        self._prompts, self._uncached_tokens = 0, 0.0
        for target in self._targets.values():
            self._update_heap(target)

    @property
    def max_context(self) -> int:
        """The longest request that any replica holds, whether it is up or down."""
        return max(self._heaps, default=0)

    @property
    def available_context(self) -> int:
        """The longest request that a replica which is up holds."""
        return max((longest for longest in self._heaps if self.can_take(longest)), default=0)

    def set_up(self, replica: str, up: bool) -> None:
        """Say whether a replica can take requests. Its open routes must still be released."""
        if target := self._targets.get(replica):
            target.up = up
            if not up:  # it will start again with nothing cached
                target.cached.clear()
            self._update_heap(target)
        elif decoder := self._decoders.get(replica):
            decoder.up = up
            for source in self._sources[replica]:
                self._update_heap(source)

    def set_speed(self, replica: str, speed: float) -> None:
        """Correct its planned share by this factor, which is above 0."""
        if (target := self._targets.get(replica)) and target.speed != speed:
            target.speed = speed
            self._update_heap(target)
        elif decoder := self._decoders.get(replica):
            decoder.speed = speed

    def observe_others(self, requests: Mapping[str, tuple[int, int]]) -> None:
        """Count the running and waiting requests that other routers have put on each replica.

        Call it about twice a second.
        """
        for name, decoder in self._decoders.items():
            decoder.observe_others(sum(requests.get(name, (0, 0))))
        for name, target in self._targets.items():
            running, waiting = requests.get(name, (0, 0))
            load = float(running + waiting * (1 + QUEUED_LOAD))
            for decoder in target.decoders:  # as with a `Route`, its decodes still count here
                sources_share = sum(source.share for source in self._sources[decoder.name])
                load += sum(requests.get(decoder.name, (0, 0))) * target.share / sources_share
            if load or target.other_load:
                target.observe_others(load)
                self._update_heap(target)

    def can_take(self, tokens: int) -> bool:
        """Whether a replica that is up holds a request of this many prompt and output tokens."""
        return self._cheapest(tokens) is not None

    def route(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        unique: bool = False,
        cache_salt: str = "",
        allowed: Callable[[str], bool] | None = None,
    ) -> Route | None:
        """Claim a replica. None if no replica that is up can hold the prompt and its output.

        A `unique` prompt is known to share no prefix with any other, and a prompt is drawn only to
        prefixes that came with the same `cache_salt`. `allowed` rules replicas out, by name.
        """
        length = len(prompt) + max_tokens
        target = self._cheapest(length)
        if target and allowed and not allowed(target.name):
            able = (each for each in self._targets.values() if each.usable)
            others = (each for each in able if each.longest >= length and allowed(each.name))
            target = min(others, key=_ReplicaLoad.cost, default=None)
        if target is None:
            return None
        prefixes = {} if unique else prefix_hashes(prompt, cache_salt)
        uncached = target.cached.work_left(prefixes, len(prompt))
        holder = self._holder(prefixes, length)
        if holder is not None and (allowed is None or allowed(holder.name)):
            left = holder.cached.work_left(prefixes, len(prompt))
            if self._worth_the_detour(holder, left, target, uncached, len(prompt)):
                target, uncached = holder, left
        self._remember(prefixes, length, target)

        self._prompts += 1
        self._uncached_tokens += uncached
        route = Route(target.name, load=0, length=length, longest=target.longest)
        self._set_load(route, 1 + round(self._queued_load(uncached)))
        return route

    def choose_decoder(self, route: Route) -> str | None:
        """Claim the decode replica with the least load over share, for a KV transfer.

        None if none that is up can hold the request. Calling it again moves the claim, as when the
        first choice has gone down.
        """
        self._set_decoder(route, None)
        able = [
            d for d in self._targets[route.replica].decoders if d.up and d.longest >= route.length
        ]
        if able:
            chosen = min(able, key=lambda decoder: (decoder.cost(1), decoder.stamp))
            chosen.stamp = next(self._stamps)
            self._set_decoder(route, chosen.name)
            route.longest = chosen.longest
        return route.decoder

    def assign(self, replica: str, decoder: str | None = None) -> Route:
        """Count a request that was not routed here, and that is already decoding."""
        route = Route(replica, load=0)
        self._set_load(route, 1)
        self._set_decoder(route, decoder)
        return route

    def first_token(self, route: Route) -> None:
        """Count the request as decoding, and no longer as queued. A second call does nothing."""
        if route.load > 1:
            self._set_load(route, 1)

    def release(self, route: Route) -> None:
        """Take an ended request's load off its replicas. A second call does nothing."""
        self._set_load(route, 0)
        self._set_decoder(route, None)

    def _queued_load(self, uncached: float) -> float:
        """What a request adds until its first token, if it has so many tokens to compute."""
        return QUEUED_LOAD * (uncached * self._prompts / max(self._uncached_tokens, 1))

    def _worth_the_detour(
        self,
        holder: _ReplicaLoad,
        left: float,
        cheapest: _ReplicaLoad,
        uncached: float,
        prompt: int,
    ) -> bool:
        """Whether to send a prompt where `left` of its tokens must be computed, not `uncached`."""
        if (saved := uncached - left) <= 0:
            return False
        hit = 1 + self._queued_load(left)
        miss = hit + min(self._queued_load(saved), LONGEST_DETOUR * QUEUED_LOAD)
        return holder.cost(hit) <= cheapest.cost(miss) * (1 + AFFINITY_SLACK * saved / prompt)

    def _add_replica(self, replica: Replica, remembered: int) -> None:
        cached = CachedPrefixes(replica.limits.kv_tokens, replica.host_kv_tokens, remembered)
        target = _ReplicaLoad(replica.name, replica.share, longest_request(replica.limits), cached)
        if replica.role == "decode":
            self._decoders[replica.name], self._sources[replica.name] = target, []
            return
        if replica.role == "prefill":
            target.decoders = [
                self._decoders[n] for n in replica.hands_off_to if n in self._decoders
            ]
            if not target.decoders:
                return
            target.longest = min(target.longest, max(d.longest for d in target.decoders))
            for decoder in target.decoders:
                self._sources[decoder.name].append(target)
        self._targets[replica.name] = target

    def _set_decoder(self, route: Route, decoder: str | None) -> None:
        if route.decoder:
            self._decoders[route.decoder].load -= 1
        if decoder:
            self._decoders[decoder].load += 1
        route.decoder = decoder

    def _set_load(self, route: Route, load: int) -> None:
        target = self._targets[route.replica]
        target.load += load - route.load
        route.load = load
        self._update_heap(target)

    def _update_heap(self, target: _ReplicaLoad) -> None:
        heap = self._heaps.setdefault(target.longest, [])
        target.stamp = next(self._stamps)
        if target.usable:
            heapq.heappush(heap, (target.cost(), target.stamp, target))
        if len(heap) > 4 * len(self._targets):
            heap[:] = sorted(entry for entry in heap if entry[1] == entry[2].stamp)

    def _cheapest(self, length: int) -> _ReplicaLoad | None:
        """The usable replica of least cost that holds so many tokens. Drops stale entries."""
        best = []
        for longest, heap in self._heaps.items():
            if longest >= length:
                while heap and heap[0][1] != heap[0][2].stamp:
                    heapq.heappop(heap)
                best += heap[:1]
        return min(best)[2] if best else None

    def _holder(self, prefixes: dict[int, int], length: int) -> _ReplicaLoad | None:
        """The usable replica that was last sent the longest of these prefixes, and still has it."""
        for key in reversed(prefixes):
            holder = self._holders.get(key)
            if holder and holder.usable and holder.longest >= length and key in holder.cached:
                return holder
        return None

    def _remember(self, prefixes: dict[int, int], length: int, target: _ReplicaLoad) -> None:
        target.cached.use(prefixes, length)
        for key in prefixes:
            self._holders[key] = target
            self._holders.move_to_end(key)
        while len(self._holders) > REMEMBERED_PREFIXES:
            self._holders.popitem(last=False)
