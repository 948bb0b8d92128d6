"""The logic of Beamsplit, in plain Python that never imports Ray."""
