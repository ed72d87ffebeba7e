"""Turns users' names into ones that files, systemd units and Kubernetes objects can have."""

import re
from hashlib import sha256
from pathlib import PurePosixPath

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.vllm.commands import location
from mixfleet.planner.plan.schema import AnyPlan, JointPlan

# A label has 63 characters. A StatefulSet adds 11 to its name, and a LeaderWorkerSet two more.
LONGEST_OBJECT_NAME = 50
LONGEST_NAME = 42  # of a deployment, which leaves room for "-gateway"
LONGEST_NAMESPACE = 63


def digest(*parts: object, length: int = 8) -> str:
    """A short hash of values that have a stable `repr`."""
    return sha256(repr(parts).encode()).hexdigest()[:length]


def default_name(plan: AnyPlan) -> str:
    """Name a deployment after its fleet and its model, with a hash of what that leaves out."""
    first, several = plan.models[0].model, isinstance(plan, JointPlan)
    suffix = digest(plan.fleet.name, "models" if several else first.source, length=6)
    model = "models" if several else _slug(PurePosixPath(location(first)).name)
    fleet = _slug(plan.fleet.name)
    if not fleet[:1].isalpha():
        fleet = f"fleet-{fleet}"
    room = LONGEST_NAME - len(suffix) - 2
    fleet = fleet[: max(room // 3, room - len(model))]
    return _slug(f"{fleet}-{model[: room - len(fleet)]}-{suffix}")


def checked_name(name: str) -> str:
    """Return the value of `--name`, or raise InputError if some target could not take it."""
    if len(name) > LONGEST_NAME or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        raise InputError(
            f"--name takes up to {LONGEST_NAME} lower-case letters, digits and hyphens, with a "
            f"letter first and no hyphen last, not {name!r}."
        )
    return name


def checked_namespace(name: str) -> str:
    if len(name) > LONGEST_NAMESPACE or not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
        raise InputError(
            f"--namespace takes up to {LONGEST_NAMESPACE} lower-case letters, digits and inner "
            f"hyphens, not {name!r}."
        )
    return name


def replica_label(replica: str) -> str:
    """A replica's name as r0, or chat.r0 as chat-r0. Any other gets a hash in its place."""
    if re.fullmatch(r"([a-z][-a-z0-9]{0,19}\.)?r[0-9]{1,7}", replica):
        return replica.replace(".", "-")
    return f"r{digest(replica)}"


def object_name(name: str, *parts: object) -> str:
    """Join a deployment's name and some safe parts. If that is too long, it ends in a hash."""
    joined = "-".join(map(str, (name, *parts)))
    if len(joined) <= LONGEST_OBJECT_NAME:
        return joined
    suffix = digest(joined)
    return _slug(f"{joined[: LONGEST_OBJECT_NAME - len(suffix) - 1]}-{suffix}")


def file_stem(host: str) -> str:
    """A host's name for files and systemd units, unique even where file names ignore case."""
    stem = re.sub(r"^[.-]|[^a-z0-9_.-]", "_", host.lower())[:64]
    return stem if stem == host else f"{stem}-{sha256(host.encode()).hexdigest()[:8]}"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
