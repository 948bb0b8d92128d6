"""The path of a request to embed or to rerank. `tasks.py` tells it."""
