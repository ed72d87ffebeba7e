"""Finds the parsers that an exported vLLM is to start with, from its model's chat template."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import huggingface_hub as hub

from mixfleet.api.http.parsers import parsers_for
from mixfleet.executor.engines.vllm.commands import location
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.models.hub import HttpError
from mixfleet.planner.plan.schema import AnyPlan

TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")


def exported_parsers(model: Model) -> list[str]:
    return parsers_for(model, _folder_with_template(location(model), model.revision))


def parser_warnings(plan: AnyPlan) -> Iterator[str]:
    on_hub = (each.model for each in plan.models if not Path(each.model.source).is_absolute())
    if unread := {m.source for m in on_hub if not _folder_with_template(m.source, m.revision)}:
        yield (
            f"the chat template of {', '.join(sorted(unread))} could not be read, so vLLM may lack "
            "its parsers. That matters for a model whose tool calls or reasoning mixfleet does not "
            "parse itself: export it again where its files can be reached."
        )


@cache
def _folder_with_template(source: str, revision: str | None) -> Path | None:
    """The model's own folder, or that of its small files in the Hub's cache."""
    if Path(source).is_absolute():
        return Path(source)
    for name in TEMPLATE_FILES if revision else ():  # with none, the Hub has not answered
        try:
            # One attempt first, where a download would retry for half a minute.
            if hub.file_exists(source, name, revision=revision):
                hub.hf_hub_download(source, name, revision=revision)
        except (OSError, HttpError):
            break
    cached = (hub.try_to_load_from_cache(source, n, revision=revision) for n in TEMPLATE_FILES)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)
