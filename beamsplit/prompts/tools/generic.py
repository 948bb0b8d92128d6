"""Tools for a model whose template cannot show them: they go into ordinary turns."""

import json
from dataclasses import replace
from itertools import groupby

from beamsplit.conversation import Conversation, Message, Tool, ToolCall
from beamsplit.prompts.tools.dialects import Dialect
from beamsplit.prompts.turns import Added, combine

INSTRUCTIONS = """\
You can call functions to carry out the user's request. These are the tools that you have:
<tools>{tools}</tools>

To call one, reply in exactly this format, with the right name and arguments and no other text:
{example}
{rule}"""
OPTIONAL = "If no tool is needed, or you already have its result, answer in plain words instead."
FORCED = "You must make a call now."
ANSWER_NOW = "Now tell me the answer in plain words."
ANSWER_OR_CALL = "Use this result to answer me in plain words, unless you need a different call."
EXAMPLE = ToolCall(None, "function_name", '{"argument1": "value1", "argument2": "value2"}')


def write_calls_as_text(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Writes earlier calls into the assistant's text, and their results into user turns."""
    messages: list[Message] = []
    unused = {tool.name for tool in conversation.tools}
    for role, group in groupby(conversation.messages, lambda message: message.role):
        if role == "tool":
            results = list(group)
            unused -= {result.name for result in results}
            # Any mention of calling makes a small model repeat the call that it has just made.
            nudge = Message("user", (ANSWER_OR_CALL if unused else ANSWER_NOW,))
            messages.append(combine([*map(_write_result, results), nudge], "user", gap="\n"))
        else:
            messages += (_write_calls(message, dialect) for message in group)
    return replace(conversation, messages=tuple(messages))


def add_instructions(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Describes the tools, and how to call them, in the system message."""
    messages = list(conversation.messages)
    if conversation.tools:
        system = [messages.pop(0)] if messages[0].role == "system" else []
        instructions = Message("system", (_write_instructions(conversation, dialect),))
        messages.insert(0, combine([*system, instructions], "system"))
    return replace(conversation, messages=tuple(messages), tools=())


def list_tools(*tools: Tool) -> str:
    return json.dumps([tool.listing for tool in tools], ensure_ascii=False)


def _write_instructions(conversation: Conversation, dialect: Dialect) -> str:
    return INSTRUCTIONS.format(
        tools=list_tools(*conversation.tools),
        example=dialect.form.write([EXAMPLE]),
        rule=FORCED if conversation.tool_choice == "required" else OPTIONAL,
    )


def _write_calls(message: Message, dialect: Dialect) -> Message:
    if not message.calls:
        return message
    calls = [replace(call, arguments=call.arguments or "{}") for call in message.calls]
    text = ("\n" if any(message.parts) else "") + dialect.form.write(calls)
    return replace(message, parts=(*message.parts, Added(text)), calls=())


def _write_result(message: Message) -> Message:
    parts = (Added("<tool_response>\n"), *message.parts, Added("\n</tool_response>"))
    return Message("user", parts, param=message.param)
