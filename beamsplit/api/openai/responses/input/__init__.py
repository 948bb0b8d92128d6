"""A request's `input`: its items, their parts, and the messages that they make."""
