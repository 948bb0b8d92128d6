"""A checkpoint's chat template, and what trial renderings show that it can do."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.renderers import CodedTemplate
from beamsplit.conversation import Role, Tool
from beamsplit.errors import ConfigError, InvalidRequest, quote
from beamsplit.generation import MediaKind
from beamsplit.hub import read_optional_json

Turn = dict[str, Any]
FIRST, SECOND, THIRD = "Zq1", "Zq2", "Zq3"
"""Texts for the trial renderings, chosen so that no template contains them."""
TRIAL_TOOL = Tool("zq_tool").listing
LATE_SYSTEM = (
    ("system", "user", "assistant", "system", "user"),
    ("system", "system", "user"),
    ("user", "system"),
)
"""Conversations with a system message that is not the first message."""


def make_reasoning_fields(reasoning: str | None) -> dict[str, str]:
    """Returns an assistant's earlier reasoning, under each name that templates read it by."""
    names = ("reasoning_content", "reasoning", "thinking")
    return dict.fromkeys(names, reasoning) if reasoning else {}


def read_template_sources(checkpoint: Checkpoint) -> dict[str, str]:
    """Reads the templates by name: `default`, and sometimes `tool_use`. Empty if there is none."""
    if setting := checkpoint.settings.chat_template:
        return {"default": _read_configured(setting)}
    if checkpoint.task == "generate" and checkpoint.coded_template:
        return {"default": checkpoint.coded_template}
    if checkpoint.family.images:
        # The processor's, which knows about images. The tokenizer's may be the base model's.
        if (path := checkpoint.folder / "chat_template.jinja").exists():
            return {"default": path.read_text(encoding="utf-8")}
        for name in ("chat_template.json", "processor_config.json"):
            if source := read_optional_json(checkpoint.folder / name).get("chat_template"):
                return {"default": source}
    sources = getattr(checkpoint.tokenizer, "chat_template", None) or {}
    return {"default": sources} if isinstance(sources, str) else dict(sources)


def _read_configured(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template {quote(setting)} is neither Jinja text nor a readable file: {error}"
        ) from None


def render_chat(source: str, turns: list[Turn], tools: Any, opens: bool, /, **options: Any) -> str:
    if isinstance(source, CodedTemplate):
        return source.render(turns, tools=tools, add_generation_prompt=opens, **options)
    # transformers declares a string, but returns the renderings and their spans.
    result: Any = render_jinja_template(
        [turns], tools=tools, chat_template=source, add_generation_prompt=opens, **options
    )
    return str(result[0][0])


class ChatTemplate:
    def __init__(
        self, source: str, variables: Mapping[str, Any], placeholders: Mapping[MediaKind, str]
    ) -> None:
        self.source = source
        self._variables = variables
        self.needs_json_arguments = False
        self.needs_parts = FIRST not in self._try([{"role": "user", "content": FIRST}])
        """LLaVA's template renders string content as nothing."""
        markups = {
            kind: self._find_media_markup(kind, token) for kind, token in placeholders.items()
        }
        self.placed_kinds = {kind for kind in markups if markups[kind]}
        """The kinds of a user's media that it positions itself."""
        self.media_text: dict[str, str] = {
            kind: markups[kind] or token for kind, token in placeholders.items()
        }
        self.takes_system = self._keeps("system", "user")
        self.takes_late_system = all(self._keeps(*roles) for roles in LATE_SYSTEM)
        self.system_needs_user_last = not self._keeps("system", "user", "assistant")
        self.needs_alternation = not self._keeps("user", "user")
        self.lists_tools = self._keeps("user", tools=True)
        self.needs_json_arguments = self._prints_arguments_unchanged()
        self.needs_named_ids = self._prints_only_ids()
        self.takes_calls = self._takes_calls(1) and (self.lists_tools or self._takes_later_calls())
        self.takes_parallel_calls = self._takes_calls(2)
        self.takes_text_arguments = self._takes_calls(1, arguments=f'{{"key": "{SECOND}')
        """Whether it shows arguments that are not an object, such as those of a call cut short."""
        self.takes_empty_reply = bool(self._try(self._make_reply("")))
        self.takes_lone_reply = self._keeps("assistant")
        self.takes_many_parts = {role: self._keeps_parts(role) for role in get_args(Role)}
        """LLaVA-NeXT's template reads only the first part of a system or assistant message."""
        self.needs_user = {tools: not self._keeps("system", tools=tools) for tools in (False, True)}
        """Whether a conversation must have a user message, without tools and with them."""
        self.needs_user_first = {tools: self._needs_user_first(tools) for tools in (False, True)}
        self.takes_text_with_calls = self._keeps_text_with_calls()
        self.takes_old_text_with_calls = self._keeps_text_with_calls(*self._make_reply(THIRD)[1:])
        """gpt-oss's template drops that text once the assistant has answered."""
        self.takes_text_and_reasoning_with_calls = self._keeps_text_with_calls(reasoning=THIRD)
        self.keeps_system_in_place = self.takes_late_system and self._keeps_system_in_place()
        """DeepSeek's templates gather every system message at the top."""
        self.joins_system_to_reply = self._runs_together("system", "assistant")
        """DeepSeek's templates write the assistant's header only after a user's message."""
        self.joins_replies = self._runs_together("user", "assistant", "assistant")
        """Gemma 4's later templates make one turn of neighbouring replies."""
        self.joins_texts_around_media = self._joins_texts_around_media()
        """LLaVA-NeXT's template writes a turn's images first, and then all its texts."""

    def render(
        self,
        turns: list[Turn],
        tools: list[Any] | None,
        options: Mapping[str, Any],
        opens_reply: bool = True,
    ) -> str:
        try:
            return render_chat(self.source, turns, tools, opens_reply, **self._variables, **options)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "set chat_template to one that is"
            ) from None
        except Exception as error:  # a template can fail in any way that Python can
            raise InvalidRequest(
                f"the model's chat template refused this conversation: {quote(str(error), 300)}",
                "messages",
            ) from None

    def try_tool(self, tool: Tool) -> str:
        """Renders a prompt that lists the tool, or nothing if the template refuses it."""
        return self._try([self._make_turn("user", FIRST)], [tool.listing])

    def _try(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        """Renders the turns, or returns nothing if the template refuses."""
        try:
            return self.render(turns, tools, {})
        except InvalidRequest:
            # A template meant for tools may fail without any.
            return self._try(turns, [TRIAL_TOOL]) if tools is None else ""

    def _make_turn(self, role: str, text: str) -> Turn:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if self.needs_parts else text}

    def _make_reply(self, text: str) -> list[Turn]:
        """Makes an assistant's text between two user messages."""
        return [
            self._make_turn("user", FIRST),
            self._make_turn("assistant", text),
            self._make_turn("user", FIRST),
        ]

    def _make_calls(self, count: int, arguments: Any, text: str = "") -> list[Turn]:
        """Makes an assistant's turn with that many calls, and their results."""
        ids = [f"call{n:05}" for n in range(count)]
        if self.needs_json_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        function = {"name": "zq_call", "arguments": arguments}
        calls = [{"id": i, "type": "function", "function": function} for i in ids]
        results = [
            self._make_turn("tool", THIRD) | {"tool_call_id": i, "name": "zq_call"} for i in ids
        ]
        return [self._make_turn("assistant", text) | {"tool_calls": calls}, *results]

    def _keeps(self, *roles: str, tools: bool = False) -> bool:
        """Whether messages with these roles all show, and with `tools`, whether a tool does."""
        texts = [f"{FIRST}{position}" for position in range(len(roles))]
        rendered = self._try(
            list(map(self._make_turn, roles, texts)), [TRIAL_TOOL] if tools else None
        )
        return all(text in rendered for text in texts) and (not tools or "zq_tool" in rendered)

    def _runs_together(self, *roles: str) -> bool:
        """Whether nothing comes between the last two of the messages with these roles."""
        turns = list(map(self._make_turn, roles, (FIRST, SECOND, THIRD)[-len(roles) :]))
        thinking = [*turns[:-1], turns[-1] | make_reasoning_fields(THIRD)]
        return any(SECOND + THIRD in self._try(trial) for trial in (turns, thinking))

    def _joins_texts_around_media(self) -> bool:
        one, other = ({"type": "text", "text": text} for text in (FIRST, SECOND))
        trials = ([one, {"type": kind}, other] for kind in self.placed_kinds)
        return any(FIRST + SECOND in self._try([{"role": "user", "content": t}]) for t in trials)

    def _keeps_system_in_place(self) -> bool:
        """Whether a system message that follows a reply, or a tool's result, is written there."""
        steps = (
            self._make_calls(1, {}) if self.takes_calls else [self._make_turn("assistant", THIRD)]
        )
        turns = [self._make_turn("user", FIRST), *steps, self._make_turn("system", SECOND)]
        return SECOND in self._try(turns).partition(THIRD)[2]

    def _keeps_parts(self, role: Role) -> bool:
        """Whether both text parts of a message with this role show."""
        user, assistant = self._make_turn("user", FIRST), self._make_turn("assistant", FIRST)
        call, result = self._make_calls(1, {})
        turn = {"role": role, "content": [{"type": "text", "text": t} for t in (SECOND, THIRD)]}
        trials = {
            "system": [turn, user],
            "user": [user, assistant, turn],
            "assistant": [user, turn, user],
            "tool": [user, call, result | turn],
        }
        rendered = self._try(trials[role])
        return SECOND in rendered and THIRD in rendered

    def _needs_user_first(self, tools: bool) -> bool:
        """Whether the first message must be a user's.

        Llama 3's template takes the first message for a user's, and so loses its calls."""
        if tools:
            turns = [*self._make_calls(1, {"key": SECOND}), self._make_turn("user", FIRST)]
            return SECOND not in self._try(turns, [TRIAL_TOOL])
        return not self._keeps("assistant", "user")

    def _keeps_text_with_calls(self, *later: Turn, reasoning: str | None = None) -> bool:
        call, result = self._make_calls(1, {}, SECOND)
        turns = [
            self._make_turn("user", FIRST),
            call | make_reasoning_fields(reasoning),
            result,
            *later,
        ]
        return SECOND in self._try(turns, [TRIAL_TOOL])

    def _find_media_markup(self, kind: MediaKind, placeholder: str) -> str | None:
        """Finds what one image or clip adds to a user's turn, if that holds its placeholder."""
        text = {"type": "text", "text": FIRST}
        without = self._try([{"role": "user", "content": [text]}])
        rendered = self._try([{"role": "user", "content": [{"type": kind}, text]}])
        start = measure_shared_length(without, rendered)
        end = measure_shared_length(without[start:][::-1], rendered[start:][::-1])
        added = rendered[start : len(rendered) - end]
        return added if added.count(placeholder) == 1 else None

    def _takes_calls(self, count: int, arguments: str | None = None) -> bool:
        """Whether that many calls in one turn, and their results, all show."""
        calls = self._make_calls(count, arguments or {"key": SECOND})
        rendered = self._try([self._make_turn("user", FIRST), *calls], [TRIAL_TOOL])
        return min(map(rendered.count, (SECOND, THIRD))) >= count

    def _takes_later_calls(self) -> bool:
        """Whether the template writes every turn of calls.

        DeepSeek R1's writes a conversation's first, but no later one."""
        turns = [self._make_turn("user", FIRST), *self._make_calls(1, {}, SECOND)]
        return self._try(turns * 2).count(SECOND) == 2

    def _prints_only_ids(self) -> bool:
        call, _ = self._make_calls(1, {})
        call["tool_calls"][0]["id"] = call_id = make_named_id("zq_id", 0)
        rendered = self._try([self._make_turn("user", FIRST), call], [TRIAL_TOOL])
        return call_id in rendered and "zq_call" not in rendered

    def _prints_arguments_unchanged(self) -> bool:
        """Whether it writes JSON only when given JSON text, as DeepSeek V3's template does."""
        arguments = {"key": SECOND}
        text = json.dumps(arguments)
        as_object, as_text = (
            self._try([self._make_turn("user", FIRST), *self._make_calls(1, given)], [TRIAL_TOOL])
            for given in (arguments, text)
        )
        return text in as_text and (SECOND not in as_object or str(arguments) in as_object)


def make_named_id(name: str, number: int) -> str:
    """Makes a call's id for a template that writes no name, as Kimi's models expect it."""
    return f"functions.{name}:{number}"


def measure_shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
