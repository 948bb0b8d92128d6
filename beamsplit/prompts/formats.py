"""Shows the model the keys that its answer must have, unless the messages already name them.

A grammar would otherwise make it write keys that it has never seen. The rest of the schema is left
out, because a small model that reads an enum tends to answer with its first value.
"""

import json
import re
from dataclasses import replace

from beamsplit.conversation import Conversation, Message
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.grammar.rewriting.references import Schema
from beamsplit.prompts.tools.flattening import as_list

WORD = re.compile(r"\w+")
KEYS_NOTE = "Answer in JSON with these keys: {}"


def show_keys(conversation: Conversation) -> Conversation:
    """Adds the keys to the last user message, so that the prompt's cached start is unchanged."""
    output, messages = conversation.output, list(conversation.messages)
    if not (output and output.schema):
        return conversation
    schemas.check_and_dump(output.schema, output.param)  # It refuses one that is too large to walk.
    keys = _list_keys(output.schema)
    texts = (part for message in messages for part in message.parts if isinstance(part, str))
    if not keys or set(WORD.findall(" ".join(keys))) <= set(WORD.findall(" ".join(texts))):
        return conversation
    note = KEYS_NOTE.format(json.dumps(keys, ensure_ascii=False))
    if users := [at for at, message in enumerate(messages) if message.role == "user"]:
        last = messages[users[-1]]
        messages[users[-1]] = replace(last, parts=(*last.parts, f"\n{note}"))
    else:
        messages.insert(0, Message("system", (note,)))
    return replace(conversation, messages=tuple(messages))


def _list_keys(schema: Schema) -> list[str]:
    keys: list[str] = []
    for node in schemas.list_subschemas(schema):
        keys += node["properties"] if isinstance(node.get("properties"), dict) else ()
        keys += map(str, as_list(node.get("required")))
    return list(dict.fromkeys(keys))
