"""The dashboard in a browser, over the real HTTP server; and the arithmetic behind it."""

import asyncio
import os
import re
import signal
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime

import httpx
import numpy as np
import pytest
from browser import HOSTILE, PHONE, ask_greedily, chromium, opened, scrolls_sideways
from playwright.sync_api import expect
from serving import (
    PATIENCE_S,
    ScriptedBackend,
    ServeProcess,
    pinned_fleet,
    serve_in_thread,
    smollm_tokenizer_folder,
    wait_for,
)
from simulated_fleets import fleet_of, limits, place, plan_of

from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.pages.expectations import expectations_of
from mixfleet.executor.types import GenerationError, UnavailableError
from mixfleet.planner.simulator.simulate import simulate
from mixfleet.planner.workload.workload import Slo, Workload


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def model():
    return ServedModel(HOSTILE, Tokenizer(smollm_tokenizer_folder()), 49152, 128)


def send(page, prompt="Hello", tokens=64):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Up to").fill(str(tokens))
    page.get_by_role("button", name="Send").click()


@pytest.mark.slow
def test_a_real_server_answers_loses_a_worker_and_comes_back(browser, tmp_path):
    fleet = pinned_fleet(tmp_path, [[(1, 30)]], max_context=128)
    with (
        ServeProcess(tmp_path, fleet) as server,
        opened(browser, server.wait_until_ready().url) as page,
    ):
        ask_greedily(page)
        send(page, "What is the capital of France?", 12)
        expect(page.locator("#outcome")).to_contain_text("as this browser saw it")
        assert page.inner_text("#answer") == "The capital of France is Paris."
        expect(page.locator("#latency")).to_contain_text("≈")
        expect(page.locator(".meter", has_text="local/0")).to_contain_text(
            re.compile(r"[1-9][\d.]*%\s+/ \d+%")
        )
        os.kill(server.replicas()[0]["workers"][0]["pid"], signal.SIGKILL)
        expect(page.locator(".replica")).to_contain_text("1 restart")
        expect(page.locator(".replica .state")).to_have_text("ready")
        expect(page.locator("#failures")).to_contain_text("Replica r0 failed")


@pytest.mark.slow
def test_figures_stand_beside_their_predictions_and_names_stay_text(browser, model):
    backend = ScriptedBackend()
    backend.script = [*model.tokenizer.encode(HOSTILE, add_special_tokens=False), 2]
    with serve_in_thread(backend, model) as url, opened(browser, url, PHONE, "dark") as page:
        expect(page.locator("h1")).to_contain_text(HOSTILE)
        expect(page.locator("#latency")).not_to_contain_text("≈")
        mfu = page.locator(".figure", has_text="MFU").locator("dd").all_inner_texts()
        assert mfu[0] == "0%"
        shown = float(mfu[1].removeprefix("predicted ").removesuffix("%")) / 100
        assert shown == pytest.approx(backend.plan.predicted.mfu, abs=0.006)

        send(page)
        expect(page.locator("#outcome")).to_contain_text(f"{len(backend.script)} tokens in")
        assert page.inner_text("#answer") == HOSTILE
        expect(page.locator("#latency")).to_contain_text("≈")
        expect(page.locator(".figure", has_text="MFU").locator("dd").first).to_have_text(
            "\N{EN DASH}"
        )
        assert not page.locator("#live script, img").count()
        assert not scrolls_sideways(page)


@pytest.mark.slow
def test_a_prompt_can_be_stopped_refused_or_lost(browser, model):
    backend = ScriptedBackend()
    with serve_in_thread(backend, model) as url, opened(browser, url) as page:
        backend.script = [100, backend.HANG]
        page.get_by_label("Mode", exact=True).select_option("text")
        send(page)
        expect(page.locator(".meter", has_text="Running").locator("b")).to_have_text("1")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#outcome")).to_have_text("Stopped.")
        wait_for(lambda: not backend.open_streams)
        assert len(backend.generations[0].prompt) == 1  # no chat template

        backend.script = [100, 100]
        page.get_by_label("Up to").fill("1")
        page.get_by_label("Prompt").press("Control+Enter")
        expect(page.locator("#outcome")).to_contain_text("Cut off at the limit: 1 token in")

        backend.script = [100, GenerationError("The replica was lost.")]
        send(page)
        expect(page.locator("#outcome")).to_have_text("The replica was lost.")
        backend.refusal = UnavailableError("No room.")
        send(page)
        expect(page.locator("#outcome")).to_have_text("No room.")


@pytest.mark.slow
def test_an_outage_and_a_lost_connection_show(browser, model):
    backend = ScriptedBackend()
    with ExitStack() as server:
        url = server.enter_context(serve_in_thread(backend, model))
        with opened(browser, url) as page:
            expect(page.locator("#readiness")).to_have_text("1 of 1 replica ready")
            backend.state, backend.totals = "loading", {"error": HOSTILE, "restarts": 2}
            expect(page.locator(".replica .state")).to_have_text("restarting")
            expect(page.locator(".replica .alert")).to_have_text(HOSTILE)
            expect(page.locator("#readiness")).to_have_text("0 of 1 replica ready")
            expect(page.locator("#connection.failed")).to_have_text("no replica ready")
            backend.refusal, backend.held = UnavailableError("None is up."), 6
            backend.failures.add("replica", HOSTILE)
            for _ in range(20):
                httpx.post(f"{url}/v1/completions", json={"prompt": [1]}, timeout=PATIENCE_S)
            expect(page.locator("header")).to_contain_text(re.compile(r"6 held[^·]*· 20 refused"))

            backend.state, backend.totals, backend.held = "ready", {}, 0
            expect(page.locator("#connection.degraded")).to_have_text("requests refused")
            assert page.locator(".failure .cause").all_inner_texts() == ["None is up.", HOSTILE]
            (failure,), shown = backend.failures, page.locator(".failure time").last
            assert f"{datetime.fromtimestamp(failure.last_at):%M:%S}" in shown.inner_text()

            page.context.set_offline(True)
            expect(page.locator("#connection")).to_have_text("connection lost")
            page.context.set_offline(False)
            expect(page.locator("#lost")).to_be_hidden()

            server.close()
            expect(page.locator("#lost")).to_contain_text("The figures below are from")
            expect(page.locator("#live")).to_have_class("stale")


@pytest.mark.slow
def test_the_open_page_holds_no_data_and_asks_for_the_key(browser, model):
    backend, key = ScriptedBackend(), "sésame-€"
    backend.script = [100, 2]
    with serve_in_thread(backend, model, key) as url, opened(browser, url) as page:
        assert httpx.get(f"{url}/dashboard").status_code == 401
        assert "alert(1)" not in httpx.get(url).text
        field = page.get_by_label("API key")
        field.fill("wrong")
        expect(page.locator("#refused")).to_be_hidden()
        field.press("Enter")
        expect(page.locator("#refused")).to_be_visible()
        page.context.set_offline(True)
        field.press("Enter")
        expect(page.locator("#connection")).to_have_text("connection lost")
        field.fill(key)  # corrected while the server is away
        field.press("Enter")
        page.context.set_offline(False)
        expect(page.locator("#connection")).to_have_text("live")
        page.reload()
        send(page)
        expect(page.locator("#outcome")).to_contain_text("2 tokens in")


@pytest.mark.slow
def test_other_gateways_requests_and_a_failed_transfer_show(model):
    backend = ScriptedBackend()
    backend.totals = {"others_running": 37, "others_waiting": 41, "hand_off_error": "<no NIXL>"}
    backend.totals |= {"hand_offs": 1200, "hand_off_failures": 3}
    with serve_in_thread(backend, model) as url:
        figures = httpx.get(f"{url}/dashboard", timeout=None).text
    assert "Its last KV transfer failed: &lt;no NIXL&gt;." in figures
    assert re.search(r"KV transfers:.*>1,200</b> done and .*>3</b> failed", figures, re.DOTALL)
    assert re.search(r">37<.*>41<", figures, re.DOTALL)


def test_the_pill_is_green_only_while_nothing_is_wrong(model, monkeypatch):
    monkeypatch.setattr("mixfleet.api.http.dashboard.in_process", lambda _: asyncio.Event().wait())
    monkeypatch.setattr("mixfleet.api.http.dashboard.PREDICTIONS_WAIT_S", 0)
    with serve_in_thread(backend := ScriptedBackend(), model) as url:

        def figures(**totals):
            backend.totals = totals
            return httpx.get(f"{url}/dashboard", timeout=PATIENCE_S).text

        def pill(**totals):
            return re.search(r'value="(\w+)" hidden>(.*)</data>', figures(**totals)).groups()

        assert pill(hand_off_error="no NIXL") == ("degraded", "KV transfers failing")
        assert pill(hand_off_failures=3, hand_offs=1) == ("ready", "live")  # one has since worked
        assert pill(speed=0.5) == ("degraded", "a replica has slowed")
        backend.plan = replace(backend.plan, dropped_targets=Slo(tpot_s=0.05))
        assert pill() == ("degraded", "latency targets dropped")
        backend.script = [GenerationError("The replica was lost.")]
        httpx.post(f"{url}/v1/completions", json={"prompt": [1]}, timeout=PATIENCE_S)
        assert pill() == ("degraded", "requests failed")

        for backend.state in ("loading", "failed"):
            behind_a_gateway = figures(external=True, error="No connection.", restarts=2)
            assert '"state down">down<' in behind_a_gateway
            assert "2 failures" in behind_a_gateway
            assert "restarting" not in behind_a_gateway


@pytest.mark.slow
def test_each_card_of_a_sampled_fleet_has_the_load_that_a_full_run_gives():
    fleet = fleet_of(60)
    replicas = [place(fleet, [card], limits(sequences=64)) for card in fleet.cards]
    plan = plan_of(fleet, replicas, Workload(200, 50), guess=1000)
    expected, run = expectations_of(plan), simulate(plan)
    assert run.replicas_simulated < len(plan.replicas)
    assert expected.card_busy.keys() == fleet.cards.keys()
    busy = [np.mean([*shares.values()]) for shares in (expected.card_busy, run.card_busy)]
    assert busy[0] == pytest.approx(busy[1], abs=0.05)
    decoding = run.output_tokens_per_s * run.tpot_ms_mean / 1000  # Little's law
    assert sum(expected.running.values()) == pytest.approx(decoding, rel=0.25)
    queue = run.requests_per_s * run.ttft_ms_mean / 1000
    assert expected.queue == pytest.approx(queue, rel=0.5)


def test_the_figures_do_not_wait_for_the_predictions(model, monkeypatch):
    monkeypatch.setattr("mixfleet.api.http.dashboard.in_process", lambda _: asyncio.Event().wait())
    monkeypatch.setattr("mixfleet.api.http.dashboard.PREDICTIONS_WAIT_S", 0)
    with serve_in_thread(ScriptedBackend(), model) as url:
        figures = httpx.get(f"{url}/dashboard", timeout=PATIENCE_S).text
    assert "1 of 1 replica ready" in figures and "predicted \N{EN DASH}" in figures


def test_dropped_targets_show_in_the_status_and_on_the_dashboard(model):
    with serve_in_thread(backend := ScriptedBackend(), model) as url:
        assert httpx.get(f"{url}/status").json()["dropped_targets"] is None
        backend.plan = replace(backend.plan, dropped_targets=Slo(tpot_s=0.05))
        assert httpx.get(f"{url}/status").json()["dropped_targets"]["tpot_s"] == 0.05
        assert "targets are dropped" in httpx.get(f"{url}/dashboard", timeout=PATIENCE_S).text
