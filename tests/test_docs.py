"""The manual and the examples, used as a reader would use them."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import typer
from brief import brief_command
from manual import PAGES, ROOT, blocks, prose
from serving import MIXFLEET, brief_plan, wait_for

from mixfleet.api.cli.app import app

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
ENVIRONMENT = os.environ | {
    "PATH": f"{MIXFLEET.parent}{os.pathsep}{os.environ['PATH']}",
    "COLUMNS": "100",
}
ENTRY_POINTS = {"benchmarks/gpu.py": "executor/tools/doctor/__main__.py"}
SOURCE_PATH = re.compile(
    r"`((?:api|benchmarks|examples|executor|hardware_profiles|planner|tests)/[a-z0-9_./-]*)[` ]"
)
THROUGHPUT = re.compile(r"Predicted ([\d,]+) tokens/s")


class Reader:
    """Runs the manual's commands in one folder, with at most one server up at a time."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "examples").symlink_to(ROOT / "examples")
        self.serving = None
        self.port = None
        self.server = ExitStack()

    def run(self, *command):
        command = [part.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}") for part in command]
        done = subprocess.run(
            command, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
        return done.stdout

    def type(self, command):
        """Run a shell line and return its output. Only a plan that is shown gets full effort."""
        line = command.line
        if command.words[:2] == ["mixfleet", "plan"]:
            program = brief_command(1) if command.output else brief_command()
            line = line.replace("mixfleet", shlex.join(program), 1)
        return self.run("bash", "-ec", line)

    def serve(self, words):
        if words == self.serving:
            return
        self.server.close()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [*words, "--port", str(self.port)]
        process = subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT)
        self.server.enter_context(process)
        self.server.callback(process.terminate)
        wait_for(lambda: process.poll() is not None or self._answers())
        assert process.poll() is None, words
        self.serving = words

    def _answers(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("reader"))
    with reader.server:
        yield reader


def assert_shows(printed, shown):
    """Check that a command printed the lines that the manual shows.

    Of a plan, only the throughput is compared: another kind of CPU may break a tie another way.
    """
    if figure := THROUGHPUT.search("\n".join(shown)):
        real, said = (int(m[1].replace(",", "")) for m in (THROUGHPUT.search(printed), figure))
        assert real == pytest.approx(said, rel=0.03)
        return
    lines = {line.rstrip() for line in printed.splitlines()}
    assert [line for line in shown if line.strip(". ") and line not in lines] == []


def serves_with_flags(page):
    return bool(re.search(r"^mixfleet serve examples/\S+ --", page.read_text(), re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES, key=serves_with_flags), ids=lambda page: page.stem)
def test_the_commands_and_programs_run(page, reader):
    """Pages that serve the plain example come first, so that they share its server."""
    for block in blocks(page):
        if block.is_template:
            continue
        elsewhere = re.search(r"--ray\b|https?://(?!127\.0\.0\.1:8000)", block.text)
        assert not elsewhere or block.language not in ("sh", "console", "python"), "not a template"
        if block.language == "python":
            reader.run(sys.executable, "-c", block.text)
        for command in block.commands:
            if command.words[:2] == ["mixfleet", "serve"]:
                reader.serve(command.words)
            elif command.words[0] in ("mixfleet", "curl"):
                assert_shows(reader.type(command), command.output)


@each_page
def test_every_command_and_flag_exists(page):
    subcommands = typer.main.get_command(app).commands
    lines = [command.words for block in blocks(page) for command in block.commands]
    lines += [span.split() for span in re.findall(r"`((?:mixfleet|python) [^`]+)`", prose(page))]
    for program, *words in lines:
        flags = {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)}
        if program == "mixfleet" and not words[0].startswith("-"):
            known = {o for p in subcommands[words[0]].params for o in (*p.opts, *p.secondary_opts)}
            assert flags <= {"--help", *known}, words
        elif program == "python" and words[0].endswith(".py"):
            source = (ROOT / ENTRY_POINTS.get(words[0], words[0])).read_text()
            assert all(f'"{flag}"' in source for flag in flags), words


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"


@each_page
def test_every_source_path_exists(page):
    paths = SOURCE_PATH.findall(prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in prose(PAGES[0])] == []


def fleets_that_no_page_plans():
    commands = (c for page in PAGES for b in blocks(page) if not b.is_template for c in b.commands)
    planned = {ROOT / c.words[2] for c in commands if c.words[:2] == ["mixfleet", "plan"]}
    return sorted(set(ROOT.glob("examples/*.yaml")) - planned)


@pytest.mark.slow
@pytest.mark.parametrize("fleet", fleets_that_no_page_plans(), ids=lambda path: path.stem)
def test_every_other_example_fleet_plans(fleet):
    # The benchmarks plan the two large fleets for large models, which takes a minute.
    large = fleet.stem in ("national", "three-sites")
    flags = ["--model", "Qwen/Qwen3-8B", "--disaggregate", "never"] if large else []
    done = brief_plan(fleet, *flags)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Predicted [1-9][\d,.]* tokens/s", done.stdout)
