"""What the Serve classes share: their options, their process settings and an engine's life."""
