"""The HTTP server in front of a model that writes what a test tells it to, with real clients."""

import anthropic
import httpx
from markups import END, served, written
from serving import PATIENCE_S, ScriptedBackend, openai_client, serve_in_thread

KEY = "key-of-the-agent"


def anthropic_client(url, api_key="unused"):
    return anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, timeout=PATIENCE_S)


class TurnsBackend(ScriptedBackend):
    """Has a script for each request in turn. The last one stays."""

    def generate(self, generation):
        if self.turns:
            self.script = self.turns.pop(0)
        return super().generate(generation)


class ScriptedServer:
    """Serves one of the families in `markups`, or a model, until the stack is closed."""

    def __init__(self, family, stack):
        self.model = served(family, "special") if isinstance(family, str) else family
        self.name, self.backend = self.model.name, TurnsBackend()
        self.url = stack.enter_context(serve_in_thread(self.backend, self.model, KEY))
        self.openai, self.anthropic = openai_client(self.url, KEY), anthropic_client(self.url, KEY)
        self.http = httpx.Client(base_url=self.url, headers={"x-api-key": KEY}, timeout=PATIENCE_S)
        stack.enter_context(self.http)
        self.will_write("Fine.")

    def ids(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def says(self, reasoning="", content="", calls=()):
        return written(self.model, reasoning * self.model.tokenizer.markup.reasons, content, calls)

    def will_write(self, *texts):
        self.backend.reset()
        self.backend.turns = [self.ids(text + END) for text in texts]
        return self

    @property
    def generation(self):
        return self.backend.generations[-1]

    @property
    def prompt(self):
        return b"".join(map(self.model.tokenizer.bytes_of, self.generation.prompt)).decode()
