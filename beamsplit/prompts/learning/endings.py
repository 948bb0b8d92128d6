"""Finds the tokens that end a model's turn, and cuts them off what it writes before them."""

import re
from collections.abc import Container
from dataclasses import replace

from beamsplit.prompts.learning.probe import (
    ANSWER,
    CALL_IDS,
    FIRST_TOOL,
    RESULT,
    TAG,
    Probe,
    find_between,
)
from beamsplit.prompts.template import Turn
from beamsplit.prompts.tools.dialects import Dialect, Markers


def learn_answer_ending(dialect: Dialect, probe: Probe, eos: Container[str]) -> Dialect:
    """Learns what ends an answer's turn: the first token after it that no reply contains."""
    answer = probe.turn("assistant", ANSWER)
    ending = probe.reply(answer)[1].partition(ANSWER)[2]
    # Some templates close a turn only by opening the next.
    to_next_turn = (
        find_between(probe.render([answer, probe.turn("user", RESULT)]), ANSWER, RESULT) or ""
    )
    inside = _find_tokens_inside(dialect, probe)
    tokens = probe.tokens_in(ending + to_next_turn)
    stop = next((token for token in tokens if token in eos or token not in inside), None)
    close = (ending.partition(stop)[0] if stop else ending).strip()
    if not (dialect.answer.open or probe.tokens_in(close) or re.fullmatch(TAG, close)):
        close = ""
    stops = (*dialect.stops, stop) if stop else dialect.stops
    return replace(dialect, stops=stops, answer=Markers(dialect.answer.open, close))


def learn_call_ending(dialect: Dialect, probe: Probe, eos: Container[str], call: Turn) -> Dialect:
    """Calls may end with a token of their own, such as gpt-oss's `<|call|>`."""
    form, inside = dialect.form, _find_tokens_inside(dialect, probe)
    tokens = probe.tokens_in(form.close)
    stop = next((token for token in tokens if token in eos or token in dialect.stops), None)
    answer = probe.reply(probe.turn("assistant", ANSWER))[1]
    closes_turns = any(token in answer for token in dialect.stops)
    if not stop and closes_turns and tokens and tokens[-1] not in inside:
        stop = tokens[-1]
    close = form.close.partition(stop)[0] if stop else form.close
    stop = stop or _find_result_opener(probe, call, inside)
    stops = tuple(dict.fromkeys([*dialect.stops, *filter(None, [stop])]))
    return replace(dialect, forms=(replace(form, close=close),), stops=stops)


def _find_result_opener(probe: Probe, call: Turn, inside: Container[str]) -> str | None:
    """Finds the token that opens a tool's result. A model that closes no turn writes it to stop."""
    result = probe.turn("tool", RESULT, tool_call_id=CALL_IDS[0], name=FIRST_TOOL)
    without, whole = probe.render([call]).rstrip(), probe.render([call, result])
    added = whole.removeprefix(without).lstrip() if without and whole.startswith(without) else ""
    token = next(iter(probe.tokens_in(added)), None)
    return token if token and added.startswith(token) and token not in inside else None


def _find_tokens_inside(dialect: Dialect, probe: Probe) -> set[str]:
    texts = [text for form in dialect.forms for text in replace(form, close="").literals]
    texts += [dialect.thought.open, dialect.thought.close, dialect.answer_to_calls]
    return set(probe.tokens_in(" ".join(texts)))
