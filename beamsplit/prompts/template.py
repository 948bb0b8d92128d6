"""A checkpoint's Jinja chat template, and what trial renderings show that it can do."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError, InvalidRequest, quoted
from beamsplit.generation import MediaKind

Turn = dict[str, Any]
FIRST, SECOND, THIRD = "Zq1", "Zq2", "Zq3"
"""Trial texts that no template holds."""
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "zq_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}


def template_sources(checkpoint: Checkpoint) -> dict[str, str]:
    """The templates by name: `default`, and sometimes `tool_use`. Empty if there is none."""
    if setting := checkpoint.settings.chat_template:
        return {"default": _configured(setting)}
    if checkpoint.family.images:
        # The processor's, which knows about images. The tokenizer's may be the base model's.
        if (path := checkpoint.folder / "chat_template.jinja").exists():
            return {"default": path.read_text(encoding="utf-8")}
        for name in ("chat_template.json", "processor_config.json"):
            path = checkpoint.folder / name
            if path.exists() and (source := json.loads(path.read_bytes()).get("chat_template")):
                return {"default": source}
    sources = getattr(checkpoint.tokenizer, "chat_template", None) or {}
    return {"default": sources} if isinstance(sources, str) else dict(sources)


def _configured(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template {quoted(setting)} is neither Jinja text nor a readable file: {error}"
        ) from None


class ChatTemplate:
    def __init__(
        self, source: str, variables: Mapping[str, Any], placeholders: Mapping[MediaKind, str]
    ) -> None:
        self.source = source
        self._variables = variables
        self.needs_parts = FIRST not in self._try([{"role": "user", "content": FIRST}])
        """LLaVA's template renders string content as nothing."""
        spellings = {kind: self._spelling(kind, token) for kind, token in placeholders.items()}
        self.takes_media = any(spellings.values())
        """Whether it places a user's media itself."""
        self.media_text = {kind: spellings[kind] or token for kind, token in placeholders.items()}
        self.takes_system = self._keeps("system", "user")
        self.takes_late_system = self._keeps("user", "assistant", "system", "user")
        self.system_needs_user_last = not self._keeps("system", "user", "assistant")
        self.needs_alternation = not self._keeps("user", "user")
        self.takes_tools = self._takes_calls(1)
        self.takes_parallel_calls = self._takes_calls(2)
        reply = self._try([self._turn("user", FIRST), self._turn("assistant", SECOND)])
        self.after_reply = reply.partition(SECOND)[2].lstrip()
        """What follows an assistant's text, which starts with the end-of-turn token."""

    def render(self, turns: list[Turn], tools: list[Any] | None, options: Mapping[str, Any]) -> str:
        try:
            return self._render(turns, tools, options)
        except Exception as error:  # a template can fail in any way that Python can
            raise InvalidRequest(
                f"the model's chat template refused this conversation: {quoted(str(error), 300)}",
                "messages",
            ) from None

    def _render(
        self, turns: list[Turn], tools: list[Any] | None, options: Mapping[str, Any]
    ) -> str:
        # transformers declares a string, but returns the renderings and their spans.
        result: Any = render_jinja_template(
            [turns],
            tools=tools,
            chat_template=self.source,
            add_generation_prompt=True,
            **self._variables,
            **options,
        )
        return str(result[0][0])

    def _try(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self._render(turns, tools, {})
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "set chat_template to one that is"
            ) from None
        except Exception:
            # A template meant for tools may fail without any.
            return self._try(turns, [TRIAL_TOOL]) if tools is None else ""

    def _turn(self, role: str, text: str) -> Turn:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if self.needs_parts else text}

    def _keeps(self, *roles: str) -> bool:
        texts = [f"{FIRST}{position}" for position in range(len(roles))]
        rendered = self._try(list(map(self._turn, roles, texts)))
        return all(text in rendered for text in texts)

    def _spelling(self, kind: MediaKind, placeholder: str) -> str | None:
        """What one image or clip adds to a user's turn, if that holds its placeholder."""
        text = {"type": "text", "text": FIRST}
        without = self._try([{"role": "user", "content": [text]}])
        rendered = self._try([{"role": "user", "content": [{"type": kind}, text]}])
        start = _shared_length(without, rendered)
        end = _shared_length(without[start:][::-1], rendered[start:][::-1])
        added = rendered[start : len(rendered) - end]
        return added if added.count(placeholder) == 1 else None

    def _takes_calls(self, count: int) -> bool:
        """Whether the tools, that many calls in one turn, and their results all show."""
        ids = [f"call{n:05}" for n in range(count)]
        function = {"name": "zq_call", "arguments": {"key": SECOND}}
        calls = [{"id": i, "type": "function", "function": function} for i in ids]
        results = [self._turn("tool", THIRD) | {"tool_call_id": i, "name": "zq_call"} for i in ids]
        asked = [self._turn("user", FIRST), self._turn("assistant", "") | {"tool_calls": calls}]
        rendered = self._try(asked + results, [TRIAL_TOOL])
        return "zq_tool" in rendered and min(map(rendered.count, (SECOND, THIRD))) >= count


def _shared_length(one: str, other: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
