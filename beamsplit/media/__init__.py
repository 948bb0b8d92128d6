"""From an image or video source to pixels at the size that a model wants."""
