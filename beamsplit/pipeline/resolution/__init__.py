"""From the name in a request to the models that may answer it."""
