"""The code blocks of the README and the docs.

A second word on a fence, as in "sh template", marks a block that needs a cluster, a GPU or the
reader's own files. In a "console" block, what follows a command is part of its output.
"""

import re
import shlex
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

FENCED = re.compile(r"^ *```(\w*)( \w+)?\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass
class Command:
    line: str
    output: list[str] = field(default_factory=list)

    @property
    def words(self):
        """The command's words, from the program's name up to any pipe."""
        words = takewhile("|".__ne__, shlex.split(self.line, comments=True))
        return list(dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words))


@dataclass
class Block:
    language: str
    is_template: bool
    text: str

    @property
    def commands(self):
        commands = []
        for line in re.sub(r"\\\n", " ", self.text).splitlines():
            if self.language == "console" and not line.startswith("$ "):
                commands[-1].output.append(line)
            elif commands and _has_open_quote(commands[-1].line):
                commands[-1].line += f"\n{line}"
            elif self.language in ("sh", "console"):
                commands.append(Command(line.removeprefix("$ ").strip()))
        return [command for command in commands if command.words]


def _has_open_quote(line):
    try:
        shlex.split(line, comments=True)
    except ValueError:
        return True
    return False


def blocks(page):
    return [Block(a, bool(b), c) for a, b, c in FENCED.findall(page.read_text())]


def prose(page):
    return FENCED.sub("", page.read_text())
