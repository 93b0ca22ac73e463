import pytest

from hvdtrain.runs import goodput
from hvdtrain.runs.goodput import Goodput, accounts_of_clock, describe_goodput


class Time:
    now = 0.0

    def monotonic(self):
        return self.now

    time = monotonic


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(goodput, "time", time := Time())
    return time


def spend(accounts, clock, part, seconds):
    with accounts.timing(part):
        clock.now += seconds


def nonzero(accounts):
    return {part: seconds for part, seconds in accounts.reading()["parts"].items() if seconds}


def test_an_interrupted_step_is_done_again_and_the_rest_of_the_stall_is_downtime(clock):
    accounts = Goodput()
    clock.now += 5
    accounts.begin_training()
    spend(accounts, clock, "train", 2)
    with pytest.raises(ConnectionError), accounts.timing("train"):
        clock.now += 10
        raise ConnectionError
    accounts.interrupt()
    accounts.interrupt()
    spend(accounts, clock, "train", 3)
    assert nonzero(accounts) == {"start": 5, "train": 2, "redone": 2, "down": 11}
    assert (accounts.reading()["steps_redone"], accounts.reading()["fraction"]) == (1, 0.1)


@pytest.mark.parametrize(
    ("last_seen", "parts"), [(None, {"compile": 4}), (130, {"redone": 30, "down": 74})], ids=["stopped", "killed"]
)
def test_the_pause_before_a_restart_counts_only_after_a_failure(clock, last_seen, parts):
    clock.now = 100
    earlier = accounts_of_clock({"total": 100, "train": 100})
    clock.now = 200
    accounts = Goodput()
    spend(accounts, clock, "compile", 4)
    accounts.resume(earlier, last_seen, 7 if last_seen else 0)
    assert nonzero(accounts) == {"train": 100, **parts}


def test_a_price_turns_time_into_money():
    accounts = accounts_of_clock({"total": 7200, "train": 5400, "down": 900}) | {"interruptions": 2}
    assert describe_goodput(accounts, price=10) == (
        "Goodput 75.0% of 2:00:00 (20.00); 2 interruption(s) and 0 step(s) done again cost 0:15:00 (2.50)."
    )
