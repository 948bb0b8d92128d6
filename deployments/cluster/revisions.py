"""Resolves each hub branch to one commit, so that replicas load the same files whenever they start.

The first replica to ask decides, and the cluster's key-value store keeps its answer. The answer
stands until the model's `revision` or `version` changes, or Serve is shut down.
"""

import logging
from collections.abc import Sequence

from beamsplit import hub
from beamsplit.settings import AdapterSettings, ModelSettings
from deployments.cluster.versions import digest
from deployments.internals.controller import get_controller_id
from deployments.internals.kv import read_key, write_key

logger = logging.getLogger(__name__)


def pin_revisions(model: ModelSettings) -> ModelSettings:
    """Gives the settings with a commit for each hub source. This blocks, and may ask the hub."""
    pinned: dict[str, object] = {
        "revision": _pin(model, model.source, model.revision),
        "adapters": pin_adapters(model, model.adapters),
    }
    if model.tokenizer:
        pinned["tokenizer_revision"] = _pin(model, model.tokenizer, model.tokenizer_revision)
    if model.draft:
        draft = model.engine_args["speculative_config"] | {"revision": _pin(model, *model.draft)}
        pinned["engine_args"] = model.engine_args | {"speculative_config": draft}
    return model.model_copy(update=pinned)


def pin_adapters(
    model: ModelSettings, adapters: Sequence[AdapterSettings]
) -> tuple[AdapterSettings, ...]:
    def pin(adapter: AdapterSettings) -> AdapterSettings:
        try:
            commit = _pin(model, adapter.source, adapter.revision)
        except (OSError, ValueError) as error:
            # An adapter's fault is its own. It is reported when the adapter is loaded.
            logger.debug("Adapter %r has no commit: %s", adapter.name, error)
            return adapter
        return adapter.model_copy(update={"revision": commit})

    return tuple(map(pin, adapters))


def _pin(model: ModelSettings, source: str, revision: str | None) -> str | None:
    if hub.is_folder(source):
        return revision
    key = f"commit/{get_controller_id()}/{digest([source, revision or 'main', model.version])}"
    if not read_key(key):
        write_key(key, hub.resolve_commit(source, revision).encode(), overwrite=False)
    commit = (read_key(key) or b"").decode()
    logger.info("Model %r reads %s at commit %s.", model.name, source, commit)
    return commit
