"""The ways to ask for a reply's format: OpenAI's, vLLM's old and new ones, and SGLang's."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints
from pydantic_core import from_json

from beamsplit.api.openai.fields.tools import JsonSchemaSpec
from beamsplit.api.openai.fields.unsupported import NO_TAGS, OWN_SPACING
from beamsplit.api.openai.wire import Options, Unsupported, Wire, refuse
from beamsplit.conversation import OutputFormat
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.grammar.constraints import MAX_REGEX_CHARACTERS

Schema = dict[str, Any] | Annotated[str, StringConstraints(max_length=schemas.MAX_BYTES)]
Choices = Annotated[list[str], Field(min_length=1, max_length=4096)]
REGEX_ESCAPES = {ord(character): f"\\{character}" for character in r"\.+*?()|[]{}^$"}


class ResponseFormat(Options):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaSpec | None = None
    schema_: dict[str, Any] | None = Field(
        default=None, alias="schema", description="As `json_schema.schema`."
    )
    strict: bool = False

    def output(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        param = "response_format.json_schema"
        if self.schema_ is not None:
            if self.json_schema:
                raise InvalidRequest(f"Send {param} or response_format.schema, not both.", param)
            return OutputFormat(self.schema_, strict=self.strict, param="response_format.schema")
        if self.json_schema:
            return self.json_schema.output(param)
        if self.type == "json_schema":
            raise InvalidRequest(f"{param} is required with that type.", param)
        return JsonSchemaSpec().output("response_format")


class StructuredOutputs(Options):
    """vLLM's. Exactly one constraint must be set."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = Field(default=False, description="Always in effect.")
    whitespace_pattern: Unsupported = None
    structural_tag: Annotated[Unsupported, refuse(NO_TAGS)] = None

    def outputs(self) -> Iterator[OutputFormat]:
        if self.whitespace_pattern and (self.json_ is not None or self.json_object):
            field = "structured_outputs.whitespace_pattern"
            raise InvalidRequest(f"{field} is not supported: {OWN_SPACING}.", field)
        if self.json_ is not None:
            output = _read_schema(self.json_, "structured_outputs.json")
            yield _close(output) if self.disable_additional_properties else output
        if self.json_object:
            yield JsonSchemaSpec().output("structured_outputs.json_object")
        if self.regex is not None:
            yield _read_regex(self.regex, "structured_outputs.regex")
        if self.choice is not None:
            yield _read_choice(self.choice, "structured_outputs.choice")
        if self.grammar is not None:
            yield _read_grammar(self.grammar, "structured_outputs.grammar")


class FormatFields(Wire):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    regex: str | None = Field(default=None, description="A pattern for the whole reply.")
    json_schema: Schema | None = Field(default=None, description="As `structured_outputs.json`.")
    ebnf: str | None = Field(default=None, description="As `structured_outputs.grammar`.")
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def output(self) -> OutputFormat | None:
        stated = [
            read(value, name)
            for name, read in SINGLE_FIELDS.items()
            if (value := getattr(self, name)) is not None
        ]
        if self.structured_outputs:
            if not (structured := list(self.structured_outputs.outputs())):
                message = "structured_outputs needs json, json_object, regex, choice or grammar."
                raise InvalidRequest(message, "structured_outputs")
            stated += structured
        if self.response_format and (output := self.response_format.output()):
            stated.append(output)
        if len(stated) > 1:
            first, second = stated[0].param, stated[1].param
            raise InvalidRequest(f"Send {first} or {second}, not both.", first)
        return stated[0] if stated else None


def _read_schema(value: Any, param: str) -> OutputFormat:
    """Reads a JSON schema as a strict format.

    vLLM and SGLang enforce such a schema in full and in its own order."""
    try:
        schema = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"{param} is not JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f"{param} must be a JSON schema, which is an object.", param)
    return OutputFormat(schema, strict=True, param=param)


def _close(output: OutputFormat) -> OutputFormat:
    """Objects take only the keys that they list, unless their schemas say otherwise."""
    schemas.check_size(output.schema, output.param)
    schema = deepcopy(output.schema)
    for node in schemas.list_subschemas(schema):
        if "properties" in node or "patternProperties" in node:
            node.setdefault("additionalProperties", False)
    return replace(output, schema=schema)


def _read_regex(value: Any, param: str) -> OutputFormat:
    return OutputFormat(regex=value, param=param)


def _read_choice(value: Any, param: str) -> OutputFormat:
    if (count := sum(map(len, value))) > MAX_REGEX_CHARACTERS:
        limit = f"the limit is {MAX_REGEX_CHARACTERS:,}"
        raise InvalidRequest(f"{param} has {count:,} characters in all; {limit}.", param)
    return _read_regex("|".join(text.translate(REGEX_ESCAPES) for text in value), param)


def _read_grammar(value: Any, param: str) -> OutputFormat:
    return OutputFormat(grammar=value, param=param)


SINGLE_FIELDS = {
    "regex": _read_regex,
    "json_schema": _read_schema,
    "ebnf": _read_grammar,
    "guided_json": _read_schema,
    "guided_regex": _read_regex,
    "guided_choice": _read_choice,
    "guided_grammar": _read_grammar,
}
