"""The teams file. docs/teams.md describes it."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from beamsplit.errors import ConfigError, quote
from beamsplit.generation import Tier
from beamsplit.settings import suggest

TEAMS_FILE = "ingress.teams_file"
FIELDS = ["name", "keys", "models", "max_concurrent", "tokens_per_minute", "priority", "tier"]
HASH_PREFIX = "sha256:"
# Other hashes are refused, or each would pass for a plain key that nobody holds.
OTHER_HASH = re.compile(r"(sha|md|blake)[\w-]*:|\$\w+\$", re.IGNORECASE)
PLAIN_KEY = re.compile(r"[!-+\--~]+")
PLACEHOLDER = re.compile(r"\$\{.*\}|\$[A-Z_]+|\{\{.*\}\}")
YAML_TAG = "tag:yaml.org,2002:"


class Team(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(pattern=r"^\w([\w. -]*[\w.-])?$", max_length=64)]
    models: tuple[str, ...] | None = None
    """None is every model."""
    max_concurrent: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    priority: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    tier: Tier = "default"


@dataclass(frozen=True)
class Roster:
    teams: dict[str, Team]
    members: dict[bytes, str]
    """The name of each key's team, by the key's digest."""


class _Fault(Exception):
    def __init__(self, node: yaml.Node | None, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1 if node else 1}: {problem}")


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read_teams(path: Path) -> Roster:
    return parse_teams(read_bytes(path, TEAMS_FILE), path)


def read_bytes(path: Path, setting: str) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"{setting}: cannot read {path}: {error.strerror}") from None


def parse_teams(data: bytes, path: Path) -> Roster:
    """Parses the teams file.

    It reads YAML's nodes, not its values, so that the key 0123 stays text and each fault has a
    line. No message quotes a key."""
    try:
        return _read_roster(yaml.compose(data, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        problem = _describe_syntax_problem(error)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = f"line {line}: {error.reason}; save the file as plain UTF-8 text"
    except _Fault as fault:
        problem = str(fault)
    raise ConfigError(f"{TEAMS_FILE}: {path}, {problem}")


def _describe_syntax_problem(error: yaml.MarkedYAMLError) -> str:
    problem = re.sub(r"(alias|anchor|handle) '.*'", r"\1", str(error.problem))
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if error.context_mark and (start := error.context_mark.line + 1) != line:
        problem += f", in what starts on line {start}"
    return f"line {line}: {problem}; use plain spaces, and quote a key that starts with a symbol"


def _read_roster(root: yaml.Node | None) -> Roster:
    if root is None:
        raise _Fault(None, "it is empty; for no teams, write 'teams: []'")
    if (listed := _read_fields(root, ["teams"]).get("teams")) is None or _is_empty(listed):
        raise _Fault(root, "it lists no teams; if that is meant, write 'teams: []'")
    if not isinstance(listed, yaml.SequenceNode):
        raise _Fault(listed, "teams must be a list, with '- name: …' for each team")
    roster = Roster({}, {})
    first_lines: dict[bytes, int] = {}
    for node in listed.value:
        fields = _read_fields(node, FIELDS)
        if (team := _read_team(node, fields)).name in roster.teams:
            raise _Fault(node, f"there are two teams called {team.name!r}; rename one")
        roster.teams[team.name] = team
        if "keys" not in fields:
            raise _Fault(node, f"team {team.name!r} has no keys; for none, write 'keys: []'")
        for key in _read_items(fields["keys"], "keys"):
            digest = _digest(key)
            first = first_lines.setdefault(digest, key.start_mark.line + 1)
            if (holder := roster.members.setdefault(digest, team.name)) != team.name:
                raise _Fault(key, f"team {holder!r} has this key too, on line {first}; remove one")
    return roster


def _read_team(node: yaml.Node, fields: dict[str, yaml.Node]) -> Team:
    values: dict[str, object] = {
        name: _read_text(value, name)
        for name, value in fields.items()
        if name not in ("keys", "models") and not _is_empty(value)
    }
    if (models := fields.get("models")) is not None:
        # Commenting out a team's last model must not give it all of them.
        if _is_empty(models):
            raise _Fault(models, "models is empty; write [] for none, or leave it out for all")
        values["models"] = [item.value for item in _read_items(models, "models")]
    try:
        return Team.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        if (name := str(fault["loc"][0])) not in values:
            raise _Fault(node, f"a team has no {name}") from None
        rule = "Use up to 64 letters, digits, spaces, '.', '_' and '-'"
        problem = f"{name}: {rule if name == 'name' else fault['msg']}"
        raise _Fault(fields[name], f"{problem}; got {quote(fault['input'])}") from None


def _read_fields(node: yaml.Node, known: list[str]) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, f"expected '{known[0]}: …' here")
    own = [key for key, _ in node.value if key.tag != YAML_TAG + "merge"]
    for position, key in enumerate(own):
        if (name := _read_text(key, "a field's name")) not in known:
            # It is not quoted, because it may be a key that was indented wrongly.
            raise _Fault(key, f"unknown field; {suggest(name, known)}")
        if any(earlier.value == name for earlier in own[:position]):
            raise _Fault(key, f"{name} is given twice; remove one, or start a team with '- '")
    # This applies `<<: *defaults`, with the mapping's own fields last.
    yaml.constructor.SafeConstructor().flatten_mapping(node)
    return {key.value: value for key, value in node.value if key.value in known}


def _read_items(node: yaml.Node, name: str) -> Iterator[yaml.Node]:
    """Yields a list's items. One value may stand for a list of one."""
    if _is_empty(node):
        return
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if not _read_text(item, f"each of {name}"):
            raise _Fault(item, f"{name} has an empty item; quote one that starts with a symbol")
        yield item


def _read_text(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Fault(node, f"{name} must be one value, not a list or a mapping")
    if not node.tag.startswith(YAML_TAG):
        raise _Fault(node, "a YAML tag means nothing here; quote a value that starts with '!'")
    return str(node.value)


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == YAML_TAG + "null"


def _digest(node: yaml.Node) -> bytes:
    key = node.value.strip()
    if key.lower().startswith(HASH_PREFIX):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := key[len(HASH_PREFIX) :]):
            raise _Fault(node, f"{HASH_PREFIX} must be followed by 64 hexadecimal digits alone")
        if (digest := bytes.fromhex(digits)) == digest_of(b""):
            raise _Fault(node, "this is the hash of an empty key; make it again")
        return digest
    if OTHER_HASH.match(key):
        raise _Fault(node, f"a hashed key must be written as {HASH_PREFIX} and 64 digits")
    if PLACEHOLDER.fullmatch(key):
        raise _Fault(node, "variables are not expanded here; write the key, or its hash")
    if not PLAIN_KEY.fullmatch(key):
        problem = "a key must be ASCII, with no space or comma; write several as [one, two]"
        raise _Fault(node, problem)
    return digest_of(key.encode())
