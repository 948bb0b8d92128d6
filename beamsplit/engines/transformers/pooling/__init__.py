"""Runs embedding models and rerankers."""
