"""Functionary's prompts, byte for byte. Its older checkpoints' templates leave the tools out.

The fixed texts are those that the models were trained on, from MeetKai's Functionary (MIT).
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from beamsplit.conversation import Conversation, Message, Tool, ToolCall
from beamsplit.generation import MediaKind
from beamsplit.prompts.grammar.schemas import inline_refs
from beamsplit.prompts.tools.dialects import CODE_TOOL, Dialect
from beamsplit.prompts.tools.typescript import write_namespace
from beamsplit.prompts.turns import join_parts

CHAT = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. The assistant calls functions "
    "with appropriate input when necessary"
)
PYTHON = (
    "When you send a message containing Python code to python, it will be executed in a stateful "
    "Jupyter notebook environment. python will respond with the output of the execution or time "
    "out after 60.0 seconds. The drive at '/mnt/data' can be used to save and persist user files."
)
V3_HEAD = """\
You are capable of executing available function(s) if required.
Only execute function(s) when absolutely necessary.
Ask for the required input to:recipient==all
Use JSON for function arguments.
Respond in this format:
>>>${recipient}
${content}
Available functions:
"""
V31_RULES = """
Think very carefully before calling functions.
If a you choose to call a function ONLY reply in the following format:
<{start_tag}={function_name}>{parameters}{end_tag}
where

start_tag => `<function`
parameters => a JSON dict with the function argument name as key and function argument value as \
value.
end_tag => `</function>`

Here is an example,
<function=example_function_name>{"example_name": "example_value"}</function>

Reminder:
- If looking for real time information use relevant functions before falling back to brave_search
- Function calls MUST follow the specified format, start with <function= and end with </function>
- Required parameters MUST be specified
- Only call one function at a time
- Put the entire function call reply on one line

"""


def render(
    conversation: Conversation, dialect: Dialect, placeholders: Mapping[MediaKind, str]
) -> str:
    """Renders a conversation that has been shielded. The result has no BOS."""
    system = [Message("system", (text,)) for text in _write_system_texts(conversation, dialect)]
    write = _write_v2_turn if dialect.name == "functionary-v2" else _write_llama_turn
    turns = []
    for message in [*system, *conversation.messages]:
        text = "".join(
            p if isinstance(p, str) else placeholders[cast(MediaKind, p.kind)]
            for p in join_parts(message.parts)
        )
        if message.role != "assistant":
            turns.append(write(message, text, dialect))
        elif text or message.calls:
            turns.append(write(message, _write_reply(text, message.calls, dialect), dialect))
    header = "" if write is _write_v2_turn else _write_header("assistant")
    return "".join(turns) + header + dialect.opened


def list_tools(dialect: Dialect, tool: Tool) -> str:
    """Writes the text that declares one tool."""
    return _write_system_texts(Conversation((), (tool,)), dialect)[0]


def _write_system_texts(conversation: Conversation, dialect: Dialect) -> list[str]:
    tools = [_inline(tool) for tool in conversation.tools]
    code = conversation.code_interpreter
    if dialect.name == "functionary-v3.1":
        return [_write_v31_system(tools, code)]
    if dialect.name == "functionary-v3":
        return [V3_HEAD + write_namespace(tools), *([PYTHON] if code else [])]
    return [write_namespace(tools), PYTHON if code else CHAT]


def _inline(tool: Tool) -> Tool:
    return replace(tool, parameters=tool.parameters and inline_refs(tool.parameters, tool.param))


def _write_v31_system(tools: list[Tool], code: bool) -> str:
    head = "Environment: ipython\n\n" if code else "\n"
    head += "Cutting Knowledge Date: December 2023\n\n"
    if not tools:
        return head
    entries = "".join(
        f"Use the function '{tool.name}' to '{tool.description}'\n"
        f"{json.dumps(tool.definition, ensure_ascii=False)}\n\n"
        for tool in tools
    )
    return f"{head}\nYou have access to the following functions:\n\n{entries}{V31_RULES}"


def _write_reply(text: str, calls: tuple[ToolCall, ...], dialect: Dialect) -> str:
    """Writes an earlier reply, as the model would have written it."""
    if dialect.text_recipient and text:
        return dialect.form.write([ToolCall(None, dialect.text_recipient, text), *calls])
    if dialect.code_marker:
        marker, write = dialect.code_marker, dialect.form.write
        return text + "".join(
            marker + call.arguments if call.name == CODE_TOOL else write([call]) for call in calls
        )
    return text + dialect.form.write(calls)


def _write_v2_turn(message: Message, text: str, dialect: Dialect) -> str:
    if message.role == "assistant":
        return f"{text}<|stop|>\n"
    sender = message.name if message.role == "tool" else message.role
    return f"<|from|>{sender}\n<|recipient|>{dialect.text_header}{text}\n"


def _write_llama_turn(message: Message, text: str, dialect: Dialect) -> str:
    is_v31 = dialect.name == "functionary-v3.1"
    if message.role == "tool" and dialect.name == "functionary-v2.5":
        text = f"name={message.name}\n{text}"
    role = "ipython" if is_v31 and message.role == "tool" else message.role
    return _write_header(role) + text + ("<|eom_id|>" if is_v31 and message.calls else "<|eot_id|>")


def _write_header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"
