"""Chooses the parsers of vLLM that read the answers to forwarded requests."""

from pathlib import Path

from mixfleet.api.http.text.tool_formats import chat_template_in, vllm_parser_flags
from mixfleet.planner.models.architecture import Model


def parsers_for(model: Model, checkpoint: Path | None) -> list[str]:
    """Their flags. `checkpoint` is a folder with the model's chat template, if one was found."""
    template = chat_template_in(checkpoint) if checkpoint else ""
    return vllm_parser_flags(model.architecture.family, template)
