from contextlib import ExitStack
from functools import cache

import pytest
from scripted import ScriptedServer


@pytest.fixture(scope="session")
def serve():
    with ExitStack() as stack:
        yield cache(lambda family: ScriptedServer(family, stack))


@pytest.fixture
def server(serve):
    return serve("qwen3").will_write("Fine.")
