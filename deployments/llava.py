"""The deployment for LLaVA-1.5, NeXT and OneVision."""

from deployments.model import ModelReplica


class LlavaModel(ModelReplica):
    # A NeXT photo takes up to 2,928 tokens, so a 24 GB GPU's cache holds few.
    capacity = 16
