"""transformers, for any device."""
