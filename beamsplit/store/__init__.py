"""What outlives a request: stored responses, and the state that ingress replicas share."""
