"""The endpoints that embed and rerank."""
