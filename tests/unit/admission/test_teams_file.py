"""The teams file, as people save it and as they get it wrong."""

import asyncio
import hashlib
from collections import defaultdict
from pathlib import Path

import pytest

from beamsplit.admission.teams.access import decide_access
from beamsplit.admission.teams.directory import Directory
from beamsplit.admission.teams.file import Team, digest_of, parse_teams
from beamsplit.errors import ConfigError
from beamsplit.settings import IngressSettings, parse_settings
from beamsplit.store.shared import SharedObjects
from graphs.preflight import find_team_mistakes
from tests.inprocess import recording_metrics
from tests.scripted import scripted_model
from tests.servers import eventually

HASH = hashlib.sha256(b"hashed-secret").hexdigest()
CLEAN = f"""\
teams:
  - name: search
    keys: [secret-1, "sha256:{HASH}"]
    models: [chat]
    max_concurrent: 4
    tokens_per_minute: 100000
    priority: 2
  - name: lab
    keys:
      - secret-2
"""


def parsed(text):
    return parse_teams(text.encode() if isinstance(text, str) else text, Path("teams.yaml"))


def test_a_clean_file():
    roster = parsed(CLEAN)
    search = {"max_concurrent": 4, "tokens_per_minute": 100_000, "priority": 2}
    assert list(roster.teams.values()) == [
        Team(name="search", models=("chat",), **search),
        Team(name="lab"),
    ]
    keys = {b"secret-1": "search", b"hashed-secret": "search", b"secret-2": "lab"}
    assert roster.members == {digest_of(key): team for key, team in keys.items()}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# Équipes\n---\n" + CLEAN.replace("\n", "  # Ann's, until 1 May\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace(f'"sha256:{HASH}"', f"SHA256:{HASH.upper()}"),
        CLEAN.replace("100000", "100_000").replace(" 4\n", ' "4"\n'),
        CLEAN.replace("[chat]", "chat").replace("\n      - secret-2", " secret-2"),
        CLEAN.replace("priority: 2", "<<: {priority: 2, max_concurrent: 9}"),
        CLEAN + "    max_concurrent:\n",
        CLEAN + "    priority:\n    tier:\n",
        CLEAN.replace("- secret-2", "secret-2"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_teams(saved):
    assert parsed(saved) == parsed(CLEAN)


@pytest.mark.parametrize(
    "key", ["12345", "0123", "1e10", "1.50", "0x1F", "1_000", "12:30", "no", "2024-01-02", "a#b"]
)
def test_a_key_or_name_that_looks_like_something_else_stays_as_typed(key):
    roster = parsed(f"teams:\n- name: 007\n  models: [3.10]\n  keys:\n  - {key}")
    assert roster.members == {digest_of(key.encode()): "007"}
    assert roster.teams["007"].models == ("3.10",)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("secret-2", "secret-1", 10, "team 'search' has this key too, on line 3"),
        ("secret-2", "hashed-secret", 10, "has this key too"),
        ("name: lab", "name: search", 8, "two teams called 'search'"),
        ("name: lab", "name: <b>", 8, "name: Use up to 64"),
        ("  - name: lab", "    name: lab", 8, "name is given twice"),
        ("name: lab", "priority: 1", 8, "a team has no name"),
        ("models: [chat]", "models: # [chat]", 4, "write [] for none"),
        ("models:", "model:", 4, "did you mean 'models'?"),
        ("100000", "100,000", 6, "tokens_per_minute: Input should be a valid integer"),
        ("max_concurrent: 4", "max_concurrent: 0", 5, "greater than 0"),
        ("priority: 2", "priority: high", 7, "got 'high'"),
        ("priority: 2", "secret-3: Ann", 7, "unknown field"),
        ("priority: 2", "secret-3:\n    secret-3:", 8, "unknown field"),
        ("priority: 2", "<<: {priorty: 2}", 7, "did you mean 'priority'?"),
        ("priority: 2", "priority: [secret-3]", 7, "priority must be one value"),
        ("keys:\n", "key:\n", 9, "did you mean 'keys'?"),
        ("name: lab", "name:", 8, "a team has no name"),
        ("secret-2", "null", 10, "empty item"),
        ("secret-2", "&loop [*loop]", 10, "each of keys must be one value"),
        (CLEAN, "teams: secret-1\n", 1, "teams must be a list"),
        (CLEAN, "teams:\n- secret-1\n", 2, "expected 'name"),
        ("    priority", "\tpriority", 7, "use plain spaces"),
        ("secret-2", "secret-2, secret-3", 10, "no space or comma"),
        ("secret-2", "“secret-2”", 10, "must be ASCII"),
        ("secret-2", "secret-2: Ann", 10, "must be one value"),
        ("secret-2", "*secret-2", 10, "undefined alias"),
        ("secret-2", "&secret-2", 10, "empty item"),
        ("secret-2", "!env secret-2", 10, "tag means nothing"),
        ("secret-2", "${KEY}", 10, "not expanded"),
        ("secret-2", "sha512:secret", 10, "must be written as sha256:"),
        ("secret-2", f"sha256:{digest_of(b'').hex()}", 10, "an empty key"),
        (HASH, f"{HASH}  -", 3, "64 hexadecimal digits alone"),
        ("\n    keys:\n      - secret-2", "", 8, "has no keys"),
        ("    keys:\n", "", 8, "runs into the next line"),
        ("priority: 2", "priority: 2\n      - secret-3", 7, "runs into the next line"),
        ("[chat]", "chat\n      - secret-3", 4, "runs into the next line"),
        (CLEAN, "teams:\n", 1, "teams: []"),
        (CLEAN, "# none\n", 1, "teams: []"),
        (CLEAN, "- name: lab\n", 1, "expected 'teams"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_never_with_a_key(old, new, line, words):
    with pytest.raises(ConfigError) as fault:
        parsed(CLEAN.replace(old, new))
    assert f"teams.yaml, line {line}: " in str(fault.value)
    assert words in str(fault.value)
    assert "secret" not in str(fault.value)


def test_a_file_in_an_old_windows_encoding_is_refused_at_its_line():
    with pytest.raises(ConfigError, match=r"line 2: .*UTF-8"):
        parsed(("#\n# Équipes\n" + CLEAN).encode("cp1252"))


def directory(file, shared):
    return Directory(IngressSettings(teams_file=file), shared, recording_metrics(defaultdict(list)))


async def test_an_ingress_that_starts_during_a_bad_edit_gets_the_last_good_file(tmp_path):
    shared, file = SharedObjects(), tmp_path / "teams.yaml"
    with pytest.raises(ConfigError, match="No such file"):
        await directory(file, shared).load()
    file.write_text(CLEAN)
    await directory(file, shared).load()
    file.write_text("teams: [" + CLEAN.replace("secret-2", ""))
    await (late := directory(file, shared)).load()
    assert late.team_of(digest_of(b"secret-1")) == "search"
    assert late.team_of(digest_of(b"secret-2")) is None
    assert late.get("search") == parsed(CLEAN).teams["search"]
    assert "line 2" in late.teams_file.problem


async def test_an_idle_ingress_sees_a_key_revoked_before_a_bad_edit(tmp_path, monkeypatch):
    monkeypatch.setattr("beamsplit.admission.teams.directory.REREAD_AFTER_S", 0.01)
    (file := tmp_path / "teams.yaml").write_text(CLEAN)
    await (idle := directory(file, SharedObjects())).load()
    following = asyncio.create_task(idle.follow())
    file.write_text(CLEAN.replace("secret-1", "secret-9"))
    await asyncio.to_thread(eventually, lambda: idle.team_of(digest_of(b"secret-9")))
    file.write_text(CLEAN + "    keys: [secret-9")
    await asyncio.to_thread(eventually, lambda: idle.teams_file.problem)
    following.cancel()
    assert [idle.team_of(digest_of(key)) for key in (b"secret-1", b"secret-9")] == [None, "search"]


def test_check_finds_an_unknown_model_and_an_operators_key(tmp_path, monkeypatch):
    (file := tmp_path / "teams.yaml").write_text(CLEAN)
    settings = parse_settings(
        {"models": [scripted_model("chats")], "ingress": {"teams_file": file}}
    )
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    assert decide_access(settings.ingress, "127.0.0.1") == "keys"
    monkeypatch.setenv("BEAMSPLIT_API_KEYS", "secret-2")
    model, key = find_team_mistakes(settings)
    assert model.endswith("team 'search' lists 'chat', which is not served; did you mean 'chats'?")
    assert "a key of team 'lab' is an operator's key too" in key
    file.write_text("teams: 3")
    assert "line 1" in "".join(find_team_mistakes(settings))


async def test_an_ingress_whose_node_lacks_the_file_does_not_start(tmp_path):
    shared, file = SharedObjects(), tmp_path / "teams.yaml"
    file.write_text(CLEAN)
    await directory(file, shared).load()
    await asyncio.sleep(0)
    file.unlink()
    with pytest.raises(ConfigError, match="No such file"):
        await directory(file, shared).load()


async def test_a_file_that_crashes_the_parser_still_revokes(tmp_path):
    (file := tmp_path / "teams.yaml").write_text(CLEAN)
    await (teams := directory(file, SharedObjects())).load()
    file.write_text(CLEAN.replace("secret-2", '"\\UFFFFFFFF"'))
    await teams.load()
    assert [teams.team_of(digest_of(key)) for key in (b"secret-1", b"secret-2")] == ["search", None]
    assert teams.teams_file.problem
