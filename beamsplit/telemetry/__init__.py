"""What is recorded about each request: a log line, and a span if it is traced."""
