import random
from collections import Counter
from dataclasses import replace

import pytest

from mixfleet.planner.plan.placement import Limits, Replica
from mixfleet.planner.scheduling import router as router_module
from mixfleet.planner.scheduling.prefix_index import CachedPrefixes, prefix_hashes
from mixfleet.planner.scheduling.router import Router


def replica(name, share, context=4096, **roles):
    limits = Limits(64, 512, context, 65536, 1)
    return Replica(
        name=name, share=share, weights="bf16", kv="bf16", limits=limits, stages=(), **roles
    )


def test_requests_follow_the_shares():
    router = Router([replica("fast", 0.85), replica("slow", 0.15), replica("none", 0)])
    counts = Counter(router.route([i] * 100, 10).replica for i in range(200))
    assert counts == pytest.approx({"fast": 170, "slow": 30}, abs=1)


def split_fleet():
    return Router(
        [
            replica("both", 0.2),
            replica("prefill", 0.8, role="prefill", hands_off_to=("big", "small")),
            replica("big", 0.6, role="decode"),
            replica("small", 0.2, 1024, role="decode"),
        ]
    )


def test_both_phases_follow_the_shares():
    router, counts = split_fleet(), Counter()
    for index in range(1000):
        route = router.route([index] * 100, 10)
        counts.update([route.replica, router.choose_decoder(route)])
        router.first_token(route)
    expected = {"both": 200, None: 200, "prefill": 800, "big": 600, "small": 200}
    assert counts == pytest.approx(expected, abs=12)


def test_hand_offs_avoid_replicas_that_are_down_or_too_small():
    router = split_fleet()
    short, long = router.route([1] * 100, 10), router.route([2] * 2000, 10)
    assert [router.choose_decoder(long), router.choose_decoder(short)] == ["big", "big"]
    router.set_up("big", False)
    assert [router.choose_decoder(long), router.choose_decoder(short)] == [None, "small"]
    router.release(short)
    router.release(long)
    router.set_up("small", False)
    assert router.route([1] * 100, 10).replica == "both"
    router.set_up("big", True)
    assert router.route([3] * 100, 10).replica == "prefill"


def test_a_stalled_replica_stops_getting_requests():
    router = Router([replica("stalled", 0.6), replica("well", 0.4)])
    routes = []
    for index in range(50):
        routes.append(route := router.route([index] * 100, 10))
        if route.replica == "well":
            router.release(route)
    assert Counter(route.replica for route in routes) == {"stalled": 1, "well": 49}


def test_a_queue_weighs_more_than_running_decodes():
    router = Router([replica("a", 0.5), replica("b", 0.5)])
    queued = router.route([0] * 100, 10)
    for index in range(1, 9):
        route = router.route([index] * 100, 10)
        assert route.replica != queued.replica
        router.first_token(route)


def test_long_requests_go_only_where_they_fit():
    router = Router([replica("short", 0.9, 1024), replica("long", 0.1, 8192)])
    router.release(router.route([1] * 1000, 24))  # "short" now holds this prefix
    assert router.route([1] * 1000, 25).replica == "long"
    assert router.route([1] * 8000, 193) is None
    router.set_up("long", False)
    assert router.route([1] * 1000, 25) is None
    assert router.max_context == 8192


def test_a_prefix_returns_to_its_replica_until_that_is_overloaded_or_down():
    router = Router([replica(name, 0.25) for name in "abcd"])
    prompt = list(range(500))
    router.release(first := router.route(prompt, 10))
    routes = [router.route([*prompt, turn], 10) for turn in range(40)]
    assert routes[0].replica == first.replica
    assert max(Counter(route.replica for route in routes).values()) < 20
    router.set_up(routes[-1].replica, False)
    assert router.route(prompt, 10).replica != routes[-1].replica


def test_the_choice_equals_a_full_scan_and_memory_stays_bounded(monkeypatch):
    monkeypatch.setattr(router_module, "REMEMBERED_PREFIXES", 50)
    rng = random.Random(0)
    replicas = [replica(f"r{i}", rng.random(), rng.choice([64, 128])) for i in range(20)]
    router, routes, down = Router(replicas), [], set()
    for index in range(2000):
        name = rng.choice(replicas).name
        down ^= {name}
        router.set_up(name, name not in down)
        length = rng.choice([40, 100])
        costs = {
            r.name: (sum(x.load for x in routes if x.replica == r.name) + 17) / r.share
            for r in replicas
            if r.name not in down and r.limits.max_context > length
        }
        route = router.route([index] * length, 1)
        assert (route and route.replica) == min(costs, key=costs.get, default=None)
        routes += [route] if route else []
        router.first_token(rng.choice(routes))
        if len(routes) > 30:
            router.release(ended := routes.pop(rng.randrange(30)))
            router.release(ended)
    assert len(router._holders) <= 50
    assert all(len(heap) <= 80 for heap in router._heaps.values())


def test_a_prompt_is_drawn_only_to_the_prefixes_of_its_own_salt():
    def goes_where_the_first_went(salt):
        router, prompt = Router([replica("a", 0.5), replica("b", 0.5)]), list(range(500))
        router.release(first := router.route(prompt, 10, cache_salt="alice"))
        return router.route(prompt, 10, cache_salt=salt).replica == first.replica

    assert [*map(goes_where_the_first_went, ("alice", "bob", ""))] == [True, False, False]


def shares_under(copies, *, informed, rate=20, seconds=150):
    """Each request goes to a random router. Those that are `informed` hear of the rest at 2 Hz."""
    shares, generator = {"big": 0.6, "medium": 0.3, "small": 0.1}, random.Random(0)
    routers = [Router(replica(*each) for each in shares.items()) for _ in range(copies)]
    open_routes, counts, now_s, told_s = [], Counter(), 0.0, 0.0
    while (now_s := now_s + generator.expovariate(rate)) < seconds:
        for router, route, first_s, last_s in open_routes:
            if now_s > first_s:
                router.first_token(route)
            if now_s > last_s:
                router.release(route)
        open_routes = [each for each in open_routes if each[1].load]
        if informed and now_s > told_s + 0.5:
            told_s = now_s
            for router in routers:
                others = Counter(
                    (r.replica, r.load > 1) for by, r, *_ in open_routes if by != router
                )
                router.observe_others({n: (others[n, False], others[n, True]) for n in shares})
        route = (router := generator.choice(routers)).route([0] * 100, 10, unique=True)
        counts[route.replica] += 1
        open_routes.append((router, route, now_s + 0.5, now_s + generator.uniform(5, 15)))
    return {name: counts[name] / counts.total() for name in shares}


def test_routers_that_know_each_others_load_give_the_shares_that_one_would():
    alone = shares_under(1, informed=False)
    assert shares_under(4, informed=True) == pytest.approx(alone, abs=0.02)
    assert shares_under(4, informed=False)["small"] < alone["small"] / 2


def test_decodes_from_another_router_count_on_their_prefill_replica():
    router = split_fleet()
    router.observe_others({"big": (1000, 0)})
    assert router.route([1] * 100, 10).replica == "both"
    router.observe_others({"both": (0, 100)})
    route = router.route([2] * 100, 10)
    assert (route.replica, router.choose_decoder(route)) == ("prefill", "small")


def returns_after_other_prompts(count, host_kv_tokens=0):
    """Whether a prompt goes back to a busier replica, after so many others went there."""
    first, second = (replace(replica(n, 0.5), host_kv_tokens=host_kv_tokens) for n in "ab")
    router = Router([first, second])
    for token in range(1 + count):
        router.release(router.route([token] * 4000, 90, allowed=lambda name: name == "a"))
    for _ in range(3):
        router.assign("a")
    return router.route([0] * 4000, 90).replica == "a"


def test_a_prefix_draws_its_prompt_while_the_cards_or_host_memory_still_hold_it():
    assert returns_after_other_prompts(14) and not returns_after_other_prompts(17)
    assert returns_after_other_prompts(60, 262144) and not returns_after_other_prompts(65, 262144)


def test_a_prefix_on_the_cards_is_worth_more_than_one_in_host_memory():
    cached, prefixes = CachedPrefixes(5000, 50_000, 1000), prefix_hashes([0] * 4000, "")
    cached.use(prefixes, 4000)
    on_cards = cached.work_left(prefixes, 4000)
    cached.use(prefix_hashes([1] * 5000, ""), 5000)
    assert on_cards < cached.work_left(prefixes, 4000) < 1000


def test_a_replica_that_was_down_is_taken_to_have_lost_its_prefixes():
    router, prompt = Router([replica("a", 0.5), replica("b", 0.5)]), list(range(500))
    router.release(first := router.route(prompt, 10))
    router.assign(first.replica)
    router.set_up(first.replica, False)
    router.set_up(first.replica, True)
    assert router.route(prompt, 10).replica != first.replica
