"""Resolves each hub branch to one commit, so that replicas load the same files whenever they start.

The first replica to ask decides, and the cluster's key-value store keeps its answer. The answer
stands until the model's `revision` or `version` changes, or Serve is shut down.
"""

import logging

from beamsplit import hub
from beamsplit.settings import ModelSettings
from deployments.cluster.versions import digest
from deployments.internals.controller import get_controller_id
from deployments.internals.kv import read_key, write_key

logger = logging.getLogger(__name__)


def pin_revisions(model: ModelSettings) -> ModelSettings:
    """Gives the settings with a commit for each hub source. This blocks, and may ask the hub."""

    def pin(source: str, revision: str | None) -> str | None:
        if hub.is_folder(source):
            return revision
        key = f"commit/{get_controller_id()}/{digest([source, revision or 'main', model.version])}"
        if not read_key(key):
            write_key(key, hub.resolve_commit(source, revision).encode(), overwrite=False)
        commit = (read_key(key) or b"").decode()
        logger.info("Model %r reads %s at commit %s.", model.name, source, commit)
        return commit

    adapters = []
    for adapter in model.adapters:
        try:
            adapter = adapter.model_copy(update={"revision": pin(adapter.source, adapter.revision)})
        except (OSError, ValueError) as error:
            # An adapter's fault is its own. It is reported when the adapter is loaded.
            logger.debug("Adapter %r has no commit: %s", adapter.name, error)
        adapters.append(adapter)
    pinned = {"revision": pin(model.source, model.revision), "adapters": tuple(adapters)}
    if model.tokenizer:
        pinned["tokenizer_revision"] = pin(model.tokenizer, model.tokenizer_revision)
    return model.model_copy(update=pinned)
