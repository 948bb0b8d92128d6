"""How more models than GPUs share them, each for a time slice."""
