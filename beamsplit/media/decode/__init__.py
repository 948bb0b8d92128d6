"""Decodes images and clips to upright sRGB pixels."""
