"""Sends Beamsplit's log records through Serve's handlers, which add the request's id."""

import logging


def log_through_serve() -> None:
    for package in ("beamsplit", "deployments"):
        logging.getLogger(package).parent = logging.getLogger("ray.serve")
