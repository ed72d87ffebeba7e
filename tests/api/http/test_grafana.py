"""docs/grafana.json asks only for what /metrics has."""

import json
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import ScriptedBackend, serve_in_thread, smollm_tokenizer_folder

from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer

DASHBOARD = json.loads((Path(__file__).parents[3] / "docs/grafana.json").read_text())


@pytest.mark.slow
def test_every_metric_and_label_that_it_queries_is_exported():
    backend = ScriptedBackend()
    backend.totals = {"busy_s": {"host/0": 1.0}}
    model = ServedModel("smol", Tokenizer(smollm_tokenizer_folder()), 49152, 128)
    with serve_in_thread(backend, model) as url:
        families = list(text_string_to_metric_families(httpx.get(f"{url}/metrics").text))
    exported = {s.name: (family.type, s.labels) for family in families for s in family.samples}

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        query = target["expr"]
        labels = re.findall(r"by \((\w+)\)", query) + re.findall(r"\{(\w+)=", query)
        labels += re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        selectors = re.findall(r"(rate\()?([\w:]+)\{", query)
        assert len(selectors) == query.count("mixfleet:") > 0, query
        for rated, name in selectors:
            kind, its_labels = exported[name]
            assert set(labels) <= its_labels.keys(), query
            assert bool(rated) == (kind != "gauge"), query

    _, models = DASHBOARD["templating"]["list"]
    name, label = re.fullmatch(r"label_values\((.+), (.+)\)", models["query"]).groups()
    assert exported[name][1][label] == "smol"
