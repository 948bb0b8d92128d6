"""How the ingress reaches the other replicas."""
