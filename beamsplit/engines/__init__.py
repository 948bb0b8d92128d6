"""Engines turn a `Generation` into `Delta`s. Only a model replica imports their libraries."""
