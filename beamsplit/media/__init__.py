"""From what a client names to pixels at a model's own size. docs/media.md is the manual."""
