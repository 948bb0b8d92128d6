"""What Chat Completions and Completions share: the request's fields, and how a choice ends."""

import time
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

from pydantic import Field

from beamsplit.api.http.pieces import LazyList, make_list
from beamsplit.api.openai.fields.formats import FormatFields
from beamsplit.api.openai.wire import MAX_TOP_LOGPROBS, GenerationRequest, Wire
from beamsplit.errors import InvalidRequest
from beamsplit.pipeline.reply import Choice, Reply, Update, make_id
from beamsplit.settings.sampling import RepetitionLimits, TokenId

# About how long it takes to write the text and the id of one token.
TOKEN_S = 5e-8


class RepetitionDetection(Wire, RepetitionLimits):
    pass


class ChoicesRequest(FormatFields, GenerationRequest):
    """The fields of the endpoints whose replies are lists of choices."""

    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    # vLLM takes no more than this.
    logprob_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=128)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    repetition_detection: RepetitionDetection | None = None
    request_id: str | None = Field(default=None, max_length=256)

    def read_fields(self) -> dict[str, Any]:
        if self.logprob_token_ids and self.alternatives() is None:
            raise InvalidRequest("logprob_token_ids needs logprobs too.", "logprob_token_ids")
        if self.prompt_logprobs is not None and self.stream:
            message = "prompt_logprobs are part of a whole reply, so they cannot be streamed."
            raise InvalidRequest(message, "prompt_logprobs")
        fields = super().read_fields()
        fields["prompt_logprobs"] = self.prompt_logprobs
        fields["logprob_token_ids"] = self.logprob_token_ids
        fields["return_token_ids"] = self.return_token_ids
        if self.repetition_detection:
            fields["repetition"] = self.repetition_detection.repetition()
            fields["stated"] = {*fields["stated"], "repetition"}
        return fields

    def write_head(self, id_prefix: str, reply: Reply) -> dict[str, Any]:
        """Writes the fields that open a whole reply, and each chunk of a stream."""
        reply_id = id_prefix + self.request_id if self.request_id else make_id(id_prefix)
        head = {"id": reply_id, "created": int(time.time()), "model": reply.model.name}
        if self.service_tier or reply.tier == "flex":
            head["service_tier"] = reply.tier
        return head

    def stop_reason(self, ending: Choice | Update) -> str | int | None:
        """Returns the client's own stop string or token that ended a choice, as vLLM reports it."""
        if ending.finish == "repetition":
            return "repetition_detected"
        last = ending.token_ids[-1] if ending.token_ids else None
        return ending.stop_string or (last if last in self.stop_token_ids else None)


def list_choices(
    write: Callable[[int, Choice], Any], choices: Sequence[Choice], reply: Reply
) -> LazyList | list[Any]:
    """Writes a whole reply's choices, each of which may repeat its prompt."""
    choice_s = estimate_choice_s(reply, max(len(choice.token_ids) for choice in choices))
    return make_list(lambda: starmap(write, enumerate(choices)), len(choices), choice_s)


def estimate_choice_s(reply: Reply, tokens: int = 0) -> float:
    """Estimates the time to write one choice of several, with its prompt and so many tokens.

    An only choice counts as 0, since nothing is gained by writing it apart from the rest."""
    return TOKEN_S * (max(item.tokens for item in reply.inputs) + tokens) * (reply.choices > 1)
