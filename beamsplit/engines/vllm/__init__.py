"""vLLM, for GPUs."""
