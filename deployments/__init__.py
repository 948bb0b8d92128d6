"""Ray Serve deployments: resources and lifecycle around the logic in `beamsplit`."""

import beamsplit  # noqa: F401  It keeps moved names importable.
