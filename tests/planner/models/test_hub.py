"""`mixfleet model` against a Hub on loopback, and against the real one."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mixfleet.planner.models import catalogue, sizes
from mixfleet.planner.models.sources import load_model

pytestmark = pytest.mark.slow

COMMIT = "ab" * 20
HEADER = {"model.norm.weight": {"dtype": "F16", "shape": [1024], "data_offsets": [0, 2048]}}
ENCODED = json.dumps(HEADER).encode()
FILES = {
    "config.json": json.dumps(catalogue.look_up("Qwen3-0.6B")[1]).encode(),
    "hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}',
    "model.safetensors": len(ENCODED).to_bytes(8, "little") + ENCODED + bytes(2048),
}
REFUSALS = {
    "acme/gated": (401, "GatedRepo"),
    "acme/blocked": (403, ""),
    "acme/down": (503, ""),
    "Qwen/Qwen3-32C": (401, "RepoNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = self.path.startswith("/api/models/")
        words = self.path.removeprefix("/api/models").split("?")[0].split("/")
        repo, name = "/".join(words[1:3]), words[-1]
        if repo in REFUSALS:
            return self.answer(*REFUSALS[repo])
        if listing:
            files = [] if repo == "acme/empty" else [{"rfilename": file} for file in FILES]
            if repo == "acme/for-ollama":
                files = [{"rfilename": "config.json"}, {"rfilename": "tiny-Q4_K_M.gguf"}]
            info = {"id": repo, "sha": COMMIT, "siblings": files}
            return self.answer(200, body=json.dumps(info).encode())
        if repo == "acme/listed-only" or (repo, name) == ("acme/no-weights", "model.safetensors"):
            return self.answer(403)
        if name not in FILES:
            return self.answer(404, "EntryNotFound")
        if self.command == "GET" and "Range" not in self.headers:
            self.server.downloads.append(name)
        return self.answer(200, body=FILES[name])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, error_code="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def model(hub, tmp_path):
    """Runs the command in a process of its own: huggingface_hub reads its settings on import."""

    def run(repo, **settings):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        main = "from mixfleet.api.cli.app import main; main()"
        return subprocess.run(
            [sys.executable, "-c", main, "model", repo, "--json"],
            env=inherited | ours | {"no_proxy": "127.0.0.1"} | settings,
            capture_output=True,
            text=True,
        )

    return run


def test_a_model_is_read_without_its_weights_and_then_from_the_cache(hub, model):
    online = json.loads(model("acme/tiny").stdout)
    assert (online["revision"], online["quantization"], online["dtype"]) == (COMMIT, "fp8", "fp16")
    assert sorted(hub.downloads) == ["config.json", "hf_quant_config.json"]
    offline = json.loads(model("acme/tiny", HF_HUB_OFFLINE="1").stdout)
    assert "cached" in offline["sizes_from"]
    for key in ("revision", "weight_bytes"):
        assert offline[key] == online[key]


def test_headers_that_cannot_be_had_leave_the_configs_sizes(model):
    assert json.loads(model("acme/no-weights").stdout)["sizes_from"] == "the Hub's config.json"


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ("acme/gated", "is gated"),
        ("acme/blocked", "refused access"),
        ("acme/listed-only", "refused access"),
        ("acme/down", "cannot reach the Hub (HTTP 503)"),
        ("acme/empty", "has no config.json"),
        ("acme/for-ollama", "holds GGUF files"),
        ("acme/a--b", "valid Hub id"),
        ("Qwen/Qwen3-32C", "run `hf auth login`. Did you mean 'Qwen/Qwen3-32B'?"),
    ],
)
def test_a_refusal_names_its_cause(model, repo, message):
    result = model(repo)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_an_unreachable_hub(hub, model):
    hub.shutdown()
    hub.server_close()
    result = model("acme/tiny")
    assert result.returncode == 2
    assert "cannot reach the Hub (ConnectError)" in result.stderr


def test_smollm2_from_the_real_hub():
    smol = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert sizes.parameters(smol.architecture) == 134_515_008
    assert (len(smol.revision), smol.stored.dtype, smol.architecture.tied) == (40, "bf16", True)


def test_a_catalogue_model_gets_its_revision_from_the_hub_or_else_the_cache(hub, tmp_path):
    def revision(before="", **settings):
        program = (
            "from mixfleet.planner.models import hub, sources\n"
            f"{before}\nprint(hub.with_revision(sources.load_model('Qwen3-0.6B')).revision)"
        )
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        environment = inherited | ours | {"no_proxy": "127.0.0.1"} | settings
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert revision(HF_HUB_OFFLINE="1").strip() == "None"
    assert revision().strip() == COMMIT
    revision(before="hub.fetch_snapshot('Qwen/Qwen3-0.6B', ())")
    assert revision(HF_HUB_OFFLINE="1").strip() == COMMIT
