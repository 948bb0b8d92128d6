"""Seeded request bodies for the simulated GPU's workloads."""

import random
from typing import Any

import orjson

from benchmarks.load import Json
from benchmarks.workloads import WORDS, chat

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = 20
TOOLS_TOKENS = 2000


def prose(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def question(chance: random.Random, words: int = 12) -> Json:
    return user(f"{chance.randrange(10**6):06}. Write about {prose(chance, words)}")


def chats(chance: random.Random, model: str, count: int, tokens: int, **fields: Any) -> list[bytes]:
    return [chat(model, [question(chance)], tokens, **fields) for _ in range(count)]


def agent_turns(chance: random.Random, model: str, prefix_tokens: int, turns: int) -> list[bytes]:
    """One session: long instructions and twenty tools, and one more call and result each turn."""
    functions = [
        {"name": f"tool_{n}", "description": prose(chance, 20), "parameters": PATH}
        for n in range(TOOLS)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    instructions = {"role": "system", "content": prose(chance, prefix_tokens - TOOLS_TOKENS)}
    messages, bodies = [instructions, question(chance)], []
    for turn in range(turns):
        bodies.append(chat(model, messages, 4, tools=tools))
        function = {"name": f"tool_{turn % TOOLS}", "arguments": f'{{"path": "file_{turn}.py"}}'}
        call = {"id": f"call{turn:05}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": prose(chance, 20), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": prose(chance, 150)},
        ]
    return bodies


def respond(model: str, messages: list[Json], tokens: int) -> bytes:
    fields = {"max_output_tokens": tokens, "temperature": 0, "stream": True, "store": False}
    return orjson.dumps({"model": model, "input": messages, **fields})


def message(model: str, messages: list[Json], tokens: int) -> bytes:
    fields = {"max_tokens": tokens, "temperature": 0, "stream": True}
    return orjson.dumps({"model": model, "messages": messages, **fields})
