"""Ray Serve deployments: resources and lifecycle round the logic in `beamsplit`."""
