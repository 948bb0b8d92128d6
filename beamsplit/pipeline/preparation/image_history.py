"""Shrinks, and then replaces, the oldest images of a long session.

What happens to an image depends only on its place and on how many whole steps of images follow
it. So the server keeps no state, and between two steps each prompt extends the one before.
"""

from dataclasses import dataclass, replace
from itertools import count

from beamsplit.conversation import Conversation, Message
from beamsplit.errors import Unsuitable
from beamsplit.generation import MediaPart
from beamsplit.settings import ImageHistory, MediaBudget

NOTE = "[An older image was removed here.]"


@dataclass(frozen=True, slots=True)
class MediaEdits:
    """What the model was not given as the client sent it. The reply reports this."""

    images_shrunk: int = 0
    images_replaced: int = 0
    pages_unread: int = 0
    """Scanned pages, for a model that takes no images."""

    def __bool__(self) -> bool:
        return bool(self.images_shrunk or self.images_replaced or self.pages_unread)


NO_EDITS = MediaEdits()


def history_for(requested: ImageHistory | bool | None, budget: MediaBudget) -> ImageHistory | None:
    """Chooses the image history settings of a request.

    A request's keys override the model's. `true` takes the model's, or else the defaults."""
    stated = budget.image_history if requested is None else requested
    if stated is False:
        return None
    own = budget.image_history
    history = own if isinstance(own, ImageHistory) else ImageHistory()
    if isinstance(stated, ImageHistory):
        history = history.model_copy(update=stated.model_dump(exclude_unset=True))
    try:
        history.check_within(budget.max_images)
    except ValueError as error:
        raise Unsuitable(f"{error}.", "image_history") from None
    return history


def thin_images(conversation: Conversation, history: ImageHistory) -> tuple[Conversation, int, int]:
    """Shrinks or replaces older images.

    Returns the conversation, how many images were shrunk, and how many were replaced."""
    messages = conversation.messages
    # The images that the model is about to answer are never touched, however many they are.
    answered = max((at for at, m in enumerate(messages) if m.role == "assistant"), default=0)
    counts = [_count_images(message) for message in messages]
    steps = max(0, sum(counts) - history.full) // history.step
    first_full = min(steps * history.step, sum(counts[:answered]))
    first_small = max(0, first_full - history.small)
    positions = count()

    def edited(part: str | MediaPart) -> str | MediaPart:
        if (
            isinstance(part, str)
            or part.kind != "image"
            or (position := next(positions)) >= first_full
        ):
            return part
        return NOTE if position < first_small else replace(part, detail="low")

    kept = tuple(
        replace(message, parts=tuple(map(edited, message.parts))) if images else message
        for message, images in zip(messages, counts, strict=True)
    )
    return replace(conversation, messages=kept), first_full - first_small, first_small


def _count_images(message: Message) -> int:
    return sum(isinstance(part, MediaPart) and part.kind == "image" for part in message.parts)
