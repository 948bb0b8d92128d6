"""Chooses the size and the frames that a model gets, and counts their tokens."""
