"""`mixfleet fetch`, from a Hub on loopback and from a shared folder."""

import hashlib
import json
import os
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from checkpoints import build_checkpoint, greedy
from deployments import ThreadLauncher, complete, on_hosts, plan_for, prompts, serving, speculating
from serving import MIXFLEET
from typer.testing import CliRunner

from mixfleet.api.cli.app import app
from mixfleet.executor.checkpoints import Checkpoints, files_by_host, needed_files
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import save_plan

COMMIT = "cd" * 20
THREE_STAGES = [(1, [1]), (2, [1]), (1, [1])]


def spanning(model):
    return on_hosts(plan_for(model, THREE_STAGES), first=1, middle=1, last=1)


@pytest.fixture
def model(tmp_path):
    build_checkpoint(tmp_path / "model", files="many")
    return load_model(str(tmp_path / "model"))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_hosts_that_hold_only_their_own_files_serve_the_model(tmp_path, tied):
    whole = tmp_path / "whole"
    reference = build_checkpoint(whole, files="many", tie_word_embeddings=tied)
    plan, folders = spanning(load_model(str(whole))), {}
    for host, share in files_by_host(plan).items():
        own = needed_files(whole, plan.model, share.layers)
        assert len(own) < len(needed_files(whole, plan.model, None))
        (tmp_path / host).mkdir()
        for name in (*own, "model.safetensors.index.json"):
            (tmp_path / host / name).symlink_to(whole / name)
        folders[host] = Checkpoints(str(tmp_path / host), None)

    class Apart(ThreadLauncher):
        async def fetch(self, plan):
            return folders

    asked = prompts(12)
    answers = serving(plan, lambda backend: complete(backend, asked, 8), Apart())
    assert answers == [greedy(reference, asked[0], 8)]


def test_the_draft_goes_to_the_host_that_samples_and_vllm_gets_every_file(model):
    shares = files_by_host(speculating(spanning(model), model))
    assert [host for host, share in shares.items() if share.draft] == ["last"]
    shares = files_by_host(replace(spanning(model), engine=load_engine("vllm")))
    assert {share.layers for share in shares.values()} == {None}


def test_a_shared_folder_is_checked_for_the_hosts_own_files(model, tmp_path):
    def fetch(*arguments):
        return CliRunner().invoke(app, ["fetch", str(tmp_path / "plan.json"), *arguments])

    save_plan(spanning(model), tmp_path / "plan.json")
    first, _, last = (host["models"][0] for host in json.loads(fetch("--json").stdout)["hosts"])
    lost = min(set(last["files"]) - set(first["files"]))
    Path(model.source, lost).unlink()
    assert f"{len(first['files'])} of {first['files_in_checkpoint']}" in (
        fetch("--host", "first").stdout
    )
    assert f"lacks {lost}" in str(fetch("--host", "last").exception)
    assert "Did you mean 'last'?" in str(fetch("--host", "lats").exception)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = files[name := self.path.rpartition("/")[2]]
            if self.command == "GET" and name.endswith(".safetensors"):
                self.server.downloads.append(name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_host_downloads_only_its_own_files_and_then_needs_no_hub(model, tmp_path):
    def fetch(host, **settings):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        return subprocess.run(
            [MIXFLEET, "fetch", tmp_path / "plan.json", "--host", host, "--json"],
            env=inherited | ours | {"no_proxy": "127.0.0.1"} | settings,
            capture_output=True,
            text=True,
        )

    save_plan(spanning(replace(model, source="acme/tiny", revision=COMMIT)), tmp_path / "plan.json")
    index = json.loads(Path(model.source, "model.safetensors.index.json").read_text())["weight_map"]
    expected = {
        file for name, file in index.items() if ".layers.1." in name or ".layers.2." in name
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.downloads = Path(model.source), []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        online = fetch("middle")
        hub.shutdown()
    assert online.returncode == 0, online.stderr
    assert sorted(hub.downloads) == sorted(expected) != sorted(set(index.values()))
    assert fetch("middle", HF_HUB_OFFLINE="1").stdout == online.stdout
    refused = fetch("last", HF_HUB_OFFLINE="1")
    assert refused.returncode == 2
    assert "error: Cannot download acme/tiny" in refused.stderr
