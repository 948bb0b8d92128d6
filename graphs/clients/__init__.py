"""The commands that call a running server."""
