"""Rewrites a JSON schema into one that llguidance can compile."""
