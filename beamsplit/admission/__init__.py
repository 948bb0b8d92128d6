"""Decides whether and when a request may run: teams, their limits, and each model's queue."""
