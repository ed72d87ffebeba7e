"""What a load balancer in front of the exported servers has to know."""

import json
from collections.abc import Mapping

from mixfleet.planner.plan.schema import Plan

ROUTES = "routes.json"


def routes_text(plan: Plan, urls: Mapping[str, str]) -> str:
    replicas = [
        {
            "name": replica.name,
            "url": urls[replica.name],
            "role": replica.role,
            "share": replica.share,
            "hands_off_to": replica.hands_off_to,
            "max_context": replica.limits.max_context,
        }
        for replica in plan.replicas
    ]
    return json.dumps({"model": plan.model.source, "replicas": replicas}, indent=2) + "\n"
