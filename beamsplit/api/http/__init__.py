"""What every protocol needs from HTTP: keys, bodies, errors and event streams."""
