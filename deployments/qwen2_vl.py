"""The deployment for Qwen2-VL and Qwen2.5-VL."""

from deployments.model import ModelReplica


class Qwen2VLModel(ModelReplica):
    # A photo takes about 1,200 tokens, but these models keep few key-value heads.
    capacity = 64
