"""Agents that hold conversations through the Responses API."""
