"""The ways to ask for a reply's format: OpenAI's, vLLM's old and new ones, and SGLang's."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints
from pydantic_core import from_json

from beamsplit.api.openai.tools import JsonSchemaSpec
from beamsplit.api.openai.unsupported import NO_TAGS, OWN_SPACING
from beamsplit.api.openai.wire import Unsupported, Wire, refuse
from beamsplit.conversation import OutputFormat
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.grammar.constraints import MAX_REGEX_CHARACTERS

Schema = dict[str, Any] | Annotated[str, StringConstraints(max_length=schemas.MAX_BYTES)]
Choices = Annotated[list[str], Field(min_length=1, max_length=4096)]
REGEX_ESCAPES = {ord(character): f"\\{character}" for character in r"\.+*?()|[]{}^$"}


class ResponseFormat(Wire):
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


class StructuredOutputs(Wire):
    """vLLM's. Exactly one constraint must be set."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = Field(default=False, description="Always in effect.")
    whitespace_pattern: Annotated[Unsupported, refuse(OWN_SPACING)] = None
    structural_tag: Annotated[Unsupported, refuse(NO_TAGS)] = None

    def outputs(self) -> Iterator[OutputFormat]:
        if self.json_ is not None:
            output = _schema(self.json_, "structured_outputs.json")
            yield _closed(output) if self.disable_additional_properties else output
        if self.json_object:
            yield JsonSchemaSpec().output("structured_outputs.json_object")
        if self.regex is not None:
            yield _regex(self.regex, "structured_outputs.regex")
        if self.choice is not None:
            yield _choice(self.choice, "structured_outputs.choice")
        if self.grammar is not None:
            yield _grammar(self.grammar, "structured_outputs.grammar")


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


def _schema(value: Any, param: str) -> OutputFormat:
    """It is strict, because vLLM and SGLang enforce such a schema in full and in its own order."""
    try:
        schema = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"{param} is not JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f"{param} must be a JSON schema, which is an object.", param)
    return OutputFormat(schema, strict=True, param=param)


def _closed(output: OutputFormat) -> OutputFormat:
    """Objects take only the keys that they list, unless their schemas say otherwise."""
    schemas.check_size(output.schema, output.param)
    schema = deepcopy(output.schema)
    for node in schemas.subschemas(schema):
        if "properties" in node or "patternProperties" in node:
            node.setdefault("additionalProperties", False)
    return replace(output, schema=schema)


def _regex(value: Any, param: str) -> OutputFormat:
    return OutputFormat(regex=value, param=param)


def _choice(value: Any, param: str) -> OutputFormat:
    if (count := sum(map(len, value))) > MAX_REGEX_CHARACTERS:
        limit = f"the limit is {MAX_REGEX_CHARACTERS:,}"
        raise InvalidRequest(f"{param} has {count:,} characters in all; {limit}.", param)
    return _regex("|".join(text.translate(REGEX_ESCAPES) for text in value), param)


def _grammar(value: Any, param: str) -> OutputFormat:
    return OutputFormat(grammar=value, param=param)


SINGLE_FIELDS = {
    "regex": _regex,
    "json_schema": _schema,
    "ebnf": _grammar,
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choice,
    "guided_grammar": _grammar,
}
