"""Who the teams are, and the limits and fair shares that all ingress replicas keep together."""
