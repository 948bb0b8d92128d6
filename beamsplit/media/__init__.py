"""Turns a request's images and clips into pixels at a model's own size. See docs/media.md."""
