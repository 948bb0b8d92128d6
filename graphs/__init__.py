"""Wiring: settings in, a bound Serve application out."""

import beamsplit  # noqa: F401  It keeps moved names importable.
