"""How a change of config restarts only what it changed, and fails no request."""
