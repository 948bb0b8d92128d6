"""Ways of writing a call that models use although their templates show only one."""

from dataclasses import replace

from beamsplit.prompts.tools.dialects import DIALECTS, Dialect
from beamsplit.prompts.tools.forms import Form, split_pieces

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"


def add_variants(learnt: Dialect) -> Dialect:
    """Adds the other forms that go with a learnt one. They are chosen by its markers alone."""
    form = learnt.form
    if learnt.calls_apart and form.middle.startswith(CHANNEL) and form.middle.endswith(MESSAGE):
        return replace(learnt, forms=(form, *_put_channel_first(form)))
    for known in (DIALECTS["hermes"], DIALECTS["llama3"], DIALECTS["mistral"]):
        if same := [other for other in known.forms if _make_outline(other) == _make_outline(form)]:
            others = [other for other in known.forms if other not in same]
            return replace(
                learnt,
                name=known.name,
                forms=(replace(form, join=form.join or same[0].join), *others),
                stops=tuple(dict.fromkeys([*learnt.stops, *known.stops])),
            )
    return learnt


def _put_channel_first(form: Form) -> list[Form]:
    """Adds the forms in which the recipient follows the channel.

    The Harmony format allows that, and its models mostly do it."""
    own = form.middle.removeprefix(CHANNEL).removesuffix(MESSAGE).split()[0]
    # They also call on the channel of their reasoning.
    befores = [f"{channel} {form.open}{form.before}" for channel in (own, "analysis")]
    content_types = (" <|constrain|>json", "<|constrain|>json", " json", "")
    return [
        Form(CHANNEL, before, kind + MESSAGE, "", form.close)
        for before in befores
        for kind in content_types
    ]


def _make_outline(form: Form) -> list[str]:
    text = f"{form.open}{form.before}NAME{form.middle}ARGUMENTS{form.close}"
    return [piece.strip() for piece in split_pieces(text) if piece.strip()]
