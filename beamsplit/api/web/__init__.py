"""Pages for a browser, the console's data, and the usage report."""
