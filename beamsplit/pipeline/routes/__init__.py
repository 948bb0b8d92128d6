"""Routes: one name for several models."""
