"""A plan's advice, with the commands that try it."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from mixfleet.api.reports.formatting import shell_path
from mixfleet.planner.explain.purchases import format_price
from mixfleet.planner.plan.schema import Advice, WhatIf

ANY_FLEET = "FLEET"  # in a command, where the file that was planned is not known
VALIDATE = "mixfleet validate try.json --prompts PROMPTS"
_LINE = 76


def cost_of(what_if: WhatIf) -> str:
    """What a change costs, as far as that is known."""
    if what_if.extra_price_per_hour:
        return f"costs {format_price(what_if.extra_price_per_hour)} an hour"
    if "speculate" in what_if.flags:
        return "if its guesses are that good"
    return "costs some quality" if what_if.costs_quality else ""


def entry_keys(what_if: WhatIf) -> str:
    """A change as it is written in an entry of the fleet file's `models`."""
    return ", ".join(f"{name}: '{value}'" for name, value in what_if.flags.items())


def plan_command(what_if: WhatIf, advice: Advice, fleet_file: str) -> list[str]:
    """The command that plans with a change, in the parts between which a line may break."""
    flags = {**advice.flags, **what_if.flags}
    typed = (f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in flags.items())
    return [f"mixfleet plan {shell_path(fleet_file)}", *typed, "-o try.json"]


def advice_report(advice: Advice, entry: str | None, fleet_file: str) -> Iterator[RenderableType]:
    """Every change, the verdict, and how to try the best change that needs no purchase.

    `entry` names the model, if the plan has several.
    """
    table = Table("What if", "Simulated throughput", box=None, pad_edge=False)
    for what_if in advice.what_ifs:
        gain = ", ".join(filter(None, [f"{what_if.gain:+.0%}", cost_of(what_if)]))
        table.add_row(what_if.move, gain)
    yield from ("", table, Text(advice.verdict, "bold"))
    if best := next((each for each in advice.what_ifs if each.flags and each.gain >= 0.005), None):
        check = VALIDATE + (f" --model {shlex.quote(entry)}" if entry else "")
        yield Text(f"To try {best.move}, and measure it on your own prompts:")
        if entry:
            yield Text(f"  put {entry_keys(best)} in its entry, and plan with -o try.json")
        else:
            yield Text(_continued(plan_command(best, advice, fleet_file)))
        yield Text(f"  {check}")


def _continued(parts: list[str]) -> str:
    """A command in lines that a terminal need not wrap, so that it can be pasted."""
    lines = [f"  {parts[0]}"]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) >= _LINE:
            lines.append("   ")
        lines[-1] += f" {part}"
    return " \\\n".join(lines)
