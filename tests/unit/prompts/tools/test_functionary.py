import pytest

from beamsplit.conversation import Tool, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts.tools.functionary import CHAT, PYTHON, V3_HEAD, V31_RULES
from beamsplit.prompts.tools.typescript import write_namespace
from tests.tiny import tiny_checkpoint
from tests.unit.prompts.models import (
    DIALECTS,
    PING,
    SEP,
    Model,
    assistant,
    model,
    result,
    system,
    user,
)

BOOK = {
    "type": "object",
    "required": ["city", "guest"],
    "properties": {
        "city": {"type": "string", "description": "City name"},
        "seats": {"type": "integer", "default": 2, "minimum": 1, "maximum": 8},
        "area": {"type": "string", "enum": ["in", "out"], "default": "in"},
        "day": {"type": ["string", "null"], "format": "date", "examples": ["2030-01-02"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "diet": {"type": "array", "items": {"type": "string", "enum": ["veg", "halal"]}},
        "guest": {
            "type": "object",
            "description": "Who books",
            "required": ["name"],
            "properties": {
                "name": {"type": "string"},
                "vip": {"type": "boolean", "nullable": True},
            },
        },
        "dishes": {
            "type": "array",
            "items": {"type": "object", "properties": {"id": {"type": "integer"}}},
        },
    },
}
BOOK_AND_PING = """\
// Supported function definitions that should be called when necessary.
namespace functions {

// Book a table
type book = (_: {
// City name.
city: string,
// Default=2. Maximum=8 Minimum=1
seats?: number,
// Default="in".
area?: "in" | "out",
// Format=date
// Example day:
// 2030-01-02
day?: string | null,
tags?: string[],
diet?: ("veg" | "halal")[],
// Who books.
guest: {
    name: string,
    vip?: boolean | null,
},
dishes?: {
    id?: number,
}[],
}) => any;

// Check the line
type ping = () => any;

} // namespace functions"""
SCHEMA = write_namespace([PING])
HISTORY = (
    system("Be brief."),
    user("Hi"),
    assistant("Checking.", calls=[ToolCall("a", "ping", "{ }"), ToolCall("b", "python", "6*7")]),
    result("42", call_id="b"),
    result("pong", call_id="a"),
    assistant(),
)
ASSISTANT = "<|start_header_id|>assistant<|end_header_id|>\n\n"


def turn(role, text, end="<|eot_id|>"):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}{end}"


def text_of(dialect):
    return model(dialect).build(*HISTORY, tools=(PING,), code_interpreter=True).text


def declared(schema):
    text = model("functionary-v3").build(tools=(Tool("f", parameters=schema),)).text
    return text.partition("type f = (_: {\n")[2].partition("\n}) => any;")[0]


def test_tools_are_declared_as_upstream_declares_them():
    assert write_namespace([Tool("book", "Book a table", BOOK), PING]) == BOOK_AND_PING


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ({"type": "array"}, "a?: [],"),
        (
            {"type": "array", "items": {"type": "array", "items": {"type": "float"}}},
            "a?: number[][],",
        ),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "a?: integer | string,"),
        ({"anyOf": [{"type": "integer"}]}, "a?: number,"),
        ({"type": "integer", "minimum": 0}, "a?: number,"),
        ({"type": "integer", "multipleOf": 5}, '// (JSON Schema: {"multipleOf": 5}).\na?: number,'),
        ({"type": "boolean", "default": True}, "// Default=True.\na?: boolean,"),
        (
            {"type": 3, "enum": 4, "items": 5, "description": None},
            '// (JSON Schema: {"items": 5}).\na?: 3,',
        ),
    ],
)
def test_each_kind_of_parameter_is_declared(member, expected):
    assert declared({"properties": {"a": member}}) == expected


def test_references_are_written_out_until_they_recur():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    schema = {"$ref": "#/$defs/Node", "$defs": {"Node": node}}
    assert declared(schema) == '// (JSON Schema: {"$ref": "#/$defs/Node"}).\nnext?: {\n},'


def test_references_that_multiply_are_refused():
    defs = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 9} for n in range(12)}
    tool = Tool("f", parameters={"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": defs})
    with pytest.raises(InvalidRequest, match="written out"):
        model("functionary-v3.1").build(tools=(tool,))


def test_the_v2_prompt():
    assert text_of("functionary-v2") == (
        f"<|from|>system\n<|recipient|>all\n<|content|>{SCHEMA}\n"
        f"<|from|>system\n<|recipient|>all\n<|content|>{PYTHON}\n"
        "<|from|>system\n<|recipient|>all\n<|content|>Be brief.\n"
        "<|from|>user\n<|recipient|>all\n<|content|>Hi\n"
        "<|from|>assistant\n<|recipient|>all\n<|content|>Checking.\n"
        "<|from|>assistant\n<|recipient|>ping\n<|content|>{ }\n"
        "<|from|>assistant\n<|recipient|>python\n<|content|>6*7<|stop|>\n"
        "<|from|>ping\n<|recipient|>all\n<|content|>pong\n"
        "<|from|>python\n<|recipient|>all\n<|content|>42\n"
        "<|from|>assistant\n<|recipient|>"
    )


def test_the_v25_prompt():
    assert text_of("functionary-v2.5") == (
        turn("system", SCHEMA)
        + turn("system", PYTHON)
        + turn("system", "Be brief.")
        + turn("user", "Hi")
        + turn("assistant", f"Checking.{SEP}ping\n{{ }}{SEP}python\n6*7")
        + turn("tool", "name=ping\npong")
        + turn("tool", "name=python\n42")
        + ASSISTANT
    )
    assert turn("system", CHAT) in model("functionary-v2.5").build().text


def test_the_v3_prompt():
    assert text_of("functionary-v3") == (
        turn("system", V3_HEAD + SCHEMA)
        + turn("system", PYTHON)
        + turn("system", "Be brief.")
        + turn("user", "Hi")
        + turn("assistant", ">>>all\nChecking.>>>ping\n{ }>>>python\n6*7")
        + turn("tool", "pong")
        + turn("tool", "42")
        + ASSISTANT
        + ">>>"
    )


def test_the_v31_prompt():
    opening = (
        "Environment: ipython\n\nCutting Knowledge Date: December 2023\n\n"
        "\nYou have access to the following functions:\n\n"
        "Use the function 'ping' to 'Check the line'\n"
        '{"name": "ping", "description": "Check the line", '
        '"parameters": {"type": "object", "properties": {}}}\n\n'
    )
    assert text_of("functionary-v3.1") == (
        turn("system", opening + V31_RULES)
        + turn("system", "Be brief.")
        + turn("user", "Hi")
        + turn("assistant", "Checking.<function=ping>{ }</function><|python_tag|>6*7", "<|eom_id|>")
        + turn("ipython", "pong")
        + turn("ipython", "42")
        + ASSISTANT
    )


@pytest.mark.parametrize(
    ("dialect", "ending"),
    [("functionary-v2", "<|recipient|>all\n<|content|>"), ("functionary-v3", ">>>all\n")],
)
def test_choosing_no_tool_hides_the_tools_and_addresses_the_user(dialect, ending):
    prompt = model(dialect).build(tools=(PING,), tool_choice="none")
    assert "ping" not in prompt.text
    assert prompt.text.endswith(ending)
    assert prompt.grammar is None


@pytest.mark.parametrize("dialect", DIALECTS[:4])
def test_there_is_one_bos(dialect):
    ids, bos = model(dialect).build().token_ids, model(dialect).tokenizer.bos_token_id
    assert (ids[0], ids.count(bos)) == (bos, 1)


def test_the_vision_variant_leaves_each_image_where_it_stood():
    llm = Model(str(tiny_checkpoint("llava-next")), tool_format="functionary-v3")
    prompt = llm.build(user("Is ", MediaPart("image", "a"), "this", " red?"))
    assert turn("user", "Is <image>this\n red?") in prompt.text


def test_names_that_a_dialect_cannot_express_are_refused():
    with pytest.raises(InvalidRequest, match="'all' is reserved"):
        model("functionary-v3").build(tools=(Tool("all"),))
    with pytest.raises(InvalidRequest, match="'python' is reserved"):
        model("functionary-v3.1").build(tools=(Tool("python"),), code_interpreter=True)
    with pytest.raises(InvalidRequest, match="needs a Functionary model"):
        model("hermes").build(code_interpreter=True)
