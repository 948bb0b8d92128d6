"""A Text Generation Inference server, over HTTP."""
