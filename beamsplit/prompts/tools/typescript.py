"""Tools as the TypeScript-like declarations that Functionary's models were trained to read."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from beamsplit.conversation import Tool

Schema = Mapping[str, Any]
HEAD = "// Supported function definitions that should be called when necessary.\n"
INDENT = "    "
BOUNDS = {
    "maximum": "Maximum",
    "minimum": "Minimum",
    "maxLength": "Maximum length",
    "minLength": "Minimum length",
}


def write_namespace(tools: Iterable[Tool]) -> str:
    entries = "".join(map(_write_entry, tools))
    return f"{HEAD}namespace functions {{\n\n{entries}}} // namespace functions"


def _write_entry(tool: Tool) -> str:
    schema = tool.parameters or {}
    parameter = (
        f"_: {{{_write_members(schema, 0)}\n}}" if _read_field(schema, "properties", dict) else ""
    )
    return f"// {tool.description}\ntype {tool.name} = ({parameter}) => any;\n\n"


def _write_members(schema: Schema, depth: int) -> str:
    required = {name for name in _read_field(schema, "required", list) if isinstance(name, str)}
    lines = []
    for name, member in _read_field(schema, "properties", dict).items():
        if isinstance(member, dict):
            lines += _write_comments(name, member)
            lines.append(f"{name}{'' if name in required else '?'}: {_write_type(member, depth)},")
    return "".join(f"\n{INDENT * depth}{line}" for line in lines)


def _write_type(schema: Schema, depth: int) -> str:
    name = _write_type_name(schema)
    if name == "object":
        return _write_object(schema, depth)
    if name == "array":
        return _write_array(schema, depth)
    return (_write_options(schema) or name) + (" | null" if schema.get("nullable") else "")


def _write_object(schema: Schema, depth: int) -> str:
    return f"{{{_write_members(schema, depth + 1)}\n{INDENT * depth}}}"


def _write_array(schema: Schema, depth: int) -> str:
    items = _read_field(schema, "items", dict)
    name = _write_type_name(items)
    if "type" not in items:
        return "[]"
    if name == "object":
        return f"{_write_object(items, depth)}[]"
    if name == "array":
        return f"{_write_array(items, depth + 1)}[]"
    return f"({options})[]" if (options := _write_options(items)) else f"{name}[]"


def _write_type_name(schema: Schema) -> str:
    choices = [c for c in _read_field(schema, "oneOf", list) if isinstance(c, dict) and "type" in c]
    stated = schema.get("type") or list(dict.fromkeys(str(choice["type"]) for choice in choices))
    name = " | ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    return "number" if name in ("integer", "float") else name or "any"


def _write_options(schema: Schema) -> str:
    values = _read_field(schema, "enum", list)
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _write_comments(name: str, schema: Schema) -> list[str]:
    noted = any(key in schema for key in ("description", "default", "format"))
    lines = ["//" + "".join(_write_notes(schema))] if noted or any(map(schema.get, BOUNDS)) else []
    is_nested = _write_type_name(schema) == "object" or "type" in _read_field(schema, "items", dict)
    if "examples" in schema and (lines or is_nested):
        examples = [f"Example {name}:", *_read_field(schema, "examples", list)]
        lines += ["// " + str(example).replace("'", '"') for example in examples]
    return lines


def _write_notes(schema: Schema) -> Iterator[str]:
    if "description" in schema:
        yield f" {str(schema['description']).removesuffix('.')}."
    if "default" in schema:
        quote = '"' if schema.get("type") == "string" else ""
        yield f" Default={quote}{schema['default']}{quote}."
    if "format" in schema:
        yield f" Format={schema['format']}"
    yield from (f" {label}={schema[key]}" for key, label in BOUNDS.items() if key in schema)


def _read_field(schema: Schema, key: str, kind: type) -> Any:
    """Reads a keyword's value, or an empty one if a client gave it the wrong type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()
