"""Turns the grammar that a client gives a custom tool into rules for its calls."""
