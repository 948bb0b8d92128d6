"""Turns Office files into Markdown. Only the worker process may import these modules."""
