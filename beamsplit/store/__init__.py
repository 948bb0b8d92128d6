"""Stored responses: their format, and the places that can keep them."""
