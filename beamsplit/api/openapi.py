"""Adds what FastAPI cannot see to the OpenAPI document: the key, groups, and requests to try."""

from typing import Any

from fastapi import FastAPI

from beamsplit.api.descriptions import FIELDS, GROUPS, find_group
from beamsplit.api.http.keys import OPEN_PATHS

RED_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAFklEQVR4nGP8z8DAwMDAxMDAwMDAAAAN"
    "HQEDasKb6QAAAABJRU5ErkJggg=="
)
CAPITAL = "What is the capital of France?"
ANSWERS = ["Rome is in Italy.", "Paris is in France."]
RANKING = {"model": "auto", "query": CAPITAL, "documents": ANSWERS}
COLOUR = "What colour is this?"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 40}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "Get a city's weather.", "parameters": CITY}
CITY_FORMAT = {"name": "city", "schema": CITY}


def _make_chat_example(content: Any, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": content}]
    return {"model": "auto", "messages": messages, "max_tokens": 48, **fields}


def _make_response_example(content: Any, **fields: Any) -> dict[str, Any]:
    items = [{"role": "user", "content": content}]
    return {"model": "auto", "input": items, "max_output_tokens": 48, **fields}


PICTURE_CHAT = _make_chat_example(
    [{"type": "image_url", "image_url": {"url": RED_SQUARE}}, {"type": "text", "text": COLOUR}]
)
PICTURE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": RED_SQUARE.partition(",")[2]},
}
EXAMPLES: dict[str, dict[str, dict[str, Any]]] = {
    "/v1/chat/completions": {
        "Text": _make_chat_example(CAPITAL),
        "Streamed": _make_chat_example(
            CAPITAL, stream=True, stream_options={"include_usage": True}
        ),
        "An image": PICTURE_CHAT,
        "A tool call": _make_chat_example(
            "What is the weather in Paris?",
            tools=[{"type": "function", "function": WEATHER}],
            tool_choice="required",
        ),
        "JSON that fits a schema": _make_chat_example(
            CAPITAL, response_format={"type": "json_schema", "json_schema": CITY_FORMAT}
        ),
    },
    "/v1/responses": {
        "Text": _make_response_example(CAPITAL, instructions="Answer in one sentence."),
        "Streamed": _make_response_example(CAPITAL, stream=True),
        "An image": _make_response_example(
            [
                {"type": "input_image", "image_url": RED_SQUARE},
                {"type": "input_text", "text": COLOUR},
            ]
        ),
        "A tool call": _make_response_example(
            "What is the weather in Paris?",
            tools=[{"type": "function", **WEATHER}],
            tool_choice="required",
        ),
        "JSON that fits a schema": _make_response_example(
            CAPITAL, text={"format": {"type": "json_schema", **CITY_FORMAT}}
        ),
    },
    "/v1/responses/input_tokens": {"Text": {"model": "auto", "input": CAPITAL}},
    "/v1/completions": {
        "Text": {"model": "auto", "prompt": "The capital of France is", "max_tokens": 8},
        "Two prompts, with logprobs": {
            "model": "auto",
            "prompt": ["One, two,", "Monday, Tuesday,"],
            "max_tokens": 2,
            "logprobs": 2,
        },
    },
    "/v1/messages": {
        "Text": _make_chat_example(CAPITAL, system="Answer in one sentence."),
        "Streamed": _make_chat_example(CAPITAL, stream=True),
        "An image": _make_chat_example([PICTURE_BLOCK, {"type": "text", "text": COLOUR}]),
        "A tool call": _make_chat_example(
            "What is the weather in Paris?",
            tools=[{"name": "get_weather", "input_schema": CITY}],
            tool_choice={"type": "any"},
        ),
    },
    "/v1/messages/count_tokens": {
        "Text": {"model": "auto", "messages": [{"role": "user", "content": CAPITAL}]}
    },
    "/v1/embeddings": {"Two texts": {"model": "auto", "input": ANSWERS, "dimensions": 8}},
    "/v1/rerank": {"Two documents": RANKING},
    "/v2/rerank": {"Only the best": {**RANKING, "top_n": 1}},
    "/detokenize": {"Three tokens": {"model": "auto", "tokens": [504, 3575, 282]}},
    "/tokenize": {"Text": _make_chat_example(CAPITAL), "An image": PICTURE_CHAT},
}
LINKS = "Try a model in the [playground](./playground), or watch them in the [console](./console)."
BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": "Needed only when the server has API keys configured.",
}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"bearer": BEARER}
        document["info"]["description"] = LINKS
        document["tags"] = [{"name": group} for group in GROUPS]
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["tags"] = [find_group(path)]
                _describe_fields(operation, document["components"]["schemas"])
                if path not in OPEN_PATHS:
                    operation["security"] = [{"bearer": []}]
                if examples := EXAMPLES.get(path):
                    body = operation["requestBody"]["content"]["application/json"]
                    body["examples"] = {name: {"value": value} for name, value in examples.items()}
        return document


def _describe_fields(operation: dict[str, Any], schemas: dict[str, Any]) -> None:
    fields = {each["name"]: each for each in operation.get("parameters", ())}
    for content in operation.get("requestBody", {}).get("content", {}).values():
        name = content["schema"].get("$ref", "").rpartition("/")[2]
        fields |= schemas.get(name, content["schema"])["properties"]
    for name in fields.keys() & FIELDS.keys():
        fields[name].setdefault("description", FIELDS[name])
