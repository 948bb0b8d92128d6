"""Ways of writing a call that models use although their templates show only one."""

from dataclasses import replace

from beamsplit.prompts.tools.dialects import DIALECTS, Dialect
from beamsplit.prompts.tools.forms import Form, pieces

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"


def with_variants(learnt: Dialect) -> Dialect:
    """Adds the other forms that go with a learnt one. They are chosen by its markers alone."""
    form = learnt.form
    if learnt.calls_apart and form.middle.startswith(CHANNEL) and form.middle.endswith(MESSAGE):
        return replace(learnt, forms=(form, *_channel_first(form)))
    for known in (DIALECTS["hermes"], DIALECTS["llama3"], DIALECTS["mistral"]):
        if same := [other for other in known.forms if _outline(other) == _outline(form)]:
            others = [other for other in known.forms if other not in same]
            return replace(
                learnt,
                name=known.name,
                forms=(replace(form, join=form.join or same[0].join), *others),
                stops=tuple(dict.fromkeys([*learnt.stops, *known.stops])),
            )
    return learnt


def _channel_first(form: Form) -> list[Form]:
    """The Harmony format lets the recipient follow the channel, and its models mostly do that."""
    channel = form.middle.removeprefix(CHANNEL).removesuffix(MESSAGE).split()[0]
    before = f"{channel} {form.open}{form.before}"
    content_types = (" <|constrain|>json", "<|constrain|>json", " json", "")
    return [Form(CHANNEL, before, kind + MESSAGE, "", form.close) for kind in content_types]


def _outline(form: Form) -> list[str]:
    text = f"{form.open}{form.before}NAME{form.middle}ARGUMENTS{form.close}"
    return [piece.strip() for piece in pieces(text) if piece.strip()]
