"""From a request to its reply, with no HTTP and no Ray."""
