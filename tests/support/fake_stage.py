"""A model of a few lines for the scheduler's tests, which checks every slot that it reads."""

from mixfleet.planner.engines.vllm import VllmCapabilities
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits

VOCAB = 50
VLLM = VllmCapabilities.batching_rule


def limits(sequences=8, batch=64, context=256, pages=64, microbatches=1):
    return Limits(sequences, batch, context, pages * PAGE_TOKENS, microbatches)


def next_token(context):
    return hash(tuple(context)) % VOCAB


def continuation(prompt, count, stops=()):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :]


class FakeStage:
    """Knows only what steps tell it. Like real KV, a slot depends on every token before it."""

    def __init__(self):
        self.tables = {}
        self.slots = {}
        self.sampled = []

    def run(self, step):
        for request_id in step.forget:
            del self.tables[request_id]
        contexts, writes = [], {}
        for work in step.work:
            assert work.fresh == (work.request.id not in self.tables)
            table = self.tables.setdefault(work.request.id, [])
            table += work.new_pages
            end = work.start + len(work.tokens)
            slots = [(table[p // PAGE_TOKENS], p % PAGE_TOKENS) for p in range(end)]
            context = ()
            for slot, token in zip(slots, work.request.tokens[: work.start], strict=False):
                context += (token,)
                assert self.slots[slot] == context
            for slot, token in zip(slots[work.start :], work.tokens, strict=True):
                context += (token if token >= 0 else self.sampled[~token],)
                assert slot not in writes
                writes[slot] = context
            contexts.append((slots[: work.start], context))
        assert all(writes.keys().isdisjoint(read) for read, _ in contexts)
        self.slots |= writes
        pairs = zip(step.work, contexts, strict=True)
        contexts = [c[: len(c) - work.drafts] for work, (_, c) in pairs if work.sample]
        self.sampled = [*map(next_token, contexts)]
        return contexts


def verified(step, contexts):
    """The drafts that the model agrees with, and then its own token."""
    outputs = []
    for request, context in zip(step.sampled, contexts, strict=True):
        drafts = list(step.drafts.get(request, ()))
        truth = continuation(context, len(drafts) + 1)
        agreed = next(n for n in range(len(drafts), -1, -1) if drafts[:n] == truth[:n])
        outputs.append(truth[: agreed + 1])
    return outputs


def guess(request, rng):
    truth = continuation(request.tokens, rng.choice([0, 1, 3, 20]))
    return [token if rng.random() < 0.8 else rng.randrange(VOCAB) for token in truth]
