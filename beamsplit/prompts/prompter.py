"""Builds a prompt from a conversation: its tokens, its grammar and how to parse the reply."""

import pickle
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from cachetools import LRUCache

from beamsplit.checkpoint import Checkpoint
from beamsplit.conversation import Conversation, Message, OutputFormat, Tool
from beamsplit.errors import ConfigError, InvalidRequest, quote
from beamsplit.generation import Grammar, MediaKind, MediaPart, Preamble
from beamsplit.prompts import prefill, turns
from beamsplit.prompts.formats import show_keys
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.grammar.constraints import (
    Constrain,
    Constrainer,
    PrefixConstrainer,
    check_tools,
)
from beamsplit.prompts.history import sort_results
from beamsplit.prompts.inline_reasoning import InlineReasoning
from beamsplit.prompts.learning.choice import choose_dialect
from beamsplit.prompts.learning.summary import summarise
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.parser import ReplyParser
from beamsplit.prompts.template import ChatTemplate, read_template_sources
from beamsplit.prompts.tokens import Tokens, check_unicode, unmark
from beamsplit.prompts.tools import functionary, generic
from beamsplit.prompts.tools.declarations import Declarations
from beamsplit.prompts.tools.dialects import DIALECTS, GROUNDING_MARKERS
from beamsplit.settings import MIB

# As pickled. The tools themselves take about ten times as much.
CACHED_TOOL_BYTES = 2 * MIB
OPTIONS = "chat_template_kwargs"
RESERVED_OPTIONS = frozenset(
    {
        *("messages", "conversations", "tools", "custom_tools", "builtin_tools"),
        *("chat_template", "add_generation_prompt", "continue_final_message"),
        *("return_assistant_tokens_mask", "bos_token", "eos_token"),
    }
)


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    token_ids: tuple[int, ...]
    """With one unexpanded placeholder for each of `media_parts`."""
    media_parts: tuple[MediaPart, ...]
    """In the order of their placeholders, which need not be the request's."""
    grammar: Grammar | None
    stop_token_ids: frozenset[int]
    visible_token_ids: frozenset[int]
    """Special tokens that must stay in the reply's text."""
    typed_control_token: str | None
    """A control token that the client typed. Only `token_ids` can carry it as plain text."""
    expected: Expected
    raw: bool = False
    """The prompt has no template, so the reply continues its text."""

    @property
    def is_continued(self) -> bool:
        """Whether the reply is more of the prompt's text, so that a leading space counts."""
        return self.raw or self.expected.continues

    @property
    def preamble(self) -> Preamble | None:
        dialect, thinking = self.expected.dialect, self.expected.thinking
        header = "" if self.expected.answer_is_open else dialect.answer.open.strip()
        if thinking == "never" and not header:
            return None
        thought = dialect.thought
        return Preamble(thought.open.strip(), thought.close.strip(), thinking == "open", header)

    def parser(self, stops: Sequence[str] = ()) -> ReplyParser:
        return ReplyParser(self.expected, stops)


class Prompter:
    """Builds one model's prompts.

    Construction blocks while it loads the tokenizer. After that it is thread-safe."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
        sources = read_template_sources(checkpoint)
        self.learnt = choose_dialect(checkpoint, sources)
        self._dialect = dialect = self.learnt.dialect

        self._kinds = _map_placeholder_kinds(checkpoint)
        self._placeholders = {k: tokenizer.convert_ids_to_tokens(i) for i, k in self._kinds.items()}
        markers = [*dialect.reply_markers, *dialect.markers, *dialect.stops]
        markup = [*sources.values(), *markers, *self._placeholders.values()]
        self._tokens = tokens = Tokens(tokenizer, " ".join(markup))
        variables = dict(tokenizer.special_tokens_map)
        self._reserved_options = RESERVED_OPTIONS | variables.keys()
        self._default_options = settings.chat_template_kwargs
        try:
            self._check_options(self._default_options)
        except InvalidRequest as error:
            raise ConfigError(f"model {settings.name!r}: {error.message}") from None
        self._templates = {
            name: ChatTemplate(sources[name], variables, self._placeholders)
            for name in ("default", "tool_use")
            if name in sources and not dialect.is_functionary
        }
        self._inline = InlineReasoning(dialect)
        self._declarations = Declarations(self._make_tool_lister())
        self._prepared_tools: LRUCache[bytes, tuple[tuple[Tool, ...], int]] = LRUCache(
            CACHED_TOOL_BYTES, lambda entry: entry[1]
        )
        self._lock = threading.Lock()

        # A text model's template writes its own BOS; a processor leaves that to the tokenizer.
        bos = tokenizer.bos_token_id
        adds_bos = checkpoint.family.images and self.encode("a")[0] == bos
        self._bos: int | None = bos if adds_bos or dialect.is_functionary else None

        self._stops = checkpoint.eos_token_ids | tokens.ids_of(dialect.stops)
        stop_tokens = tokenizer.convert_ids_to_tokens(sorted(self._stops))
        self.summary = summarise(self.learnt, filter(None, stop_tokens))
        self._visible = _collect_ids([*dialect.reply_markers, *GROUNDING_MARKERS], tokens)
        self._visible_with_tools = self._visible | _collect_ids(dialect.markers, tokens)
        constrainer = Constrainer if settings.spec.takes_grammars else PrefixConstrainer
        other_stops = self._stops - {tokenizer.eos_token_id}
        self._constrainer = constrainer(dialect, tokens.controls, other_stops)
        # A raw prompt's continuation has none of the dialect's headers.
        self._raw_constrainer = constrainer(DIALECTS["generic"], tokens.controls, other_stops)

    def encode(self, text: str, add_special_tokens: bool = True) -> tuple[int, ...]:
        """Encodes a raw prompt, in which control tokens mean what they say."""
        check_unicode(text, "prompt")
        return tuple(self._tokens.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Iterable[int]) -> str:
        """Decodes token ids, with special tokens spelt out."""
        return self._tokens.decode(ids)

    def count(self, text: str) -> int:
        return len(self._tokens.encode(text))

    def raw(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        """Makes a prompt of text or token ids to continue as they are. Its reply is not parsed."""
        ids = self.encode(prompt, add_special_tokens) if isinstance(prompt, str) else tuple(prompt)
        if not ids:
            raise InvalidRequest("prompt must hold at least one token", "prompt")
        if placeholders := self._kinds.keys() & ids:
            kind = self._kinds[min(placeholders)]
            raise InvalidRequest(
                f"prompt holds the {kind} placeholder {self._placeholders[kind]!r}, but a raw "
                f"prompt has no {kind}; send one to /v1/chat/completions",
                "prompt",
            )
        return Prompt(
            text=prompt if isinstance(prompt, str) else self._tokens.decode(ids),
            token_ids=ids,
            media_parts=(),
            grammar=None,
            stop_token_ids=self._stops,
            visible_token_ids=self._visible_with_tools,
            typed_control_token=None,
            expected=Expected(thinking="never"),
            raw=True,
        )

    def add_format(self, raw: Prompt, output: OutputFormat, constrain: Constrain) -> Prompt:
        constraint = constrain(self._raw_constrainer, Conversation((), output=output), "never")
        return replace(raw, grammar=constraint.grammar)

    def build(
        self,
        conversation: Conversation,
        constrain: Constrain = Constrainer.constrain,
        check_length: Callable[[str], None] | None = None,
    ) -> Prompt:
        """Builds a conversation's prompt.

        `check_length` may refuse the rendered text before it is tokenised."""
        if conversation.tool_choice == "none":
            conversation = replace(conversation, tools=(), code_interpreter=False)
        tools = self._prepare_tools(conversation)
        self._check(conversation, tools)
        conversation = show_keys(self._inline.lift(conversation))
        if conversation.continues_last_message:
            conversation = prefill.check_prefill(conversation)
        safe, midway = self._shield(conversation, tools), None
        if conversation.continues_last_message:
            shielded, media, midway = prefill.render(safe, self._dialect, self._render)
            conversation = replace(conversation, continues_last_message=midway is not None)
        else:
            shielded, media = self._render(safe)
        thinking = midway or self._dialect.thinking_after(shielded)
        if check_length:
            check_length(unmark(shielded))
        constraint = constrain(self._constrainer, conversation, thinking)
        shielded += constraint.suffix
        ids = self._tokens.encode_shielded(shielded)
        if self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        if not ids:
            raise InvalidRequest("these messages make an empty prompt", "messages")
        has_tools = constraint.expected.names or constraint.expected.code
        return Prompt(
            text=unmark(shielded),
            token_ids=tuple(ids),
            media_parts=self._sort_in_prompt_order(media, ids),
            grammar=constraint.grammar,
            stop_token_ids=self._stops,
            visible_token_ids=self._visible_with_tools if has_tools else self._visible,
            typed_control_token=self._tokens.find_typed_control(shielded),
            expected=replace(constraint.expected, decode=self._tokens.decode),
        )

    def _make_tool_lister(self) -> Callable[[Tool], str]:
        """Returns the function that writes one tool as this model's prompts list it."""
        if self._dialect.is_functionary:
            return partial(functionary.list_tools, self._dialect)
        template = self._choose_template(has_tools=True)
        return template.try_tool if template and self._lists_tools(template) else generic.list_tools

    def _choose_template(self, has_tools: bool) -> ChatTemplate | None:
        return (has_tools and self._templates.get("tool_use")) or self._templates.get("default")

    def _lists_tools(self, template: ChatTemplate) -> bool:
        return template.lists_tools and self._dialect.name != "generic"

    def _prepare_tools(self, conversation: Conversation) -> tuple[Tool, ...]:
        """Checks the tools, and shields those that are listed. Agents repeat theirs every turn."""
        if not (conversation.tools or conversation.code_interpreter):
            return ()
        key = pickle.dumps((conversation.tools, conversation.code_interpreter))
        with self._lock:
            known = self._prepared_tools.get(key)
        if known:
            return known[0]
        check_tools(conversation, self._dialect)
        tools = tuple(self._shield_tool(tool) for tool in conversation.tools if tool.is_listed)
        with self._lock, suppress(ValueError):  # They may be larger than the whole cache.
            self._prepared_tools[key] = tools, len(key)
        return tools

    def _check(self, conversation: Conversation, tools: tuple[Tool, ...]) -> None:
        if not conversation.messages:
            raise InvalidRequest("messages must hold at least one message", "messages")
        for part in conversation.media_parts:
            if part.kind not in self._placeholders:
                raise InvalidRequest(f"this model takes no {part.kind}", part.param)
        self._check_options(conversation.template_kwargs)
        if self._dialect.is_functionary and not conversation.opens_reply:
            field = "add_generation_prompt"
            raise InvalidRequest(f"{field} cannot be false for a Functionary model", field)
        if conversation.documents:
            self._check_documents(self._shield(conversation, tools))

    def _check_documents(self, conversation: Conversation) -> None:
        if self._render(conversation) == self._render(replace(conversation, documents=())):
            raise InvalidRequest(
                "this model's chat template has no place for documents; "
                "put their text in a message",
                "documents",
            )

    def _check_options(self, options: Mapping[str, Any]) -> None:
        if not options:
            return
        if taken := sorted(self._reserved_options & options.keys()):
            raise InvalidRequest(f"{OPTIONS} may not set {quote(taken[0])}", OPTIONS)
        schemas.check_size(options, OPTIONS)
        for text in schemas.list_strings(self._tokens.shield_json(options)):
            if token := self._tokens.find_typed_control(text):
                raise InvalidRequest(
                    f"{OPTIONS} may not hold the control token {quote(token)}", OPTIONS
                )

    def _shield(self, conversation: Conversation, tools: tuple[Tool, ...]) -> Conversation:
        """`tools` are the conversation's, already shielded."""
        options = self.learnt.effort.merge(
            conversation.template_fallbacks, self._default_options, conversation.template_kwargs
        )
        return replace(
            conversation,
            messages=tuple(map(self._shield_message, sort_results(conversation.messages))),
            tools=tools,
            template_kwargs=self._tokens.shield_json(options),
            documents=tuple(self._tokens.shield_json(conversation.documents)),
        )

    def _shield_message(self, message: Message) -> Message:
        shield = self._tokens.shield
        parts = tuple([shield(p) if isinstance(p, str) else p for p in message.parts])
        calls = tuple(
            [replace(c, name=shield(c.name), arguments=shield(c.arguments)) for c in message.calls]
        )
        name = message.name and shield(message.name)
        reasoning = message.reasoning and shield(message.reasoning)
        # Few messages change, and a copy costs more than the rest.
        if (parts, calls, name, reasoning) == (
            (message.parts, message.calls, message.name, message.reasoning)
        ):
            return message
        return replace(message, parts=parts, calls=calls, name=name, reasoning=reasoning)

    def _shield_tool(self, tool: Tool) -> Tool:
        tool = self._declarations.declare(tool)
        fields = [tool.name, tool.description, tool.parameters]
        name, description, parameters = self._tokens.shield_json(fields)
        return replace(tool, name=name, description=description, parameters=parameters)

    def _render(self, conversation: Conversation) -> tuple[str, list[MediaPart]]:
        if self._dialect.is_functionary:
            text = functionary.render(conversation, self._dialect, self._placeholders)
            return text, conversation.media_parts
        template = self._choose_template(bool(conversation.tools))
        if template is None:
            raise InvalidRequest(
                "this model has no chat template; use /v1/completions, or set "
                "its `chat_template` to a Jinja file in the server's config",
                "messages",
            )
        if self._dialect.name == "generic" or not template.takes_calls:
            conversation = generic.write_calls_as_text(conversation, self._dialect)
        if not self._lists_tools(template):
            conversation = generic.add_instructions(conversation, self._dialect)
        messages = tuple(
            turns.fit_messages(conversation.messages, template, bool(conversation.tools))
        )
        conversation = replace(conversation, messages=messages)
        text = turns.render(conversation, template, self._tokens, self.learnt.earlier_reasoning)
        return text, conversation.media_parts

    def _sort_in_prompt_order(
        self, parts: list[MediaPart], ids: Sequence[int]
    ) -> tuple[MediaPart, ...]:
        """Sorts media into the prompt's order.

        A template may put a turn's images before its clips, but it must keep every one."""
        if not parts:
            return ()
        kinds = [self._kinds[token_id] for token_id in ids if token_id in self._kinds]
        if sorted(kinds) != sorted(part.kind for part in parts):
            raise InvalidRequest(
                f"this model's chat template placed {len(kinds)} of the {len(parts)} "
                "images and clips; send them in user messages",
                "messages",
            )
        queues = {kind: iter([p for p in parts if p.kind == kind]) for kind in set(kinds)}
        return tuple(next(queues[kind]) for kind in kinds)


def _collect_ids(markers: Iterable[str], tokens: Tokens) -> frozenset[int]:
    text = " ".join(markers)
    return tokens.ids_of(control for control in tokens.controls if control in text)


def _map_placeholder_kinds(checkpoint: Checkpoint) -> dict[int, MediaKind]:
    kinds = get_args(MediaKind) if checkpoint.family.images else ()
    ids = {kind: checkpoint.placeholder_id(kind) for kind in kinds}
    token_of = checkpoint.tokenizer.convert_ids_to_tokens
    return {i: kind for kind, i in ids.items() if i is not None and i >= 0 and token_of(i)}
