"""Which efforts of reasoning a chat template knows, and the nearest to the one asked for."""

import re
from collections.abc import Callable

LADDER = ("minimal", "low", "medium", "high", "xhigh", "max")
USUAL = ("low", "medium", "high")
UNKNOWN = "trialeffort"


class Efforts:
    """Tries a template on each effort. Some take a word that they do not know for their most."""

    def __init__(self, prompt_for: Callable[[str], str]) -> None:
        """`prompt_for` gives an empty text for an effort that the template refuses."""
        self._prompt_for, self._default = prompt_for, prompt_for(UNKNOWN)
        prompts = {effort: prompt for effort in LADDER if (prompt := prompt_for(effort))}
        alike = [effort for effort, prompt in prompts.items() if prompt == self._default]
        self._takes_any = UNKNOWN in self._default.lower()
        if self._takes_any or len(alike) == len(prompts):  # so trying them tells nothing
            self._known = [effort for effort in USUAL if effort in prompts]
            return
        named = [effort for effort in alike if re.search(rf"\b{effort}\b", self._default.lower())]
        default = [*named, *(effort for effort in ("high", "medium", "max") if effort in alike)]
        self._known = [each for each in prompts if each not in alike or each in default[:1]]

    def nearest(self, effort: str) -> str | None:
        """The template's word for it, the greater of two that are as near. None if it has none."""
        if effort not in LADDER:
            prompt = self._prompt_for(effort)
            return effort if prompt and (self._takes_any or prompt != self._default) else None
        rank = LADDER.index(effort)
        return min(self._known[::-1], key=lambda each: abs(LADDER.index(each) - rank), default=None)
