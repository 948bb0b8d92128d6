"""Every use of a private name of Ray, gRPC or uvicorn, and every match on the text that they write.

The tests in tests/unit/deployments/internals fail when an upgrade removes something used here.
"""
