"""Turns a request into the tokens and pixels that a model reads."""
