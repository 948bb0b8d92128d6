"""What is recorded about each request: its log line, metrics, span and usage."""
