"""Wiring: settings in, a bound Serve application out."""
