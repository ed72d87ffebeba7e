"""Drafts by lookup: find where a text's last few tokens came before, and copy what followed."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from mixfleet.common.errors import InputError

SHORTEST_MATCH, LONGEST_MATCH = 3, 8
RECENT_PLACES = 8  # of a common phrase, only so many are compared
_GAP = -1  # around each text of a corpus


class Corpus:
    """Texts that requests may repeat, with every place in them sorted by what precedes it."""

    def __init__(self, texts: Iterable[Sequence[int]], vocab: int) -> None:
        self.tokens = array("i", [_GAP] * LONGEST_MATCH)
        for text in filter(len, texts):
            if min(text) < 0 or max(text) >= vocab:
                raise InputError(f"The corpus must hold token ids from 0 to {vocab - 1:,}.")
            self.tokens.extend([*text, _GAP])
        tokens = np.asarray(self.tokens)
        places = np.flatnonzero(tokens != _GAP).astype(np.int32)
        order = np.lexsort([tokens[places - back] for back in range(LONGEST_MATCH, 0, -1)])
        self._places = array("i", places[order].tobytes())

    def places_after(self, text: Sequence[int]) -> Sequence[int]:
        """The one or two places that follow the longest match with the end of `text`."""
        index = bisect_left(
            self._places,
            array("i", text[: -LONGEST_MATCH - 1 : -1]),
            key=lambda place: self.tokens[place - LONGEST_MATCH : place][::-1],
        )
        return self._places[max(index - 1, 0) : index + 1]


class NgramLookup:
    """Proposes drafts for one request. Each of its tokens is indexed once."""

    def __init__(self, corpus: Corpus | None = None) -> None:
        self._corpus = corpus
        self._places: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = SHORTEST_MATCH

    def draft(self, text: Sequence[int], most: int) -> list[int]:
        """Guess up to `most` next tokens.

        `text` is the prompt and output so far. It may only grow from one call to the next.
        """
        for place in range(self._indexed, len(text)):
            self._places[tuple(text[place - SHORTEST_MATCH : place])].append(place)
        self._indexed = max(self._indexed, len(text))

        own = self._places.get(tuple(text[-SHORTEST_MATCH:]), [])[-RECENT_PLACES:]
        found = [(text, place) for place in reversed(own)]  # ties go to the first of these
        if corpus := self._corpus:
            found += [(corpus.tokens, place) for place in corpus.places_after(text)]
        matches = [_match(text, *each) for each in found]
        if (longest := max(matches, default=0)) < SHORTEST_MATCH:
            return []
        source, place = found[matches.index(longest)]
        # A short match is weak evidence, and every wrong draft costs time.
        count = most if longest == LONGEST_MATCH else min(most, longest)
        copied = list(takewhile(_GAP.__ne__, source[place : place + count]))
        # A copy that runs into the end of its own text is a loop, and goes round again.
        return (copied * count)[:count] if source is text else copied


def _match(text: Sequence[int], source: Sequence[int], place: int) -> int:
    """How many of the last tokens of `text` come just before `place` in `source`."""
    most = min(LONGEST_MATCH, len(text), place)
    return next((n for n in range(most) if text[-1 - n] != source[place - 1 - n]), most)
