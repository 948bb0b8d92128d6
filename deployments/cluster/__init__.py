"""What is known of the cluster: one snapshot of it, and what follows from that snapshot."""
