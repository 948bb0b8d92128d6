"""Real embedding models, a cross-encoder and adapters, on both engines, against their makers."""
