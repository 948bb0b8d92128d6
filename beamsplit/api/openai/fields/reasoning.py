"""An assistant's earlier reasoning, in the fields and parts that other servers' clients use."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from beamsplit.api.openai.wire import Wire
from beamsplit.errors import InvalidRequest

ReasoningType = Literal[
    "reasoning", "reasoning_content", "reasoning_text", "thinking", "redacted_thinking"
]
REASONING_TYPES = get_args(ReasoningType)
Reasoning = str | list[Any] | dict[str, Any] | None
"""Text, or blocks that hold it. Encrypted and redacted blocks hold none that a model can read."""
TEXT_KEYS = ("text", "thinking", "reasoning", "reasoning_content", "content", "summary")


class ReasoningInPart(Wire):
    """Anthropic and Mistral use `thinking`, and LangChain the others. Vercel uses `text`."""

    thinking: Reasoning = None
    reasoning: Reasoning = None
    reasoning_content: Reasoning = None
    summary: Reasoning = None


class ReasoningInMessage(Wire):
    """vLLM uses `reasoning`, Ollama `thinking`, LiteLLM the blocks and OpenRouter the details."""

    reasoning_content: str | None = None
    reasoning: Reasoning = None
    reasoning_text: str | None = None
    thinking: Reasoning = None
    thinking_blocks: Reasoning = None
    reasoning_details: Reasoning = None

    def read_earlier_reasoning(self, role: str, content: Any, param: str) -> str | None:
        """Finds the first value that has text. Clients often send one text in several fields."""
        parts = content if isinstance(content, list) else []
        blocks = [vars(part) for part in parts if part.type in REASONING_TYPES]
        if blocks and role != "assistant":
            field = f"{param}.content"
            raise InvalidRequest(f"{field}: a {role} message cannot hold reasoning.", field)
        fields = (getattr(self, name) for name in MESSAGE_FIELDS)
        return _find_first_text(fields) or _read_text(blocks) or None


MESSAGE_FIELDS = tuple(ReasoningInMessage.model_fields)


def _find_first_text(values: Iterable[Any]) -> str:
    return next(filter(None, map(_read_text, filter(None, values))), "")


def _read_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_read_text, value)))
    if isinstance(value, dict):
        return _find_first_text(map(value.get, TEXT_KEYS))
    return value if isinstance(value, str) else ""
