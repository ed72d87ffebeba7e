"""`mixfleet plan --html`, as a colleague's browser shows it."""

import json
import re
from dataclasses import replace
from random import Random

import pytest
from browser import HOSTILE, PHONE, WIDE, chromium, opened, scrolls_sideways
from rich.console import Console
from serving import brief_plan, mixfleet, write_fleet
from simulated_fleets import fleet_of, limits, place

from mixfleet.api.pages.chart import linear_axis
from mixfleet.api.pages.plan import plan_page
from mixfleet.api.reports.formatting import format_figure
from mixfleet.api.reports.headline import headline_of
from mixfleet.api.reports.replicas import ReplicaMaps
from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.schema import Baseline, Bottleneck, Price
from mixfleet.planner.search.curve import curve_of
from mixfleet.planner.simulator.simulate import simulate

SMALL = {"model": "Qwen/Qwen3-8B", "input_tokens": 200, "output_tokens": 20}
FLEET = {
    "name": HOSTILE,
    "defaults": SMALL | {"tpot": "200 ms"},
    "card_types": {
        "own": {"name": HOSTILE, "memory": "12 GiB", "bandwidth": "1 TB/s", "tflops": {"bf16": 90}}
    },
    "hosts": [
        {"name": HOSTILE, "zone": HOSTILE, "cards": "2x own"},
        {"name": "far", "nic": "1 Gbit/s", "cards": [{"type": "T4", "memory": "1 GiB"}]},
    ],
    "links": [{"between": [HOSTILE, "default"], "bandwidth": "100 Mbit/s", "latency": "30 ms"}],
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    done = mixfleet("plan", write_fleet(folder, FLEET), "--html", folder / "plan.html", "--json")
    assert done.returncode == 0, done.stderr
    (folder / "plan.json").write_text(done.stdout)
    return folder


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.slow
def test_baselines_curves_end_at_their_rates_and_cost_a_plain_plan_nothing(folder):
    baselines = load_plan(folder / "plan.json").baselines
    running = [baseline for baseline in baselines.values() if not baseline.reason]
    assert running
    for baseline in running:
        lightest, *_, fullest = baseline.curve
        assert fullest.output_tokens_per_s == pytest.approx(baseline.output_tokens_per_s)
        assert lightest.tpot_ms_p99 < fullest.tpot_ms_p99
    plain = json.loads(mixfleet("plan", folder / "fleet.yaml", "--json").stdout)
    assert not plain["advice"]
    assert not any(baseline["curve"] for baseline in plain["baselines"].values())
    assert plain["replicas"] == json.loads((folder / "plan.json").read_text())["replicas"]


@pytest.mark.slow
def test_the_page_gives_the_likely_range_and_what_widens_it(folder):
    likely, page = load_plan(folder / "plan.json").likely_range, (folder / "plan.html").read_text()
    assert f"{format_figure(likely.low)} to {format_figure(likely.high)}" in page
    assert HOSTILE in likely.unmeasured and "the native engine" in page


@pytest.mark.slow
def test_a_point_of_the_curve_has_the_latency_that_simulate_gives_at_its_rate(folder):
    plan = load_plan(folder / "plan.json")
    point = curve_of(plan)[1]
    run = simulate(plan, rate=point.requests_per_s)
    assert (point.ttft_ms_p99, point.tpot_ms_p99) == (run.ttft_ms_p99, run.tpot_ms_p99)
    assert point.output_tokens_per_s == pytest.approx(run.output_tokens_per_s, rel=0.1)


@pytest.mark.slow
def test_the_page_draws_the_plan_to_scale(browser, folder):
    plan = load_plan(folder / "plan.json")
    (replica,) = plan.replicas
    with opened(browser, (folder / "plan.html").as_uri()) as page:
        assert f"{plan.predicted.output_tokens_per_s:,.0f}" in page.inner_text(".figure")
        advice = page.inner_text("#advice")
        assert plan.advice.verdict in advice and "costs some quality" in advice
        assert "mixfleet plan fleet.yaml --kv bf16,fp8 -o try.json" in advice
        assert "mixfleet validate try.json" in advice
        topology = page.inner_text("#topology")
        for part in ("100 Mbit/s · 30 ms", "1 Gbit/s", "PCIe", plan.idle[0].reason):
            assert part in topology
        assert page.locator(".chip").all_inner_texts() == ["r0", "r0", ""]
        assert page.locator(".stage").count() == len(replica.stages)

        memory, bar = replica.ranks[0].memory, page.locator("#memory .bar").first
        drawn = bar.locator(".weights").bounding_box()["width"] / bar.bounding_box()["width"]
        assert drawn == pytest.approx(memory.weights_bytes / memory.usable_bytes, abs=0.01)

        # Read the ring's place off the chart as a person would: against a tick and the target.
        plot = page.locator(".plot").first
        (x, y), last = centre(plot.locator(".chosen")), plot.locator(".tick").last
        (left, _), (right, _) = centre(plot.locator(".tick").first), centre(last)
        rate = (x - left) / (right - left) * float(last.inner_text().replace(",", ""))
        assert rate == pytest.approx(plan.predicted.output_tokens_per_s, rel=0.02)
        (_, zero), (_, target) = (centre(plot.locator(s).first) for s in (".level", ".target"))
        tpot_ms = (y - zero) / (target - zero) * 200
        assert tpot_ms == pytest.approx(plan.predicted.tpot_ms_p99, abs=3)
        lines = 1 + sum(not baseline.reason for baseline in plan.baselines.values())
        assert plot.locator("polyline").count() == lines


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(WIDE, "light"), (PHONE, "dark")])
def test_names_stay_text_and_the_page_fits(browser, folder, width, scheme):
    with opened(browser, (folder / "plan.html").as_uri(), width, scheme) as page:
        for part in ("h1", ".zone h3", ".host h3", "#topology .legend", ".holding", ".stages"):
            assert HOSTILE in page.text_content(part)
        assert HOSTILE in page.get_attribute(".chip", "title")
        assert not page.locator("script, img").count()
        assert not scrolls_sideways(page)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")


def on_each_card(folder, fleet):
    """The small plan, with a replica on each card of another fleet."""
    small = load_plan(folder / "plan.json")
    replicas = []
    for card in fleet.cards:
        replica = place(fleet, [card], limits())
        rank = replace(replica.ranks[0], memory=small.replicas[0].ranks[0].memory)
        stage = replace(replica.stages[0], cards=(rank,))
        replicas.append(replace(replica, share=1 / len(fleet.cards), stages=(stage,)))
    return replace(small, fleet=fleet, replicas=tuple(replicas), idle=(), advice=None)


@pytest.mark.slow
def test_a_split_plan_counts_each_request_once_and_prints_every_card(browser, folder, tmp_path):
    """Twelve like replicas: four serve whole requests, and four send KV to one other each."""
    plan = on_each_card(folder, fleet_of(6))
    names = [f"r{index}" for index in range(12)]
    roles = ["both"] * 4 + ["prefill"] * 4 + ["decode"] * 4
    targets = [()] * 4 + [(name,) for name in names[8:]] + [()] * 4
    replicas = [
        replace(each, name=name, role=role, hands_off_to=to, share=1 / 8)
        for each, name, role, to in zip(plan.replicas, names, roles, targets, strict=True)
    ]
    replicas[:4] = (replace(r, limits=limits(sequences=8 + n)) for n, r in enumerate(replicas[:4]))
    alike = (Bottleneck(tuple(names[start : start + 4]), "arithmetic") for start in (0, 4, 8))
    plan = replace(plan, replicas=tuple(replicas), bottlenecks=tuple(alike))
    (tmp_path / "plan.html").write_text(plan_page(plan, [plan.predicted]), encoding="utf-8")
    with opened(browser, (tmp_path / "plan.html").as_uri(), PHONE) as page:
        rows = [row.split() for row in page.locator("#flows tbody tr").all_inner_texts()]
        assert rows[0][:2] == ["50%", "r0-r3"]
        assert [" ".join(row) for row in rows[1:]] == [
            f"12% r{index} on 1 L40S sent → r{index + 4} on 1 L40S" for index in range(4, 8)
        ]
        assert "with KV from r7" not in page.inner_text("#layers")  # it is folded away
        page.emulate_media(media="print")
        printed = page.inner_text("#layers")
        assert "r11 writes the answers of 12% of requests, with KV from r7" in printed
        for card in plan.fleet.cards.values():
            assert f"{card.type.name} on {card.host}, card {card.index}" in printed
        assert not scrolls_sideways(page)

    with (console := Console(width=200)).capture() as terminal:
        console.print(ReplicaMaps(replace(plan, replicas=(*replicas[4:6], *replicas[8:10]))))
    sent = re.findall(r"^(r\d+) .*\n.*\n +sends KV to (.*?) *$", terminal.get(), re.MULTILINE)
    assert sent == [("r4", "r8"), ("r5", "r9")]


@pytest.mark.slow
def test_a_plan_for_latency_and_its_baselines_are_given_at_one_load(browser, folder, tmp_path):
    small = load_plan(folder / "plan.json")
    ours = replace(small.predicted, requests_per_s=2, ttft_ms_p50=110, tpot_ms_p50=10)
    baselines = {
        "current": Baseline(30, 1.5),
        "obvious": Baseline(180, 9, at_same_rate=replace(ours, ttft_ms_p50=20, tpot_ms_p50=20)),
    }
    plan = replace(small, objective="latency", rate=2, predicted=ours, max_requests_per_s=7)
    plan = replace(plan, baselines=baselines, price=Price(1234.5, 0.04321, 1))
    (tmp_path / "plan.html").write_text(plan_page(plan, [ours]), encoding="utf-8")
    with opened(browser, (tmp_path / "plan.html").as_uri(), PHONE) as page:
        assert page.inner_text(".result") == (
            "At 2 requests/s, a typical answer takes 300 ms. Today's deployment cannot take that "
            "load: it holds 1.5 requests/s. At the same load, the plan takes 25% less time than "
            "the obvious deployment (400 ms). It holds up to 7 requests/s, against 9."
        )
        cells = page.locator("#curves td.number").all_inner_texts()
        assert cells == ["7", "300 ms", "1.5", "\N{EN DASH}", "9", "400 ms"]
        assert "$1,234.50\nor $0.0432 for a million" in page.inner_text(".figures")


@pytest.mark.slow
def test_the_headline_compares_with_the_first_baseline_that_runs(folder):
    plan = load_plan(folder / "plan.json")
    plan = replace(plan, predicted=replace(plan.predicted, requests_per_s=12))
    broken = Baseline(0, 0, reason="it is too large")

    def said(base=plan, **baselines):
        return " ".join(headline_of(replace(base, baselines=baselines)).comparisons)

    assert said(current=Baseline(1, 4), obvious=Baseline(1, 8)) == (
        "The plan serves 3 times as much as today's deployment (4 requests/s)."
    )
    assert "20% less than the obvious" in said(current=broken, obvious=Baseline(1, 15))
    assert said(obvious=broken, per_type=Baseline(1, 6), by_memory=Baseline(1, 10)) == (
        "The obvious deployment cannot run: it is too large. "
        "The plan serves 20% more than a deployment with layers split by memory (10 requests/s)."
    )
    assert said(obvious=broken, per_type=broken).endswith("simple deployment that was tried.")
    cheap = replace(plan, objective="cost", rate=10, price=Price(3, 1, 1))
    assert headline_of(cheap).goal == "the lowest price for 10 requests/s"
    assert said(cheap, current=Baseline(1, 9, price_per_hour=2)) == (
        "The plan costs 50% more than today's deployment "
        "($2.00 an hour, for 9 requests/s, which is too few)."
    )


@pytest.mark.slow
def test_a_large_fleet_makes_a_short_page(browser, folder, tmp_path):
    plan = on_each_card(folder, fleet_of(2000))
    (tmp_path / "plan.html").write_text(plan_page(plan, [plan.predicted]), encoding="utf-8")
    with opened(browser, (tmp_path / "plan.html").as_uri(), PHONE) as page:
        assert "2,000 hosts" in page.inner_text(".host")
        assert "(4,000) serve 100%" in page.inner_text("#layers")
        assert "--advise" in page.inner_text("#advice")
        assert page.locator("*").count() < 500
        assert not scrolls_sideways(page)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fleet.yaml", "trace.csv", "plan.json", "missing/plan.html", "."])
def test_a_page_never_takes_the_place_of_another_file(tmp_path, name):
    fleet, trace = write_fleet(tmp_path, FLEET), tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n100,10\n")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    targets = ("-o", tmp_path / "plan.json", "--html", tmp_path / name)
    done = brief_plan(fleet, "--trace", trace, *targets)
    assert done.returncode == 2
    assert str(tmp_path / name) in done.stderr.replace("\n", "")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_an_axis_holds_its_values_in_a_few_steps():
    rng = Random(0)
    for most in (0, 1, 1000, *(10 ** rng.uniform(-3, 9) for _ in range(500))):
        axis = linear_axis([most])
        assert 3 <= len(axis.ticks) <= 7
        assert not most or 0.5 < axis.place(most) < 1


@pytest.mark.slow
def test_a_type_of_card_has_one_colour_for_every_model(tmp_path):
    hosts = [{"name": "a", "cards": "A10"}, {"name": "b", "cards": "L4"}]
    models = [{"name": name, "rate": 1} for name in "xy"]
    fleet = {"defaults": SMALL | {"advise": False}, "hosts": hosts, "models": models}
    brief_plan(write_fleet(tmp_path, fleet), "--html", path := tmp_path / "plan.html")
    swatches = re.findall(r'swatch (colour-\d+)"></i>(?:1. )?(A10|L4)', path.read_text())
    assert len(swatches) > 2 == len(set(swatches)) == len(dict(swatches))


@pytest.mark.slow
def test_a_plan_for_several_models_shows_the_division_and_each_model(browser, tmp_path):
    models = [{"name": HOSTILE, "rate": 1}, {"name": "other", "rate": 2}]
    today = [
        {"model": each["name"], "stages": [{"cards": f"a/{n}"}]} for n, each in enumerate(models)
    ]
    fleet = {"defaults": SMALL, "hosts": [{"name": "a", "cards": "3x A10"}]}
    path = write_fleet(tmp_path, fleet | {"models": models, "current": today})
    done = brief_plan(path, "--html", page_path := tmp_path / "plan.html")
    assert done.returncode == 0, done.stderr
    with opened(browser, page_path.as_uri(), PHONE) as page:
        headline = page.inner_text("#headline")
        assert "room to grow" in headline and re.search(r"The plan holds .* today's", headline)
        assert page.locator("#models td:first-child b").all_inner_texts() == [HOSTILE, "other"]
        assert "Today's deployment has" in page.inner_text("#models")
        assert not scrolls_sideways(page)
        assert page.locator("article .plot").count() == 4
        ids = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
        assert len(set(ids)) == len(ids)
