"""Decides which replies run on a model's replica now. It does no I/O."""
