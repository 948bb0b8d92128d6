"""Ray Serve deployments: resources and lifecycle around the logic in `beamsplit`."""
