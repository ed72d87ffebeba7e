import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mixfleet.executor.model.layers import sampler
from mixfleet.executor.model.layers.sampler import LIKELY_TOKENS
from mixfleet.executor.types import NOT_FINITE, SamplingParams

DRAWS = 4000


def sample(logits, settings, positions):
    return sampler.sample(logits, settings, positions).tolist()


def random_logits(rows, vocab):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


def transformers_probabilities(logits, temperature, top_p, top_k):
    scores = TemperatureLogitsWarper(temperature)(None, logits)
    scores = TopKLogitsWarper(top_k or logits.shape[1])(None, scores)
    return TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(0).numpy()


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("vocab", "temperature", "top_p", "top_k"),
    [
        (30, 1.0, 1.0, 0),
        (30, 2.5, 1.0, 7),
        (30, 0.7, 0.8, 0),
        (30, 1.5, 0.7, 10),
        (2 * LIKELY_TOKENS, 0.3, 0.6, 0),
        (2 * LIKELY_TOKENS, 9.0, 0.7, 0),  # a nucleus larger than the first guess
        (2 * LIKELY_TOKENS, 9.0, 1.0, LIKELY_TOKENS + 50),
    ],
)
def test_draws_follow_transformers_distribution(varying, vocab, temperature, top_p, top_k):
    logits = random_logits(1, vocab)
    seeds, positions = np.arange(DRAWS), np.full(DRAWS, 5)
    if varying == "position":
        seeds, positions = positions, seeds
    settings = [SamplingParams(temperature, top_p, top_k, int(seed)) for seed in seeds]
    counts = np.bincount(sample(logits.expand(DRAWS, -1), settings, positions), minlength=vocab)
    expected = transformers_probabilities(logits, temperature, top_p, top_k) * DRAWS
    possible = expected > 0
    assert not counts[~possible].any()
    assert chisquare(counts[possible], expected[possible]).pvalue > 1e-3


def test_a_row_does_not_depend_on_its_batch():
    logits, positions = random_logits(60, 2 * LIKELY_TOKENS), np.arange(60) * 7
    kinds = [(0, 1, 0), (1, 1, 0), (1, 0.2, 0), (5, 0.95, 0), (2, 1, 3), (2, 0.9, 900)]
    settings = [SamplingParams(*kinds[row % 6], seed=2**64 - 1 - row) for row in range(60)]
    alone = [sample(logits[[row]], [settings[row]], positions[[row]])[0] for row in range(60)]
    assert sample(logits, settings, positions) == alone


def test_rounding_changes_almost_no_draw():
    logits, positions = random_logits(200, 20_000), np.arange(200)
    settings = [SamplingParams(seed=1)] * 200
    assert sample(logits * (1 + 1e-5), settings, positions) == sample(logits, settings, positions)


@pytest.mark.parametrize(
    "limit", [{"temperature": 0}, {"temperature": 1e-44}, {"top_k": 1}, {"top_p": 0}]
)
def test_limits_that_leave_one_token(limit):
    logits = random_logits(20, 100)
    tokens = sample(logits, [SamplingParams(seed=3, **limit)] * 20, np.arange(20))
    assert tokens == logits.argmax(1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_only_the_row_that_is_not_finite_is_marked(poison, temperature):
    logits, settings = random_logits(3, 100), [SamplingParams(temperature, 0.9, seed=3)] * 3
    first, _, last = sample(logits, settings, np.arange(3))
    logits[1, 40] = poison
    assert sample(logits, settings, np.arange(3)) == [first, NOT_FINITE, last]
