"""Finds the requests that crash replicas, and shares what was found."""
