"""The path of a request to embed or to rerank. `Gateway.pool` runs its steps."""
