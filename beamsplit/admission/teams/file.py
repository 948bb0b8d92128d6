"""The teams file. docs/teams.md describes it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator
from pydantic_core import ErrorDetails, PydanticUseDefault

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
# The length of a key's location: teams, the team's index, keys, and the key's index.
DEEPEST = 4

Location = tuple[int | str, ...]
Item = Annotated[str, Field(min_length=1)]


class Team(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(pattern=r"^\w([\w. -]*[\w.-])?$", max_length=64)]
    models: tuple[str, ...] | None = None
    """None is every model."""
    max_concurrent: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    priority: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    tier: Tier = "default"


class ListedTeam(Team, extra="forbid"):
    """A team as the file lists it."""

    keys: tuple[Item, ...]
    # It may be left out, but not empty: commenting out a team's last model must not give it all.
    models: tuple[Item, ...] = ()

    @field_validator("priority", "tier", mode="before")
    @classmethod
    def _default_if_empty(cls, value: object) -> object:
        if value is None:
            raise PydanticUseDefault
        return value


class TeamsFile(BaseModel, extra="forbid"):
    teams: list[ListedTeam]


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
    nodes: dict[Location, yaml.Node] = {(): root}
    try:
        listed = TeamsFile.model_validate(_read_value(root, (), nodes)).teams
    except ValidationError as error:
        # A misspelt field is reported as missing too, which would hide the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise _Fault(nodes.get(fault["loc"]) or nodes[fault["loc"][:-1]], _explain(fault)) from None
    roster = Roster({}, {})
    first_lines: dict[bytes, int] = {}
    for index, team in enumerate(listed):
        if team.name in roster.teams:
            problem = f"there are two teams called {team.name!r}; rename one"
            raise _Fault(nodes["teams", index], problem)
        roster.teams[team.name] = Team(**team.model_dump(exclude={"keys"}, exclude_unset=True))
        for position in range(len(team.keys)):
            digest = _digest(key := nodes["teams", index, "keys", position])
            first = first_lines.setdefault(digest, key.start_mark.line + 1)
            if (holder := roster.members.setdefault(digest, team.name)) != team.name:
                raise _Fault(key, f"team {holder!r} has this key too, on line {first}; remove one")
    return roster


def _read_value(node: yaml.Node, at: Location, nodes: dict[Location, yaml.Node]) -> object:
    """Gives a node as dicts, lists, text and None. It notes in `nodes` where each part starts."""
    nodes.setdefault(at, node)
    if node.tag == YAML_TAG + "null":
        return [] if at[2:] == ("keys",) else None
    if at[2:] in (("keys",), ("models",)) and not isinstance(node, yaml.SequenceNode):
        return [_read_value(node, (*at, 0), nodes)]  # One value may stand for a list of one.
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.startswith(YAML_TAG):
            raise _Fault(node, "a YAML tag means nothing here; quote a value that starts with '!'")
        is_folded = node.start_mark.line != node.end_mark.line and len(node.value.split()) > 1
        if is_folded and len(at) > 2 and at[2] != "keys":
            # YAML joins indented lines to the value above. Messages quote it, and they may be keys.
            raise _Fault(node, "this value runs into the next line; is 'keys:' or a quote missing?")
        return node.value
    if len(at) == DEEPEST:
        return node  # It will be refused, and an alias could make it endless.
    if isinstance(node, yaml.SequenceNode):
        return [_read_value(item, (*at, index), nodes) for index, item in enumerate(node.value)]
    names = [key.value for key, _ in node.value]
    for position, (key, _) in enumerate(node.value):
        if key.value in ("teams", *FIELDS) and key.value in names[:position]:
            raise _Fault(key, f"{key.value} is given twice; remove one, or start a team with '- '")
    # This applies `<<: *defaults`, with the mapping's own fields last.
    yaml.constructor.SafeConstructor().flatten_mapping(cast(yaml.MappingNode, node))
    nodes |= {(*at, str(key.value)): key for key, _ in node.value}
    fields = {str(key.value): value for key, value in node.value}
    return {name: _read_value(value, (*at, name), nodes) for name, value in fields.items()}


def _explain(fault: ErrorDetails) -> str:
    """Words one of pydantic's faults. It quotes nothing that could be a key."""
    value = fault["input"]
    match fault["type"], fault["loc"]:
        case "extra_forbidden", (*team, name):
            # It is not quoted, because it may be a key that was indented wrongly.
            return f"unknown field; {suggest(str(name), FIELDS if team else ['teams'])}"
        case kind, ("teams",) if kind == "missing" or value is None:
            return "it lists no teams; if that is meant, write 'teams: []'"
        case _, ("teams",):
            return "teams must be a list, with '- name: …' for each team"
        case kind, (_, _, "name") if kind == "missing" or value is None:
            return "a team has no name"
        case "missing", (_, _, "keys"):
            return f"team {value['name']!r} has no keys; for none, write 'keys: []'"
        case _, (_, _, "models"):
            return "models is empty; write [] for none, or leave it out for all"
        case _, (_, _, name) if isinstance(value, str):
            rule = "Use up to 64 letters, digits, spaces, '.', '_' and '-'"
            return f"{name}: {rule if name == 'name' else fault['msg']}; got {quote(value)}"
        case _, (_, _, name):
            return f"{name} must be one value, not a list or a mapping"
        case _, (_, _, name, _) if not value:
            return f"{name} has an empty item; quote one that starts with a symbol"
        case _, (_, _, name, _):
            return f"each of {name} must be one value, not a list or a mapping"
    return f"expected '{'name' if fault['loc'] else 'teams'}: …' here"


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
