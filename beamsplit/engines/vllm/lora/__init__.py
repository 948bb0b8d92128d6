"""Gives vLLM a model's LoRA adapters."""
