"""Plans to export, and the processes of an export as its own tool reads them."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace

import fake_vllm
import pytest
from typer.testing import CliRunner
from vllm_plans import joint_plan, pin, vllm_plan

from mixfleet.api.cli.app import app
from mixfleet.planner.plan.file import save_plan
from mixfleet.planner.plan.schema import IdleCard

AWKWARD = 'it\'s "$(touch pwned)" `touch pwned` $$ ${HOME} %h \\ ; #é: \nExecStart=x'
HOST = AWKWARD.replace("\n", "")  # a fleet file takes no line break in a name
UUID = "GPU-8f6d2c1e-0b3a-4c5d-9e7f-123456789abc"
KEYS = {"VLLM_API_KEY": "key-of-the-servers", "MIXFLEET_API_KEY": "key-of-the-clients"}


def wide_plan(model, big="big"):
    """r0 is a pipeline over two hosts, and r1 and r2 are on a third whose cards differ."""
    hosts = {
        big: {"cards": "2x L40S", "address": "127.0.0.2", "interface": "eth1"},
        "1e3": {"cards": "2x L4", "address": "localhost"},
        "mixed": {"cards": ["A10", {"type": "L4", "uuid": UUID}], "address": "127.0.0.3"},
    }
    pins = [pin((f"{big}/0,{big}/1", 4), ("1e3/0,1e3/1", 2))]
    pins += [pin((f"mixed/{index}", 6)) for index in range(2)]
    return vllm_plan(model, hosts, *pins, name=AWKWARD)


def two_models(first, second):
    """Two models on one host, with a card each."""
    hosts = {"shared": {"cards": "2x L4", "address": "127.0.0.4"}}
    plans = [vllm_plan(m, hosts, pin((f"shared/{n}", 6))) for n, m in enumerate((first, second))]
    return joint_plan(**dict(zip(("chat", HOST), plans, strict=True)))


def run_export(folder, plan, *arguments):
    """Run `mixfleet export`. Cards that the plan does not use are marked idle."""
    used = {rank.id for replica in plan.replicas for rank in replica.ranks}
    idle = tuple(IdleCard(card, "not pinned") for card in plan.fleet.cards if card not in used)
    save_plan(replace(plan, idle=idle), folder / "plan.json")
    words = ["export", folder / "plan.json", *arguments]
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing: .ci/cluster-tools installs it")


@dataclass(frozen=True)
class Process:
    """A command line and its environment."""

    words: list[str]
    environment: dict[str, str]

    def moved(self, folders):
        """The same, with other folders in place of those of a host or a container."""
        words = self.words
        for old, new in folders.items():
            words = [word.replace(old, str(new)) for word in words]
        return replace(self, words=words)

    def start(self, environment, *more, **options):
        """Its own environment wins over the one given, and PATH is all that it inherits."""
        environment = {"PATH": os.environ["PATH"]} | environment | self.environment
        return subprocess.Popen([*self.words, *more], env=environment, **options)


def install_vllm(folder):
    """The environment in which `vllm` on the PATH is the stand-in."""
    environment = fake_vllm.install(folder)
    (folder / "vllm").symlink_to(environment.pop("MIXFLEET_VLLM"))
    return environment | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def systemd_dump(*units):
    """Verify units, and return what systemd says it has read from each."""
    command = [tool("systemd-analyze"), "verify", "--man=no", *units]
    verified = subprocess.run(command, capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
    debug = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    dump = subprocess.run(command, capture_output=True, text=True, env=debug).stdout
    _, *parts = re.split(r"^\t-> Unit (\S+):$", dump, flags=re.MULTILINE)
    read = dict(zip(parts[::2], parts[1::2], strict=True))
    return {unit.name: read[unit.name] for unit in units}


def systemd_processes(folder):
    """Each service's process, by the unit's name less the deployment's."""
    processes = {}
    for unit, dump in systemd_dump(*sorted(folder.glob("*.service"))).items():
        line = re.search(r"-> ExecStart:\s+Command Line: (.*)", dump)[1]
        words = [_systemd_word(word) for word in re.findall(r'"(?:\\.|[^"\\])*"|\S+', line)]
        environment = dict(re.findall(r"^\t\tEnvironment: (\w+)=(.*)$", dump, re.MULTILINE))
        name = unit.partition(".")[2].removesuffix(".service")
        processes[name] = Process(words, environment).moved({"/etc/mixfleet": folder})
    return processes


def _systemd_word(dumped):
    """Undo the dump's quoting, and then expand variables as systemd does at each start."""
    if dumped.startswith('"'):
        dumped = re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], dumped[1:-1])
    return re.sub(r"\$\$|\$\{\w+}", lambda m: "$" if m[0] == "$$" else "", dumped)


def compose_config(path, environment=KEYS):
    """Run `docker-compose config`. It needs no engine, and is pointed at none."""
    nowhere = {"DOCKER_HOST": f"unix://{path.parent}/none", "DOCKER_CONFIG": str(path.parent)}
    command = [tool("docker-compose"), "-f", path, "config", "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, env=environment | nowhere)


def compose_services(folder):
    """Each service as Compose has read it, by its host's and its own name."""
    services = {}
    for path in sorted(folder.glob("*.compose.yaml")):
        config = compose_config(path)
        assert (config.returncode, config.stderr) == (0, "")
        host = path.name.partition(".")[2].removesuffix(".compose.yaml")
        # It prints a Compose file again, in which each $ that is left is doubled.
        read = json.loads(config.stdout.replace("$$", "$"))["services"]
        services |= {f"{host}.{name}": service for name, service in read.items()}
    return services


def compose_processes(folder):
    processes = {}
    for name, service in compose_services(folder).items():
        environment = {n: v for n, v in service["environment"].items() if v is not None}
        mounts = {each["target"]: each["source"] for each in service["volumes"]}
        process = Process([*service["entrypoint"], *service["command"]], environment)
        processes[name] = process.moved(mounts | {"/dev/shm/": f"{folder}/{name}."})
    return processes


PROCESSES = {"systemd": systemd_processes, "compose": compose_processes}


def container_process(container, injected=None):
    """A Kubernetes container's process. `injected` is what a webhook adds to its environment."""
    environment = dict(injected or {})

    def expand(text):
        pattern = r"\$\$|\$\((\w+)\)"
        return re.sub(pattern, lambda m: environment.get(m[1], m[0]) if m[1] else "$", text)

    for each in container["env"]:
        source = each.get("valueFrom", {})
        if "value" in each:
            environment[each["name"]] = expand(each["value"])
        elif "fieldRef" in source:
            environment[each["name"]] = {"status.podIP": "127.0.0.1"}[
                source["fieldRef"]["fieldPath"]
            ]
        elif (key := source["secretKeyRef"])["key"] in KEYS or not key.get("optional"):
            environment[each["name"]] = KEYS[key["key"]]
    return Process([*map(expand, container["command"] + container["args"])], environment)
