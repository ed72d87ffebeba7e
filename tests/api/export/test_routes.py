"""Reading routes.json."""

import json

import pytest
from small_fleets import write_model
from vllm_plans import CPU, pin, vllm_plan

from mixfleet.api.export.routes import read_routes
from mixfleet.common.errors import InputError

URLS = {"r0": "http://10.0.0.5:8100", "r1": "http://[fd00::5]:8101"}
# As the first release wrote it.
RELEASED = """{
  "mixfleet_checksum": "0123456789abcdef",
  "model": MODEL,
  "replicas": [
    {
      "name": "r0",
      "url": "http://10.0.0.5:8100",
      "role": "prefill",
      "share": 1.0,
      "hands_off_to": [
        "r1"
      ],
      "max_context": 1024
    },
    {
      "name": "r1",
      "url": "http://[fd00::5]:8101",
      "role": "decode",
      "share": 1.0,
      "hands_off_to": [],
      "max_context": 1024
    }
  ]
}
"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("routes") / "model")
    return vllm_plan(model, {"a": [CPU, CPU]}, pin(("a/0", 6)), pin(("a/1", 6)))


@pytest.fixture
def read(plan, tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "routes.json").write_text(text, encoding)
        return read_routes(path, plan)

    return read


def routes(*entries, **keys):
    return json.dumps(keys | {"replicas": [{"name": n, "url": url} for n, url in entries]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_released_format_is_read(plan, read, encoding):
    text = RELEASED.replace("MODEL", json.dumps(plan.model.source))
    assert read(text, encoding) == read(text.replace("  ", "\t"), encoding) == URLS


def test_a_file_typed_by_hand_needs_only_names_and_urls(read):
    typed = routes(("r1", "http://[fd00::5]:8101/"), ("r0", "http://10.0.0.5:8100/v1/"), note="x")
    assert read(typed) == URLS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (routes(*URLS.items(), model="org/other"), "these routes are for org/other"),
        (routes(("r0", URLS["r0"])), "no URL for the plan's replica r1"),
        (routes(*URLS.items(), ("r2", "http://c")), "the plan has no replica 'r2'"),
        (routes(*URLS.items(), ("r1", "http://c")), "'r1' is listed twice"),
        (routes(("r0", "http://c"), ("r1", "http://c/")), "http://c is listed twice"),
        (routes(("r0", "10.0.0.5:8100")), "needs a URL such as"),
        (routes(("r0", "http://c:port")), "needs a URL such as"),
        (routes(("r0", "http://c:81000")), "needs a URL such as"),
        (routes(("r0", "http://me:secret@c")), "takes no user or password"),
        ('{"replicas": [{"name": "r0"}]}', "needs 'url'"),
        ('{"replicas": [', "not valid JSON"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=rf"routes\.json:1: .*{message}") as raised:
        read(text)
    assert "secret" not in str(raised.value)
