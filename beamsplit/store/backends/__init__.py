"""Where the store keeps its rows and its files."""
