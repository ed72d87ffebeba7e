"""Reads routes.json, which tells the gateway where each replica's server is."""

from pathlib import Path

import httpx2

from mixfleet.api.export.gateway import routed_models
from mixfleet.common.errors import suggestion
from mixfleet.common.files import read_text
from mixfleet.common.yaml import YamlNode, fold_key, parse_yaml
from mixfleet.planner.plan.schema import AnyPlan


def read_routes(path: Path, plan: AnyPlan) -> dict[str, str]:
    """The URL of each of the plan's replicas, by name. Raises InputError for another plan's."""
    document = _fields(parse_yaml(read_text(path), str(path)), "a routes file", "replicas")
    if (model := document.get("model")) and model.value != routed_models(plan):
        raise model.error(
            f"these routes are for {model.text()}, and the plan is for {routed_models(plan)}. "
            "Export the plan again."
        )
    names, urls = [replica.name for replica in plan.replicas], dict[str, str]()
    for item in document["replicas"].items():
        entry = _fields(item, "a replica", "name", "url")
        name, url = entry["name"].text(), _url(entry["url"])
        if name not in names:
            raise entry["name"].error(
                f"the plan has no replica '{name}'. {suggestion(name, names)}"
            )
        if name in urls:
            raise entry["name"].error(f"replica '{name}' is listed twice.")
        if url in urls.values():
            raise entry["url"].error(f"{url} is listed twice. Each replica has its own server.")
        urls[name] = url
    if missing := [name for name in names if name not in urls]:
        raise document["replicas"].error(
            f"there is no URL for the plan's replica {', '.join(missing)}. Export the plan again."
        )
    return urls


def _fields(node: YamlNode, what: str, *required: str) -> dict[str, YamlNode]:
    """Other keys are let be. Exports write shares and roles for other load balancers' sake."""
    return node.fields(what, required, optional=[*map(fold_key, node.entries())])


def _url(node: YamlNode) -> str:
    """A server's root. People often give that of its API, which ends in /v1."""
    expected = "a URL such as http://10.0.0.5:8100"
    try:
        url = httpx2.URL(node.text())
    except httpx2.InvalidURL:
        raise node.mismatch(expected) from None
    if url.userinfo:  # it would be shown in the log and in /status
        raise node.error("a URL takes no user or password. Give the servers' key in VLLM_API_KEY.")
    is_http = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    if not is_http or url.query or url.fragment:
        raise node.mismatch(expected)
    return str(url).rstrip("/").removesuffix("/v1")
