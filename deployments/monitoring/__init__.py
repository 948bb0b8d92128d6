"""What the ingress and the autoscaler learn about replicas."""
