"""Files and batches. They run the lines of every protocol, so they may import them all."""
