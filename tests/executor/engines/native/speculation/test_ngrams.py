import random

import pytest

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.native.speculation.ngrams import (
    LONGEST_MATCH,
    SHORTEST_MATCH,
    Corpus,
    NgramLookup,
)


@pytest.mark.parametrize(
    ("text", "corpus", "drafts"),
    [
        ([1, 2], [], []),
        ([1, 2, 3, 4, 9, 2, 3], [], []),
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3], [], [4, 5, 6]),  # no further than it matched
        ([0, 1, 2, 3, 7, 9, 1, 2, 3, 8, 0, 1, 2, 3], [], [7, 9, 1, 2]),  # the longest match
        ([1, 2, 3, 7, 9, 1, 2, 3, 8, 1, 2, 3], [], [8, 1, 2]),  # of equals, the latest
        ([1, 2] * 6, [], [1, 2, 1, 2, 1]),
        ([9, 1, 2, 3], [[1, 2, 3, 4, 5, 6, 7]], [4, 5, 6]),
        ([9, 1, 2, 3], [[1, 2, 3, 4], [], [5, 6]], [4]),  # one text does not run into the next
        ([9, 1, 2, 3], [[1, 2], [3, 4]], []),
        ([1, 2, 3, 7, 9, 1, 2, 3], [[1, 2, 3, 4]], [7, 9, 1]),  # of equals, its own
        ([1, 2, 3, 7, 9, 1, 2, 3], [[9, 1, 2, 3, 4]], [4]),
    ],
)
def test_drafts(text, corpus, drafts):
    assert NgramLookup(Corpus(corpus, vocab=10)).draft(text, 5) == drafts


def test_a_growing_text_drafts_as_a_new_one_does():
    generator, text, lookup = random.Random(0), [], NgramLookup()
    drafted = 0
    while len(text) < 400:
        text += generator.choices(range(4), k=generator.randint(1, 4))
        drafts = lookup.draft(text, 4)
        assert drafts == NgramLookup().draft(text, 4)
        drafted += len(drafts)
    assert drafted > 200


def test_the_corpus_gives_its_longest_match():
    generator = random.Random(0)
    texts = [generator.choices(range(3), k=200) for _ in range(5)]
    corpus = Corpus(texts, vocab=3)
    for _ in range(100):
        text = generator.choices(range(3), k=generator.randint(SHORTEST_MATCH, 12))

        def matched(source, place, text=text):
            lengths = range(min(LONGEST_MATCH, place, len(text)) + 1)
            return max(
                n for n in lengths if list(source[place - n : place]) == text[len(text) - n :]
            )

        best = max(matched(each, place) for each in texts for place in range(len(each)))
        assert max(matched(corpus.tokens, place) for place in corpus.places_after(text)) == best


@pytest.mark.parametrize("token", [-1, 10, 2**40])
def test_a_corpus_of_another_vocabulary_is_refused(token):
    with pytest.raises(InputError, match="from 0 to 9"):
        Corpus([[1, token]], vocab=10)
