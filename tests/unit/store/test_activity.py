"""What the console's store makes of the batches that it is sent."""

import pickle

import pytest

from beamsplit.store.activity import BUCKETS, Activity
from beamsplit.store.tallies import FAILURES_OF_A_KIND, ActivityBatch, Failure, Load, Tally

MODELS = {"chat": 1, "code": 0}


class Clock:
    now = 1440 * 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def activity(clock):
    return Activity(clock)


def batch(team="red", model="chat", load=None, **counts):
    made = ActivityBatch(loads={(team, model): load} if load else {})
    made.tallies[team, model] = Tally(**counts)
    return pickle.loads(pickle.dumps(made))


def failing(time, team="red", status=400, model="chat"):
    made = ActivityBatch()
    made.failures.add(Failure(time, f"id-{time}", team, "", model, "POST /", status, "", ""))
    return made


async def test_ingress_replicas_add_up_and_a_team_sees_its_own_part(activity):
    await activity.add("a", batch("red", load=Load(1, 2), requests=1))
    await activity.add("b", batch("blue", load=Load(10, 20), requests=10))
    await activity.add("c", batch("red", load=Load(3, 4), requests=3))
    whole, red = [await activity.report("5m", team, MODELS) for team in (None, "red")]
    assert [(row.team, row.requests) for row in whole.usage] == [("blue", 10), ("red", 4)]
    assert [(row.team, row.requests) for row in red.usage] == [("red", 4)]
    for report, waiting, running in ((whole, 14, 26), (red, 4, 6)):
        chat = report.figures["chat"]
        assert (chat.waiting, chat.waiting_series[-1], chat.running) == (waiting, waiting, running)


async def test_a_model_that_a_team_has_lost_leaves_no_trace(activity):
    await activity.add("a", batch(model="secret", requests=1))
    await activity.add("a", failing(1, model="secret"))
    assert "secret" not in repr(await activity.report("5m", "red", MODELS))
    assert repr(await activity.report("5m", None, MODELS)).count("secret") == 2


async def test_the_requests_of_an_ingress_that_died_stop_counting(activity, clock):
    await activity.add("a", batch(load=Load(5, 5)))
    clock.now += 6
    chat = (await activity.report("5m", None, MODELS)).figures["chat"]
    assert (chat.waiting, chat.running, chat.waiting_series[-2:]) == (0, 0, [5, 0])


@pytest.mark.parametrize("span", ["5m", "1h", "24h"])
async def test_a_steady_rate_reads_the_same_at_every_moment(activity, clock, span):
    for second in range(1600):
        clock.now += 1
        await activity.add("a", batch(completion_tokens=100))
        if 1430 < second < 1460:
            chat = (await activity.report(span, None, MODELS)).figures["chat"]
            rates = [chat.tokens_per_s, chat.tokens_per_s_series[-1]]
            assert rates == pytest.approx([100, 100], rel=0.01)


@pytest.mark.parametrize("scale", [0.001, 1, 100])
def test_quantiles_are_within_three_per_cent(scale):
    tally = Tally()
    assert tally.first_token_s(0.5) is None
    for step in range(1, 101):
        tally.count_first_token(step * scale)
    found = [tally.first_token_s(0.5), tally.first_token_s(0.95)]
    assert found == pytest.approx([50 * scale, 95 * scale], rel=0.03)


async def test_each_span_forgets_and_the_store_stops_growing(activity, clock):
    sizes = []
    for _ in range(3):
        for _ in range(1440):
            clock.now += 60
            await activity.add("a", batch(requests=1))
        sizes.append(len(pickle.dumps(activity)))
    assert sizes[2] <= sizes[1]
    reports = [await activity.report(span, None, MODELS) for span in ("5m", "1h", "24h")]
    assert [report.usage[0].requests for report in reports] == [5, 60, 59 * 24 + 1]


async def test_a_flood_of_one_error_pushes_out_no_other(activity):
    await activity.add("a", failing(0, status=500))
    await activity.add("a", failing(1, team="blue", status=429))
    for time in range(2, 1000):
        await activity.add("a", failing(time, status=429))
    times = [failure.time for failure in (await activity.report("5m", None, MODELS)).failures]
    assert times == [*range(999, 999 - FAILURES_OF_A_KIND, -1), 1, 0]


async def test_one_ingress_a_bucket_is_asked_for_replicas_and_gaps_stay_gaps(activity, clock):
    assert [await activity.add(name, ActivityBatch()) for name in "ab"] == [True, False]
    await activity.count_replicas({"chat": 3})
    clock.now += 10
    assert await activity.add("b", ActivityBatch())
    series = (await activity.report("5m", None, MODELS)).figures["chat"].replicas_series
    assert series == [None] * (BUCKETS - 3) + [3, None, 1]
