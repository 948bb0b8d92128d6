"""Beamsplit beside vLLM's two front ends and Ray Serve LLM, each on a simulated GPU."""
