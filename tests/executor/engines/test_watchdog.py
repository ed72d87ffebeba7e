from mixfleet.executor.engines.watchdog import HEARTBEAT_S, SILENCE_S, STARTING_DEADLINE_S, Watchdog

CARDS = ("a/0", "a/1")


def watch(watchdog, seconds, beating=CARDS, busy=False):
    for _ in range(round(seconds / HEARTBEAT_S)):
        for card in beating:
            watchdog.heard(card)
        if trouble := watchdog.tick(busy):
            return trouble
    return None


def started():
    watchdog = Watchdog(CARDS, step_deadline_s=60)
    for card in CARDS:
        watchdog.ready(card)
    return watchdog


def test_a_day_of_idling_is_healthy_and_does_not_count_against_the_next_step():
    watchdog = started()
    assert watch(watchdog, 86_400) is None
    assert watch(watchdog, 59, busy=True) is None


def test_a_silent_worker_is_named_but_has_longer_while_it_starts():
    assert "a/1 has been silent" in watch(started(), SILENCE_S + 1, beating=["a/0"])
    assert watch(Watchdog(CARDS, 60), SILENCE_S + 1, beating=["a/0"]) is None


def test_a_step_that_never_ends_is_noticed_though_every_heart_beats():
    watchdog = started()
    for _ in range(3):
        assert watch(watchdog, 59, busy=True) is None
        watchdog.progressed()
    assert watch(watchdog, 61, busy=True) == "no step has finished for 60 s"


def test_a_link_that_hangs_at_the_start_is_named():
    watchdog = Watchdog(CARDS, 60)
    watchdog.ready("a/0")
    watchdog.starting("a/1", "testing the link between a/0, a/1")
    assert "a/1 is testing the link between a/0, a/1" in watch(watchdog, STARTING_DEADLINE_S + 1)
