"""Finds the bytes of an image or a clip: inline, in a shared folder, or at a URL."""
