"""Turns `bad_words` into tokens, and checks that the filters leave a token to pick."""

from beamsplit.errors import InvalidRequest
from beamsplit.generation import Sampling
from beamsplit.pipeline.request import Request
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings.sampling import MAX_BAD_WORD_TOKENS


def encode_bad_words(request: Request, prompter: Prompter) -> tuple[tuple[int, ...], ...]:
    """Encodes each bad word twice, since it has one spelling after a space and another
    elsewhere."""
    spellings = (space + word for word in request.bad_words for space in ("", " "))
    runs = {prompter.encode(text, add_special_tokens=False) for text in spellings} - {()}
    if (count := sum(map(len, runs))) > MAX_BAD_WORD_TOKENS:
        raise InvalidRequest(
            f"bad_words make {count:,} tokens, with a space before each and without; "
            f"the limit is {MAX_BAD_WORD_TOKENS:,}.",
            "bad_words",
        )
    return tuple(sorted(runs))


def check_something_is_allowed(sampling: Sampling) -> None:
    """Refuses settings that rule out every token. An engine would pick one all the same."""
    banned = {run[-1] for run in sampling.bad_words}
    if sampling.min_tokens:
        banned |= sampling.stop_token_ids
    if banned.issuperset(sampling.allowed_token_ids):
        raise InvalidRequest(
            "allowed_token_ids needs a token that neither bad_words nor min_tokens can rule out.",
            "allowed_token_ids",
        )
