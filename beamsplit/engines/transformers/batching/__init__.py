"""Runs many replies in one forward pass, each with its own KV cache."""
