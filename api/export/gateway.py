"""What every export gives `mixfleet gateway`: its plan, its routes, and an image's Dockerfile."""

import json
from collections.abc import Mapping
from importlib.metadata import version

from mixfleet.common.outputs import with_checksum
from mixfleet.planner.plan.file import plan_to_json
from mixfleet.planner.plan.schema import AnyPlan, JointPlan

CLIENT_KEY = "MIXFLEET_API_KEY"
SERVER_KEY = "VLLM_API_KEY"
COPIES = 2  # so that one stands by
STOP_TIMEOUT_S = 40  # it lets open requests run on for 25 s
IMAGE = f"mixfleet-gateway:{version('mixfleet')}"
USER_ID = 10001

DOCKERFILE = f"""\
# The image of `mixfleet gateway`. It holds no plan and no key, so one serves every model.
# Build it from a checkout, from a wheel that you put beside this file, or from a git URL:
#   docker build -t {IMAGE} -f Dockerfile CHECKOUT
#   docker build -t {IMAGE} .
#   docker build -t {IMAGE} --build-arg SOURCE=GIT_URL .
FROM python:3.11-slim AS build
ARG SOURCE=.
ADD $SOURCE /source/
WORKDIR /source
RUN python -m venv /opt/mixfleet
RUN set -e; \\
    if [ -f pyproject.toml ]; then set -- --constraint constraints.txt ".[gateway]"; \\
    elif [ -f mixfleet-*.whl ]; then set -- "$(echo mixfleet-*.whl)[gateway]"; \\
    else echo "The source is neither a checkout nor a folder with one wheel." >&2; exit 1; fi; \\
    /opt/mixfleet/bin/pip install --no-cache-dir "$@"

FROM python:3.11-slim
COPY --from=build /opt/mixfleet /opt/mixfleet
RUN useradd --uid {USER_ID} --create-home mixfleet
ENV PATH=/opt/mixfleet/bin:$PATH
USER {USER_ID}
ENTRYPOINT ["mixfleet"]
CMD ["gateway", "--help"]
"""
DOCKERIGNORE = """\
# What the gateway's build has no use for, keys above all.
**/.env
**/*.env
**/*.egg-info
**/__pycache__
.git
.venv*
build
"""


def docker_files() -> dict[str, str]:
    files = {"Dockerfile": DOCKERFILE, "Dockerfile.dockerignore": DOCKERIGNORE}
    return {name: with_checksum(text) for name, text in files.items()}


def plan_text(plan: AnyPlan) -> str:
    return with_checksum(plan_to_json(plan), is_json=True)


def routed_models(plan: AnyPlan) -> str:
    """What a routes file says that it is for."""
    return ", ".join(sorted(each.model.source for each in plan.models))


def routes_text(plan: AnyPlan, urls: Mapping[str, str]) -> str:
    """routes.json: each replica's URL, and what another load balancer would have to know."""
    several = isinstance(plan, JointPlan)
    replicas = [
        {
            "name": replica.name,
            **({"model": each.served_name} if several else {}),
            "url": urls[replica.name],
            "role": replica.role,
            "share": replica.share,
            "hands_off_to": replica.hands_off_to,
            "max_context": replica.limits.max_context,
        }
        for each in plan.models
        for replica in each.replicas
    ]
    text = json.dumps({"model": routed_models(plan), "replicas": replicas}, indent=2) + "\n"
    return with_checksum(text, is_json=True)


def gateway_arguments(plan_path: str, routes_path: str, port: int) -> list[str]:
    """The words after `mixfleet`. On this address the gateway will not start without a key."""
    return ["gateway", plan_path, "--routes", routes_path, "--host", "0.0.0.0", "--port", str(port)]
