"""A request's place in its model's queue, and its passage through its team's limits."""
