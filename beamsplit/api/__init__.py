"""HTTP only: each protocol is translated to and from the pipeline."""
