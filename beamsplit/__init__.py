"""The logic of Beamsplit, in plain Python that never imports Ray."""

from beamsplit.moved import keep_old_paths

keep_old_paths()
