"""Shares and limits, on a clock that the tests move."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beamsplit.admission import ledger
from beamsplit.admission.messages import LedgerReport, Terms, Totals
from beamsplit.admission.quota import Quota


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(ledger, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Model:
    """One slot, whose requests come through two ingresses in turn."""

    def __init__(self):
        self.ledger, self.claims, self.numbers = ledger.Ledger(), {}, itertools.count()
        self.lengths, self.granted = {}, []

    async def report(self, number, claim):
        ingress = "ab"[number % 2]
        await self.ledger.record(
            LedgerReport(ingress, {}, ingress not in self.ledger._ingresses, {})
        )
        answer = await self.ledger.record(LedgerReport(ingress, {number: claim}, False, {"m": 1}))
        other = await self.ledger.record(LedgerReport("ba"[number % 2], {}, False, {}))
        self.granted += [*answer.grants, *(other.grants if other else ())]

    async def ask(self, team, count=1, tokens=100, priority=1):
        for number in itertools.islice(self.numbers, count):
            self.claims[number] = Totals(Terms(team, priority), "m", prompt=10, asked=1)
            self.lengths[number] = tokens - 10
            await self.report(number, self.claims[number])

    async def serve(self, count):
        """The team and the tokens of each of the next replies."""
        served = []
        for _ in range(count):
            (number,), self.granted = self.granted, []
            claim, written = self.claims[number], self.lengths[number]
            await self.report(number, claim._replace(granted=1, written=written, is_over=True))
            served.append((claim.terms.team, claim.prompt + written))
        return served


def shares(served):
    total = Counter()
    for team, tokens in served:
        total[team] += tokens
    return total


async def test_a_quiet_team_gets_the_next_slot_each_time(clock):
    model = Model()
    await model.ask("flood", 100)
    for _ in range(5):
        await model.serve(3)
        await model.ask("quiet")
        assert [team for team, _ in await model.serve(2)] == ["flood", "quiet"]


async def test_teams_share_tokens_by_priority_whatever_their_requests_sizes(clock):
    model = Model()
    await model.ask("long", 50, tokens=500)
    await model.ask("short", 200, tokens=50)
    await model.ask("first", 200, tokens=200, priority=3)
    total = shares(await model.serve(200))
    assert total["long"] == pytest.approx(total["short"], rel=0.2)
    assert total["first"] == pytest.approx(3 * total["short"], rel=0.1)


async def test_a_team_that_was_away_has_saved_nothing_up(clock):
    model = Model()
    await model.ask("early", 100)
    await model.serve(50)
    await model.ask("late", 50)
    assert shares(await model.serve(20))["early"] in (1000, 1100)


async def test_a_silent_ingress_loses_its_slots_and_must_report_everything(clock):
    book, claim = ledger.Ledger(), Totals(Terms("t", max_concurrent=1), "m", asked=1)
    assert (await book.record(LedgerReport("dead", {0: claim}, True, {"m": 1}))).grants == {0: 1}
    checked = LedgerReport("live", {0: claim._replace(check="max_concurrent")}, True, {})
    refused = await book.record(checked)
    assert (refused.statuses[0].retry_s, refused.grants) == (1, {})
    clock.now += ledger.SILENT_S + 1
    admitted = await book.record(checked)
    assert (admitted.statuses[0].retry_s, admitted.grants) == (None, {0: 1})
    assert await book.record(LedgerReport("dead", {}, False, {})) is None


def standing(quota, tokens, now):
    terms = Terms("t", tokens_per_minute=1000)
    return quota.check(Totals(terms, "m", "tokens_per_minute", reserved=tokens), now)


@given(st.lists(st.tuples(st.floats(0, 20), st.integers(1, 1000)), max_size=60))
def test_no_minute_exceeds_the_limit_and_retry_after_is_long_enough(requests):
    quota, now, spent = Quota(), 0.0, []
    for pause_s, tokens in requests:
        now += pause_s
        if (retry_s := standing(quota, tokens, now).retry_s) is not None:
            assert sum(n for at, n in spent if at > now - 60.5) + tokens > 1000
            now += retry_s + 1e-6
            assert standing(quota, tokens, now).retry_s is None
        quota.spend(tokens, 1000, now)
        spent.append((now, tokens))
        assert sum(n for at, n in spent if at > now - 59.99) <= 1000


def test_tokens_beyond_the_limit_are_paid_for_in_later_minutes():
    quota = Quota()
    quota.spend(2500, 1000, now=0)
    assert standing(quota, 400, now=1).retry_s == 119
    assert standing(quota, 400, now=119).retry_s == 1
    assert standing(quota, 400, now=120).tokens_left == 100


def test_tokens_that_are_given_back_are_free_again_but_earn_no_credit():
    quota = Quota()
    quota.spend(300, 1000, now=0)
    quota.spend(-100, 1000, now=1)
    assert standing(quota, 0, now=2).tokens_left == 800
    quota.spend(-200, 1000, now=70)
    assert standing(quota, 0, now=70).tokens_left == 1000
