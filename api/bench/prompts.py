"""Random prompts, which share a prefix only where the load means them to."""

from collections.abc import Hashable
from random import Random

from mixfleet.planner.workload.traces import BLOCK_TOKENS, TraceRequest

# After a space, each is one token in the common vocabularies, so a length needs no tokenizer.
_WORDS = """
the of and to in is was for on as with by at from that this it not are be have one all can will
new time year day way man world life hand part child eye place work week case point number group
fact home water room mother area money story month book job word side kind head house service
friend father power hour game line end law car city name team minute idea body back face level
office door health person art war history party result change morning reason girl moment air
force food road river light table music paper field market price plan tree land fire ground
good first last long great little old right big high small large next early young few public
"""
WORDS = tuple(_WORDS.split())


class BenchPrompts:
    """As token ids below `vocab`, or as text where the vocabulary is not known.

    They follow no seed: a run that repeated the last one's would find them in the prefix cache.
    """

    def __init__(self, vocab: int | None, prefix_hit_rate: float = 0.0) -> None:
        self._vocab, self._shared_share = vocab, prefix_hit_rate
        self._rng = Random()
        self._nonce = self._rng.random()

    def of(self, request: TraceRequest) -> str | list[int]:
        length = request.input_tokens
        tokens = [token for block in request.blocks for token in self._shared(block, BLOCK_TOKENS)]
        tokens = tokens[:length] or self._shared(None, round(length * self._shared_share))
        tokens += self._draw(self._rng, length - len(tokens))
        return tokens if self._vocab else "".join(f" {WORDS[index]}" for index in tokens)

    def _shared(self, name: Hashable, count: int) -> list[int]:
        return self._draw(Random(f"{self._nonce} {name!r}"), count)

    def _draw(self, rng: Random, count: int) -> list[int]:
        return rng.choices(range(self._vocab or len(WORDS)), k=count)
