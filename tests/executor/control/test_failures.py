"""The record of recent failures."""

from mixfleet.executor.control.failures import MOST_KEPT, SAME_SPELL_S, FailureLog
from mixfleet.executor.types import Failure


def test_a_cause_is_counted_within_its_spell_and_listed_again_after_it():
    log = FailureLog(iter([0, 5, 10, 11 + SAME_SPELL_S]).__next__)
    for cause in ("full", "down", "full", "full"):
        log.add("refused", cause, count=2)
    assert list(log) == [
        Failure("refused", "down", 2, 5, 5),
        Failure("refused", "full", 4, 0, 10),
        Failure("refused", "full", 2, 11 + SAME_SPELL_S, 11 + SAME_SPELL_S),
    ]


def test_a_flood_of_one_kind_is_bounded_and_leaves_the_others():
    log = FailureLog()
    log.add("replica", "out of memory")
    for index in range(100):
        log.add("request", str(index))
    assert [each.cause for each in log] == ["out of memory", *map(str, range(100 - MOST_KEPT, 100))]
