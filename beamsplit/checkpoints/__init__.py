"""What each of a checkpoint's small files says. `beamsplit.checkpoint` puts them together."""
