"""How more models than GPUs take turns on them."""
