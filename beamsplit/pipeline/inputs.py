"""A prompt with its images, and whether it fits the model's context."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from beamsplit.admission.messages import Terms
from beamsplit.admission.usage import Caller
from beamsplit.conversation import Conversation
from beamsplit.errors import context_overflow
from beamsplit.generation import Generation, Media
from beamsplit.media.routing import make_source_key
from beamsplit.pipeline import sampling
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.preparation.clearing import AppliedEdit
from beamsplit.pipeline.preparation.image_history import NO_EDITS, MediaEdits
from beamsplit.pipeline.request import Request
from beamsplit.placeholders import expand_ids
from beamsplit.prompts.prompter import Prompt
from beamsplit.runtime.offload import offload

# Below these sizes, starting a thread costs more than rendering the chat.
INLINE_CHARACTERS = 4000
INLINE_MESSAGES = 16
EXPAND_TOKEN_S = 1e-7


@dataclass(frozen=True)
class Input:
    """A prompt with its images prepared."""

    prompt: Prompt
    media: tuple[Media, ...] = ()
    affinity: str = ""
    """Equal for inputs that probably share a prefix, so that they share a replica's cache."""
    expanded: Sequence[int] = ()
    """If there are media, the prompt's ids with their tokens in place of the placeholders."""
    edits: MediaEdits = NO_EDITS
    applied_edits: tuple[AppliedEdit, ...] = ()

    @property
    def media_tokens(self) -> int:
        return sum(item.tokens for item in self.media)

    @property
    def token_ids(self) -> Sequence[int]:
        """The ids that the model reads, with each placeholder as long as its image."""
        return self.expanded or self.prompt.token_ids

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


def room_for_reply(model: Model, context: int, item: Input, request: Request) -> int:
    field, wanted = request.max_tokens_param, request.max_tokens
    if item.tokens + (wanted or 1) <= context:
        return context - item.tokens
    needs = f"The prompt for {model.name!r} needs {item.tokens:,} tokens"
    if item.media:
        needs += f", {item.media_tokens:,} of them for images and video"
    fits = item.tokens < context
    if fits:
        needs += f", and {field} asks for {wanted:,} more"
    raise context_overflow(context, needs, field if fits else "messages")


def affinity_of(conversation: Conversation) -> str:
    """Returns a key that is the same for every turn of a conversation.

    It comes from the messages up to the first user message, which later turns repeat."""
    opening = hashlib.blake2b(digest_size=8)
    for message in conversation.messages[:INLINE_MESSAGES]:
        for part in message.parts[:INLINE_MESSAGES]:
            text = part[-INLINE_CHARACTERS:] if isinstance(part, str) else make_source_key(part)
            opening.update(text.encode())
        if message.role == "user":
            break
    return opening.hexdigest()


async def expand_media_ids(model: Model, prompt: Prompt, media: Sequence[Media]) -> Sequence[int]:
    if not media:
        return ()
    tokens = len(prompt.token_ids) + sum(item.tokens for item in media)
    expand = partial(expand_ids, model.checkpoint, prompt.token_ids, media)
    return await offload(EXPAND_TOKEN_S * tokens, expand)


def generation_for(
    model: Model, item: Input, request: Request, caller: Caller, room: int, terms: Terms
) -> Generation:
    prompt = item.prompt
    return Generation(
        request_id=caller.request_id,
        token_ids=prompt.token_ids,
        sampling=sampling.settle(request, model, prompt, room, caller.team),
        prompt="" if model.engine.takes_token_ids else prompt.text,
        media=item.media,
        grammar=prompt.grammar,
        visible_token_ids=prompt.visible_token_ids,
        continues_prompt=prompt.is_continued,
        preamble=prompt.preamble,
        placeholder_ids={m.kind: model.checkpoint.placeholder_id(m.kind) for m in item.media},
        adapter=model.adapter,
        has_siblings=request.n > 1,
        tier=terms.tier,
        team=terms.team,
        priority=terms.priority,
    )
