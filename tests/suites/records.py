"""What records, leases, logs, files and a full store must do, on every backend.

A subclass gives `url` a value, and may give `files_url` one."""

import asyncio
import math
import random
import secrets
import time
from dataclasses import dataclass, replace

import orjson
import pytest

from beamsplit.errors import NotFound, TooLarge, Unavailable
from beamsplit.settings import StoreSettings
from beamsplit.store import backend, files, table
from beamsplit.store.records import LeaseLost, make_record_id
from beamsplit.store.responses import Turn
from beamsplit.store.shared import SharedObjects
from beamsplit.store.store import Store, StoreIdentity

DAY_S = 24 * 3600


@dataclass
class Job:
    state: str = "new"
    count: int = 0


def count_up(job):
    return replace(job, count=job.count + 1)


async def stream(*chunks):
    for chunk in chunks:
        yield chunk


async def read_whole(store, file):
    return b"".join([piece async for piece in store.files.read(file)])


async def list_keys(store):
    return await store.table._rows.scan("", table.LAST, 10**6, False)


async def count_bytes(store):
    return sum(len(value) for value in await store.table.get(await list_keys(store)))


async def say(store, response_id, text, previous=None, owner="a", earlier=()):
    def encode(*texts):
        return orjson.dumps([{"text": each} for each in texts])

    turn = Turn(b'{"id":1}', b"[]", encode(text), encode("ok"), previous, lambda: encode(*earlier))
    await store.responses.write(response_id, owner, turn)


async def recall(store, response_id, owner="a"):
    found = await store.responses.read([response_id], owner, ["input"])
    return [item["text"] for item in orjson.loads(found[response_id][0])] if found else None


class RecordsContract:
    @pytest.fixture
    def files_url(self):
        return None

    @pytest.fixture
    def open_store(self, url, files_url):
        """Each call is another ingress of one application."""
        shared, application = SharedObjects(), secrets.token_hex(4)
        places = {key: value for key, value in [("url", url), ("files_url", files_url)] if value}

        def open_store(application=application, **settings):
            return Store(StoreSettings(**places, **settings), shared, StoreIdentity(application))

        return open_store

    @pytest.fixture
    def wait(self, monkeypatch):
        def wait(seconds):
            earlier = time.time
            monkeypatch.setattr(time, "time", lambda: earlier() + seconds)

        return wait

    async def test_a_team_lists_only_its_own_records_and_may_delete_as_it_pages(self, open_store):
        jobs, ids = open_store().records("job", Job), []
        for owner in ["team:a", "key:1", "team:a/b", "team:a", "team:a", "key:1"]:
            ids.append(make_record_id("job_"))
            await jobs.create(ids[-1], owner, Job(owner), DAY_S)
        await open_store().records("other", Job).create("job_x", "team:a", Job(), DAY_S)
        assert await jobs.get(ids[0], "team:b") is None
        assert await jobs.get("\ud800/../\0", "team:a") is None
        assert (await jobs.get(ids[1], "team:a\nkey:1")).data == Job("key:1")
        assert [r.id for r in await jobs.list(None, 9, ids[0], newest_first=False)] == ids[1:]
        seen = []
        while page := await jobs.list("team:a\nkey:1", 2, seen[-1] if seen else None):
            for record in page:
                seen.append(record.id)
                await jobs.delete(record.id)
        assert seen == [each for each in ids[::-1] if each != ids[2]]

    async def test_another_application_sees_nothing(self, open_store):
        await open_store().records("job", Job).create("j", "a", Job(), DAY_S, lease_s=0)
        theirs = open_store('an "other"/one').records("job", Job)
        assert (await theirs.get("j", None), await theirs.claim(60)) == (None, [])

    async def test_no_update_is_lost_and_a_second_create_changes_nothing(self, open_store):
        ingresses = [open_store().records("job", Job) for _ in range(3)]
        await ingresses[0].create("j", "a", Job(), math.inf)
        await asyncio.gather(*(jobs.update("j", count_up) for jobs in ingresses * 5))
        assert await ingresses[0].create("j", "b", Job("second"), DAY_S, lease_s=60) is None
        assert (await ingresses[1].get("j", "a")).data == Job(count=15)

    async def test_a_newer_format_is_reported_and_an_older_one_is_read(self, open_store):
        store = open_store()
        await store.records("job", dict, version=2).create("j", "a", {"count": 1}, DAY_S)
        assert (await store.records("job", Job, version=3).get("j", "a")).data == Job(count=1)
        assert await store.records("job", Job).get("j", "b") is None
        with pytest.raises(Unavailable, match="version 2"):
            await store.records("job", Job).get("j", "a")

    async def test_one_ingress_gets_a_lapsed_job_and_the_last_one_can_write_nothing(
        self, open_store, wait
    ):
        first, *others = [open_store().records("job", Job) for _ in range(4)]
        stale = await first.create("j", "a", Job(), DAY_S, lease_s=60)
        wait(50)
        await first.renew(stale, 60)
        wait(50)
        assert await others[0].claim(60) == []
        wait(11)
        ((lease,),) = filter(None, await asyncio.gather(*(jobs.claim(60) for jobs in others)))
        for attempt in (
            first.renew(stale, 60),
            first.append(stale, "log", {0: b"stale"}),
            first.update("j", count_up, stale, finish=True),
        ):
            with pytest.raises(LeaseLost):
                await attempt
        assert await first.read("j", "log") == {}
        await first.update("j", lambda job: Job("cancelling"))
        assert (await first.renew(lease, 0)).data == Job("cancelling")
        (lease,) = await first.claim(60)
        await first.update("j", count_up, lease, finish=True)
        wait(100)
        assert await first.claim(60) == []

    async def test_lapses_are_counted_and_jobs_that_keep_stalling_are_taken_one_at_a_time(
        self, open_store, wait
    ):
        async def claim():
            taken = await jobs.claim(60, 9)
            leases.update({lease.id: lease for lease in taken})
            return [(lease.id, lease.lapses, lease.stalls) for lease in taken]

        jobs, leases = open_store().records("job", Job), {}
        for name in "abc":
            await jobs.create(name, "a", Job(), DAY_S, lease_s=60)
        wait(61)
        assert await claim() == [("a", 1, 1), ("b", 1, 1), ("c", 1, 1)]
        await jobs.renew(leases["c"], 0)
        wait(61)
        assert await claim() == [("a", 2, 2), ("c", 1, 1)]
        assert await claim() == [("b", 2, 2)]

    async def test_the_first_write_of_an_index_wins(self, open_store, monkeypatch):
        monkeypatch.setattr(table, "PAGE_ROWS", 2)
        jobs = open_store().records("job", Job)
        lease = await jobs.create("j", "a", Job(), DAY_S, lease_s=60)
        for _ in range(2):
            await jobs.append(lease, "log", {10: b"ten", 0: b""}, count_up)
        await jobs.append(lease, "log", {10: b"again", 9: b"nine"})
        await jobs.append(lease, "log2", {1: b"other"})
        assert await jobs.read("j", "log") == {0: b"", 9: b"nine", 10: b"ten"}
        assert await jobs.read("j", "log", 9, limit=1) == {9: b"nine"}
        assert await jobs.read("j", "log", 10) == {10: b"ten"}
        assert await jobs.indexes("j", "log") == [0, 9, 10]
        assert (await jobs.get("j", "a")).data.count == 1

    async def test_a_read_of_large_entries_stops_early(self, open_store):
        jobs = open_store().records("job", Job)
        lease = await jobs.create("j", "a", Job(), DAY_S, lease_s=60)
        await jobs.append(lease, "log", dict.fromkeys(range(3), bytes(backend.READ_BYTES // 2)))
        assert list(await jobs.read("j", "log")) == [0, 1]

    async def test_a_file_is_read_in_pieces_by_another_ingress(self, open_store, monkeypatch):
        monkeypatch.setattr(files, "PIECE_BYTES", 100)
        data, other = random.Random(0).randbytes(450), open_store()
        file = await open_store().files.write("a", stream(data[:1], b"", data[1:320], data[320:]))
        assert (file.size, await read_whole(other, file)) == (450, data)
        empty = await other.files.write("a", stream())
        await other.records("job", Job).create("j", "a", Job(), DAY_S, empty)
        assert await read_whole(other, empty) == b""

    async def test_a_file_lasts_until_its_last_record_lets_go(self, open_store, wait):
        store = open_store()
        jobs, file = store.records("job", Job), await store.files.write("a", stream(b"input"))
        await jobs.create("upload", "a", Job(), math.inf, file)
        lease = await jobs.create("batch", "a", Job(), math.inf, file, lease_s=DAY_S)
        await jobs.append(lease, "log", {0: bytes(10_000)})
        await jobs.delete("upload")
        wait(2 * files.UNATTACHED_S)
        await store.sweep()
        assert await read_whole(store, file) == b"input"
        await jobs.update("batch", count_up, lease, finish=True, drop_logs=True)
        with pytest.raises(NotFound):
            await read_whole(store, file)
        with pytest.raises(NotFound):
            await jobs.create("late", "a", Job(), DAY_S, file)
        assert await jobs.indexes("batch", "log") == []
        assert int((await store.table.get(["total/max_bytes"]))[0]) < 1000

    async def test_what_has_expired_is_gone_and_a_sweep_leaves_no_row(self, open_store, wait):
        store = open_store(ttl_s=DAY_S)
        jobs = store.records("job", Job)
        held, orphan = [await store.files.write("a", stream(b"data")) for _ in range(2)]
        lease = await jobs.create("j", "a", Job(), 60, held, lease_s=60)
        await jobs.append(lease, "log", {0: b"entry"})
        await jobs.update("j", count_up, ttl_s=DAY_S)
        await say(store, "r1", "x" * 1000)
        await say(store, "r2", "x" * 1000, "r1")
        wait(DAY_S - 60)
        await store.sweep()
        assert (
            await jobs.list("a", 9) and await recall(store, "r1") and await read_whole(store, held)
        )
        wait(61)
        assert (await jobs.list("a", 9), await recall(store, "r1")) == ([], None)
        await asyncio.gather(store.sweep(), open_store().sweep())
        assert await list_keys(store) == []
        for file in (held, orphan):
            with pytest.raises(NotFound):
                await read_whole(store, file)

    async def test_files_over_a_teams_share_are_refused_and_leave_nothing(
        self, open_store, monkeypatch
    ):
        monkeypatch.setattr(files, "PIECE_BYTES", 100)
        store = open_store(max_files_bytes=1000)
        with pytest.raises(TooLarge, match=r"store\.max_files_bytes"):
            await store.files.write("large", stream(bytes(1001)))
        assert await list_keys(store) == []
        await store.files.write("large", stream(bytes(1000)))
        await store.files.write("small", stream(bytes(300)))
        with pytest.raises(TooLarge):
            await store.files.write("large", stream(b"1"))
        await store.files.write("large", stream(b"a batch's results"), must_fit=False)

    async def test_each_turn_is_stored_once_and_goes_with_the_last_that_holds_it(self, open_store):
        store, said = open_store(), []
        for turn in range(40):
            said += [text := f"{turn:03}" * 10_000, "ok"]
            await say(store, f"r{turn}", text, f"r{turn - 1}" if turn else None)
        await say(store, "branch", said[0], "r1")
        assert await count_bytes(store) < 1.05 * 40 * 30_000
        for turn in range(39):
            await store.responses.delete(f"r{turn}", "a")
        assert await recall(store, "r39") == said[:-1]
        await store.responses.delete("r39", "a")
        assert await recall(store, "branch") == [*said[:4], said[0]]
        assert await count_bytes(store) < 1.05 * 2 * 30_000
        await store.responses.delete("branch", "a")
        assert await list_keys(store) == []

    async def test_a_turn_is_kept_whole_if_the_one_before_went_as_it_ran(self, open_store):
        store = open_store()
        await say(store, "r2", "second", "deleted", earlier=["first", "ok"])
        assert await recall(store, "r2") == ["first", "ok", "second"]

    async def test_responses_are_read_together_and_a_damaged_one_is_missing(self, open_store):
        store = open_store()
        await say(store, "damaged", "d" * 600)
        await store.table.remove(
            [k for k in await list_keys(store) if k.startswith("fragment/a/s")]
        )
        for owner in "abc":
            await say(store, f"of {owner}", owner * 600, owner=owner)
        ids = ["of a", "damaged", "unknown", "of b", "of c"]
        assert await store.responses.read(ids, "a\nb", ["input", "output"]) == {
            f"of {owner}": [orjson.dumps([{"text": text}]) for text in (owner * 600, "ok")]
            for owner in "ab"
        }

    async def test_writes_and_deletes_that_race_lose_nothing_and_leak_nothing(self, open_store):
        stores, rng, kept = [open_store() for _ in range(3)], random.Random(1), {}

        async def work(name):
            for step in range(10):
                previous = rng.choice([None, *kept])
                earlier = [*kept[previous], "ok"] if previous else []
                text = str(rng.randrange(3)) * 600
                await say(rng.choice(stores), f"{name}-{step}", text, previous, earlier=earlier)
                kept[f"{name}-{step}"] = [*earlier, text]
                if rng.random() < 0.9:
                    del kept[victim := rng.choice(list(kept))]
                    await rng.choice(stores).responses.delete(victim, "a")

        await asyncio.gather(*map(work, range(6)))
        assert {each: await recall(stores[0], each) for each in kept} == kept
        await asyncio.gather(*(stores[0].responses.delete(each, "a") for each in kept))
        assert await list_keys(stores[0]) == []

    async def test_a_full_store_evicts_the_oldest_of_the_team_that_holds_most(self, open_store):
        store = open_store(max_bytes=100_000)
        for n in range(5):
            await say(store, f"small{n}", f"{n}", owner="small")
        for n in range(30):
            await say(store, f"large{n}", f"{n:02}" * 5000, owner="large")
        await say(store, "small5", "5" * 20_000, owner="small")
        assert all([await recall(store, f"small{n}", "small") for n in range(6)])
        left = [n for n in range(30) if await recall(store, f"large{n}", "large")]
        assert left == list(range(left[0], 30)) and len(left) >= 4
        assert await count_bytes(store) < 100_000

    async def test_a_session_that_outgrows_its_room_keeps_its_last_turn(self, open_store):
        store = open_store(max_bytes=100_000)
        await say(store, "theirs", "t" * 40_000, owner="small")
        await say(store, "r1", "1" * 40_000)
        with pytest.raises(TooLarge, match="has its share"):
            await say(store, "r2", "2" * 40_000, "r1")
        assert await recall(store, "r1") and await recall(store, "theirs", "small")

    async def test_a_job_that_fills_the_store_goes_on_and_shuts_out_no_other_team(self, open_store):
        store = open_store(max_bytes=100_000)
        jobs = store.records("job", Job)
        lease = await jobs.create("j", "large", Job(), DAY_S, lease_s=60)
        await say(store, "before", "Hi", owner="small")
        for index in range(3):
            await jobs.append(lease, "log", {index: bytes(60_000)})
        await say(store, "after", "Hi", owner="small")
        assert await recall(store, "before", "small") and await recall(store, "after", "small")
        assert await jobs.indexes("j", "log") == [0, 1, 2]
        with pytest.raises(TooLarge, match=r"store\.max_bytes"):
            await jobs.create("k", "large", Job(), DAY_S)
