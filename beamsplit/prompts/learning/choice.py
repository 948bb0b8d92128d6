"""Chooses a model's dialect: the configured one, Functionary's, or the one that it shows."""

import logging
from collections.abc import Mapping
from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.prompts.learning.learner import Learner, Learnt
from beamsplit.prompts.learning.probe import Probe
from beamsplit.prompts.tools.dialects import dialect_for

logger = logging.getLogger(__name__)


def choose_dialect(checkpoint: Checkpoint, sources: Mapping[str, str]) -> Learnt:
    """Chooses a model's dialect. `sources` are the checkpoint's chat templates by name."""
    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    added = tokenizer.get_added_vocab()
    by_hand = dialect_for(settings.tool_format, "\n".join(sources.values()), added)
    source = sources.get("tool_use") or sources.get("default")
    if by_hand.is_functionary or not source:
        return Learnt(by_hand, "tool_format" if settings.tool_format else "built in")

    probe = Probe(source, tokenizer.special_tokens_map, _list_marker_tokens(tokenizer))
    eos = {text for text, token_id in added.items() if token_id in checkpoint.eos_token_ids}
    response_template = getattr(tokenizer, "response_template", None) or {}
    learner = Learner(probe, eos, response_template.get("fields", {}))
    if settings.tool_format:
        return learner.around(by_hand, "tool_format")
    learnt = learner.learn(default=by_hand)
    if learnt.problem:
        logger.warning(
            "Model %r uses the generic tool format, because its own cannot be learnt from its "
            "template: %s. Set tool_format to choose another.",
            settings.name,
            learnt.problem,
        )
    return learnt


def _list_marker_tokens(tokenizer: Any) -> list[str]:
    """Lists the added tokens that can be markers.

    Some vocabularies also add ordinary text, such as runs of spaces."""
    tokens = tokenizer.added_tokens_decoder.values()
    return [
        t.content for t in tokens if t.special or t.content[:1] + t.content[-1:] in ("<>", "[]")
    ]
