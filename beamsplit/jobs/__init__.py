"""Batches and background replies: requests that run with no connection, under a lease."""
