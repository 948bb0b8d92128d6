"""Builds a prompt with the cheapest checks first: its length, its tokens, and last its grammar."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial

from beamsplit.conversation import Conversation, OutputFormat
from beamsplit.pipeline.inputs import INLINE_CHARACTERS, INLINE_MESSAGES
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.preparation.compiler import Compiler
from beamsplit.pipeline.preparation.length import TOKENISE_CHARACTER_S, LengthLimit
from beamsplit.prompts.grammar.constraints import Constrain, Constrainer, Constraint
from beamsplit.prompts.grammar.worker import Job
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.prompter import Prompt
from beamsplit.prompts.tools.dialects import Thinking
from beamsplit.runtime.offload import INLINE_S, offload
from beamsplit.settings import GrammarSettings

RENDER_MESSAGE_S = 1e-4
RENDER_TOOL_S = 2e-3
# Up to this many messages are measured in less time than a thread takes to start.
MEASURED_INLINE = 256


class PromptBuilder:
    def __init__(self, settings: GrammarSettings) -> None:
        self._compiler = Compiler(settings)

    async def chat(self, model: Model, conversation: Conversation, limit: LengthLimit) -> Prompt:
        messages = conversation.messages
        if len(messages) + len(conversation.documents) <= MEASURED_INLINE:
            characters = limit.check_conversation(conversation)
        else:
            characters = await asyncio.to_thread(limit.check_conversation, conversation)
        expected_s = 0.0
        if not _is_short(conversation, characters):
            expected_s = INLINE_S + TOKENISE_CHARACTER_S * characters
            expected_s += RENDER_MESSAGE_S * len(messages) + RENDER_TOOL_S * len(conversation.tools)
        check = partial(limit.check_text, count_tokens=model.prompter.count)
        build = partial(model.prompter.build, conversation, check_length=check)
        return await self._build(build, expected_s, limit)

    async def add_format(
        self, model: Model, raw: Prompt, output: OutputFormat, limit: LengthLimit
    ) -> Prompt:
        await asyncio.to_thread(limit.check_conversation, Conversation((), output=output))
        return await self._build(partial(model.prompter.add_format, raw, output), INLINE_S, limit)

    async def _build(
        self, build: Callable[[Constrain], Prompt], expected_s: float, limit: LengthLimit
    ) -> Prompt:
        """Builds the prompt.

        If its grammar is new, it is first built without the grammar, to check that it fits."""
        missing: list[tuple[Hashable, Job]] = []

        def known(
            constrainer: Constrainer, conversation: Conversation, thinking: Thinking
        ) -> Constraint:
            if not (conversation.tools or conversation.code_interpreter or conversation.output):
                return constrainer.constrain(conversation, thinking)
            key, job = self._compiler.make_key((constrainer, conversation, thinking))
            if (constraint := self._compiler.get_cached(key)) is None:
                missing.append((key, job))
            return constraint or Constraint(Expected())

        prompt = await offload(expected_s, build, known)
        # A prompt that fills the context can get no reply, and so needs no grammar.
        if not missing or (len(prompt.token_ids) >= limit.context and limit.overflow != "cut"):
            return prompt
        constraint = await self._compiler.compile(*missing[0])
        return await offload(expected_s, build, lambda *_: constraint)


def _is_short(conversation: Conversation, characters: int) -> bool:
    messages = conversation.messages
    if conversation.tools or conversation.output or conversation.template_kwargs:
        return False
    if len(messages) + len(conversation.documents) > INLINE_MESSAGES or any(
        message.calls for message in messages
    ):
        return False
    return characters + sum(len(message.parts) for message in messages) <= INLINE_CHARACTERS
