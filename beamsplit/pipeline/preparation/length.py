"""Refuses a text that is too long without tokenising all of it, which takes 1 s for a megabyte."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from beamsplit.conversation import Conversation, Message
from beamsplit.errors import TooLarge, context_overflow
from beamsplit.prompts.grammar import schemas

TOKENISE_CHARACTER_S = 1e-6
# Prose and code have three to five characters for each token, so a longer text seldom fits.
USUAL_CHARACTERS_A_TOKEN = 6
# The limit on characters is at least this many for each token of a context, however long that is.
MOST_CHARACTERS_A_TOKEN = 16
SLICE_CHARACTERS = 32 * 1024
# The most tokens that cutting a text in two is taken to add.
CUT_TOKENS = 128
ESTIMATED_CHARACTERS_A_TOKEN = 4
# What a message's header, and the smallest image, would take if they were text.
HEADER_CHARACTERS, MEDIA_CHARACTERS = 16, 256

Overflow = Literal["refused", "counted", "cut"]
"""What happens to a prompt that is longer than the context."""


@dataclass(frozen=True)
class LengthLimit:
    context: int
    max_characters: int
    overflow: Overflow

    def check_characters(self, count: int) -> None:
        limit = max(self.max_characters, MOST_CHARACTERS_A_TOKEN * self.context)
        if count > limit:
            problem = (
                f"The prompt has {count:,} characters; the limit is {limit:,} "
                "(ingress.max_prompt_characters)"
            )
            if self.overflow == "refused":
                raise context_overflow(self.context, problem)
            raise TooLarge(f"{problem}.", "messages")

    def looks_too_long(self, text: str) -> bool:
        usual = max(USUAL_CHARACTERS_A_TOKEN * self.context, SLICE_CHARACTERS)
        return self.overflow == "refused" and len(text) > usual

    def check_text(self, text: str, count_tokens: Callable[[str], int]) -> None:
        """Counts a text that looks too long in slices, and stops once it cannot fit. It blocks."""
        self.check_characters(len(text))
        if self.looks_too_long(text):
            tokens = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                tokens += count_tokens(text[start : start + SLICE_CHARACTERS]) - CUT_TOKENS
                self._check_tokens(tokens)

    def check_conversation(self, conversation: Conversation) -> int:
        """Runs the checks that need no rendering. Returns the number of characters."""
        self._check_tokens(sum(any(message.parts) for message in conversation.messages))
        self.check_characters(count := sum(map(len, _list_texts(conversation))))
        return count

    def _check_tokens(self, least: int) -> None:
        if self.overflow == "refused" and least > self.context:
            raise context_overflow(self.context, f"The prompt needs at least {least:,} tokens")


def size_of(message: Message) -> int:
    """Returns a message's length in characters, with an allowance for its header and its media."""
    media = sum(not isinstance(part, str) for part in message.parts)
    return (
        HEADER_CHARACTERS + MEDIA_CHARACTERS * media + sum(map(len, _list_message_texts(message)))
    )


def estimate_tokens(conversation: Conversation) -> int:
    """Estimates the tokens of a conversation that is too large to count."""
    return sum(map(size_of, conversation.messages)) // ESTIMATED_CHARACTERS_A_TOKEN


def _list_message_texts(message: Message) -> Iterator[str]:
    yield from (part for part in message.parts if isinstance(part, str))
    yield from filter(None, (message.name, message.reasoning))
    for call in message.calls:
        yield from (call.name, call.arguments)


def _list_texts(conversation: Conversation) -> Iterator[str]:
    """Yields every text but the tools', which have a limit of their own."""
    for message in conversation.messages:
        yield from _list_message_texts(message)
    for document in conversation.documents:
        yield from (*document, *document.values())
    if options := conversation.template_kwargs:
        schemas.check_size(options, "chat_template_kwargs")
        yield from schemas.list_strings(options)
    if output := conversation.output:
        schemas.check_size(output.schema, output.param)
        yield from schemas.list_strings([output.schema, output.regex, output.grammar])
