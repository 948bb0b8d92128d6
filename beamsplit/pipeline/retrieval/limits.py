"""How long an input may be, and how a longer one is cut."""

from collections.abc import Iterator
from dataclasses import dataclass

from beamsplit.errors import InvalidRequest
from beamsplit.generation import PoolingInput
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.retrieval.request import RerankRequest, Truncation
from beamsplit.prompts.passages import Ids

# No real text has tokens this long on average, so what lies beyond is never tokenised.
CHARACTERS_PER_TOKEN = 64
# These bound the time and the memory that one request can take at the ingress.
MAX_CHARACTERS = 8_000_000
MAX_TOKENS = 2_000_000
ASK_TO_TRUNCATE = "Shorten it, or set truncate to true, in the request or in the model's config."


@dataclass(frozen=True)
class Limit:
    """The most tokens that one input may have, and what happens to the rest."""

    model: PoolingModel
    tokens: int
    may_cut: bool
    side: str

    @classmethod
    def settle(cls, model: PoolingModel, asked: Truncation, role: str | None = None) -> "Limit":
        """Chooses the limit: the request's, else the config's, else the endpoint's or
        checkpoint's."""
        checkpoint = model.checkpoint
        for_role = checkpoint.pooling.role_tokens.get(role or "")
        lengths = checkpoint.max_model_len, for_role, asked.max_tokens
        switches = asked.allowed, checkpoint.settings.truncate, asked.by_default
        may_cut = next(switch for switch in switches if switch is not None)
        side = asked.side or checkpoint.tokenizer.truncation_side
        return cls(model, min(filter(None, lengths)), may_cut, side)

    def room(self, reserved: int) -> int:
        """Returns how many tokens are left for the client's text."""
        if reserved < self.tokens:
            return self.tokens - reserved
        if self.tokens == self.model.checkpoint.max_model_len:
            what = f"The prompt or instruction takes {reserved:,} tokens of each input"
            raise self.exceeded(what, "instruction", "Shorten it.")
        raise InvalidRequest(
            f"truncate_prompt_tokens is {self.tokens}, but model {self.model.name!r} adds "
            f"{reserved} tokens of its own to each input.",
            "truncate_prompt_tokens",
        )

    def clip(self, text: str, param: str, may_cut: bool = False) -> str:
        """Shortens a text before it is tokenised.

        `may_cut` allows a cut that the limit as a whole does not."""
        most = self.model.checkpoint.max_model_len * CHARACTERS_PER_TOKEN
        if len(text) > most and not (may_cut or self.may_cut):
            raise self.exceeded(f"{param} has {len(text):,} characters", param)
        return text[-most:] if self.side == "left" else text[:most]

    def cut(self, ids: Ids, count: int, kept: int = 0) -> Ids:
        """Cuts token ids to fit.

        The first `kept` tokens are a prompt, which stays whichever end is cut."""
        if len(ids) <= count or self.side == "right":
            return ids[:count]
        kept = min(kept, count)
        return ids[:kept] + ids[len(ids) - count + kept :]

    def share_pair(
        self, request: RerankRequest, index: int, query: int, document: int, room: int
    ) -> int:
        """Returns how many of `room` tokens the query keeps. The document may have the rest."""
        if self.may_cut:
            # The longer of the two is cut first, as in transformers. It also gets the odd token.
            half = (room + (query > document)) // 2
            return min(query, max(half, room - document))
        if query >= room:
            raise self.exceeded(f"query has {query:,} tokens, and leaves no room", "query")
        if query + document > room and not request.max_document_tokens:
            param, tokens = f"documents[{index}]", query + document + self.tokens - room
            advice = "Shorten it, or set max_tokens_per_doc or truncate."
            raise self.exceeded(f"{param} and the query have {tokens:,} tokens", param, advice)
        return query

    def exceeded(self, what: str, param: str, advice: str = ASK_TO_TRUNCATE) -> InvalidRequest:
        message = f"{what}; model {self.model.name!r} holds {self.tokens:,} tokens. {advice}"
        return InvalidRequest(message, param, "context_length_exceeded")


def check_characters(characters: int, param: str) -> None:
    if characters > MAX_CHARACTERS:
        message = f"{param} has {characters:,} characters in all; the limit is {MAX_CHARACTERS:,}."
        raise InvalidRequest(f"{message} Send it in several requests.", param)


def collect(inputs: Iterator[PoolingInput], param: str) -> list[PoolingInput]:
    taken, tokens = [], 0
    for item in inputs:
        taken.append(item)
        if (tokens := tokens + item.tokens) > MAX_TOKENS:
            message = f"{param} needs over {MAX_TOKENS:,} tokens in all, which is the limit."
            raise InvalidRequest(f"{message} Send it in several requests.", param)
    return taken
