"""Who may use the server: operators' keys, and the teams file."""
