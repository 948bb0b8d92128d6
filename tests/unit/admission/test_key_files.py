"""Only keys are keys, and a key that is removed from a file stops working."""

import json

import pytest

from beamsplit.admission.teams.file import digest_of
from beamsplit.admission.teams.operators import read_keys
from beamsplit.admission.teams.revocation import find_held_in_teams_file
from beamsplit.errors import ConfigError
from beamsplit.settings import IngressSettings
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.servers import KEY, Endpoint, eventually

SECRET = "sk-4f1c9a7be2d04c55"
HASHED = f"sha256:{digest_of(b'hashed').hex()}"
TEAMS = f"""\
teams:
  - name: search
    keys: [kept, "gone", '{HASHED}']
    priority: 2
  - name: lab
    keys:
      - lab-1  # Ann
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    monkeypatch.setattr("beamsplit.admission.teams.directory.REREAD_AFTER_S", 0.2)


def keys_in(folder, text):
    (folder / "keys").write_text(text)
    return read_keys(IngressSettings(api_keys_file=folder / "keys"))


def admitted(server, *keys):
    return {key for key in keys if Endpoint(server.url, key).send("/v1/models").status == 200}


@pytest.mark.parametrize(
    "line",
    [
        *("- K", "* K", "1. K", "keys:", "---", "[keys]", '["K"]', '"K"', "'K',", "“K”", "{a: K}"),
        *("export KEYS=K", "KEYS=K", "BEAMSPLIT_API_KEYS=", "api_key=K", "OPS=K", "ann = K"),
        *("ann: K", "ann K", "ann,K", "K\tann", "7,K", "team1,K", "ann@example.com,K", "K (Ann)"),
        *("search-team-prod K", "alice.smith-laptop,K", "team-a k-1f6b09", "ann\nK"),
        *("name,key", "Keys of the search team", "// K", ";K", "Bearer K", "${KEY}", HASHED),
    ],
)
def test_a_line_in_another_format_is_refused_by_its_number(tmp_path, line):
    text = f"# Operators\nk-1f6b09\n{line.replace('K', SECRET) if 'KEY' not in line else line}\n"
    with pytest.raises(ConfigError, match=r"api_keys_file: .*keys, line 3: ") as fault:
        keys_in(tmp_path, text)
    assert SECRET not in str(fault.value)


def test_keys_as_generators_make_them_are_read(tmp_path):
    keys = [
        "k-1f6b09",
        "Zm9vYmFyYmF6cXV4/+x9Zg==",
        "a1b2:c3d4e5f6",
        "x7=Kq!v$9#Lm2",
        "abcdEFGHijklMNOP",
    ]
    for separator in ("\n", ", ", " ", ",\r\n"):
        assert keys_in(tmp_path, separator.join(keys[1:])) == keys[1:]
    assert keys_in(tmp_path, "\n".join(keys)) == keys


@pytest.mark.parametrize("value", [f"- {SECRET}", f"ann: {SECRET}", f'["{SECRET}"]'])
def test_the_variable_holds_only_keys_too(monkeypatch, value):
    monkeypatch.setenv("BEAMSPLIT_API_KEYS", value)
    with pytest.raises(ConfigError, match="BEAMSPLIT_API_KEYS has "):
        read_keys(IngressSettings())


def test_a_bad_edit_of_the_key_file_revokes_but_admits_nothing_new(tmp_path):
    (file := tmp_path / "keys").write_text(f"{KEY}\ngone\n")
    with serving({"models": [scripted_model()], "ingress": {"api_keys_file": file}}) as server:
        assert admitted(server, "gone") == {"gone"}
        file.write_text(f"- {KEY}\n- new\n# - gone\n")
        assert "line 1" in eventually(lambda: server.send("/status").json["keys_problem"], 10)
        assert admitted(server, KEY, "gone", "new", "-") == {KEY}
        assert (1, {"file": "ingress.api_keys_file"}) in server.metrics[
            "beamsplit_refused_file_reads"
        ]


def test_a_file_that_stays_unreadable_admits_no_one_until_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr("beamsplit.admission.teams.directory.UNREADABLE_S", 0.5)
    (file := tmp_path / "keys").write_text(KEY)
    with serving({"models": [scripted_model()], "ingress": {"api_keys_file": file}}) as server:
        assert admitted(server, KEY)
        file.unlink()
        eventually(lambda: not admitted(server, KEY), 10)
        file.write_text(KEY)
        eventually(lambda: admitted(server, KEY), 10)


def test_a_typo_beside_a_removed_key_does_not_keep_it_alive(tmp_path):
    (file := tmp_path / "teams.yaml").write_text(TEAMS)
    everyone = ("kept", "gone", "hashed", "lab-1", "new")
    with serving({"models": [scripted_model()], "ingress": {"teams_file": file}}) as server:
        assert admitted(server, *everyone) == {"kept", "gone", "hashed", "lab-1"}
        file.write_text(TEAMS.replace("gone", "new").replace("priority", "priorty"))
        eventually(lambda: admitted(server, *everyone) == {"kept", "hashed", "lab-1"}, 10)
        assert server.metrics["beamsplit_refused_file_reads"][0][1] == {
            "file": "ingress.teams_file"
        }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("]\n", "\n"),
        ("    priority", "\tpriority"),
        ("keys: [", "kyes: ["),
        ("keys: [", "keys:["),
        ("keys: [", "keys ["),
        ("priority: 2", "revoked: [gone]"),
        ("priority: 2", "models: [gone"),
        ("priority: 2", "revoked-keys: [gone]"),
        ("]\n", "]#, gone]\n"),
        ("keys:", '"keys":'),
        ("# Ann", "# André, not gone"),
        ("# Ann", "\n      // - gone"),
        ("# Ann", "\n      - gone-2\n      - not-gone"),
    ],
)
def test_whatever_else_is_wrong_only_the_listed_keys_are_held(old, new, encoding):
    held = find_held_in_teams_file(TEAMS.replace(' "gone",', "").replace(old, new).encode(encoding))
    keys = {key for key in ("kept", "gone", "hashed", "lab-1") if digest_of(key.encode()) in held}
    assert keys == {"kept", "hashed", "lab-1"}


def test_a_typo_in_a_file_written_as_json_keeps_its_keys():
    teams = {"teams": [{"name": "a", "keys": ["one", "two"], "revoked": ["gone"]}]}
    held = find_held_in_teams_file(json.dumps(teams, separators=(",", ":")).encode())
    assert [digest_of(key) in held for key in (b"one", b"two", b"gone")] == [True, True, False]
