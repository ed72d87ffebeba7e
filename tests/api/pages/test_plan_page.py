"""`mixfleet plan --html`, as a colleague's browser shows it."""

import json
from dataclasses import replace
from random import Random

import pytest
from browser import HOSTILE, PHONE, WIDE, chromium, opened, scrolls_sideways
from serving import mixfleet, write_fleet
from simulated_fleets import fleet_of, limits, place

from mixfleet.api.pages.chart import linear_axis
from mixfleet.api.pages.plan import plan_page
from mixfleet.api.reports.formatting import format_figure
from mixfleet.planner.plan.file import load_plan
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
        assert plan.advice.verdict in page.inner_text("#advice")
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
        for part in ("h1", ".zone h3", ".host h3", ".legend", ".holding"):
            assert HOSTILE in page.text_content(part)
        assert HOSTILE in page.get_attribute(".chip", "title")
        assert not page.locator("script, img").count()
        assert not scrolls_sideways(page)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")


@pytest.mark.slow
def test_a_large_fleet_makes_a_short_page(browser, folder, tmp_path):
    small, fleet = load_plan(folder / "plan.json"), fleet_of(2000)
    replicas = []
    for card in fleet.cards:
        replica = place(fleet, [card], limits())
        rank = replace(replica.ranks[0], memory=small.replicas[0].ranks[0].memory)
        stage = replace(replica.stages[0], cards=(rank,))
        replicas.append(replace(replica, share=1 / len(fleet.cards), stages=(stage,)))
    plan = replace(small, fleet=fleet, replicas=tuple(replicas), idle=(), advice=None)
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
    done = mixfleet("plan", fleet, "--trace", trace, *targets)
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
def test_a_plan_for_several_models_shows_the_division_and_each_model(browser, tmp_path):
    models = [{"name": HOSTILE, "rate": 1}, {"name": "other", "rate": 2}]
    today = [
        {"model": each["name"], "stages": [{"cards": f"a/{n}"}]} for n, each in enumerate(models)
    ]
    fleet = {"defaults": SMALL, "hosts": [{"name": "a", "cards": "3x A10"}]}
    path = write_fleet(tmp_path, fleet | {"models": models, "current": today})
    done = mixfleet("plan", path, "--html", page_path := tmp_path / "plan.html")
    assert done.returncode == 0, done.stderr
    with opened(browser, page_path.as_uri(), PHONE) as page:
        assert page.locator("#models td:first-child b").all_inner_texts() == [HOSTILE, "other"]
        assert "× current" in page.inner_text("#models") and not scrolls_sideways(page)  # noqa: RUF001
        assert page.locator("article .plot").count() == 4
        ids = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
        assert len(set(ids)) == len(ids)
