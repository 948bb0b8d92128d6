"""The deployment for a model that reads only text."""

from deployments.model import ModelReplica


class TextModel(ModelReplica):
    # Chat turns are short, so a GPU's cache holds many.
    capacity = 128
