"""What the tests share: inputs, oracles, stand-in servers and tiny checkpoints."""
