"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
from contextlib import contextmanager, suppress
from unittest import mock

from obstore.exceptions import BaseError
from obstore.store import from_url

from tests.servers import free_port, started
from tests.support.programs import find_program

SECRET = "test-secret"


@contextmanager
def s3_server(folder):
    """Serves s3://bucket, and points this process and its children at it."""
    identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    services = ("master", "volume", "filer", "s3")
    ports = {f"{each}.port{kind}": free_port() for each in services for kind in ("", ".grpc")}
    command = [find_program("weed", "s3", "seaweedfs"), "server", "-s3", "-s3.config=s3.json"]
    command += ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=1024"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    variables = {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ALLOW_HTTP": "true",
    }

    def takes_a_file():
        # SeaweedFS makes the bucket for an administrator's first write.
        with suppress(BaseError, OSError):
            return from_url("s3://bucket").put("ready", b"1")

    with started(command, cwd=folder) as process, mock.patch.dict(os.environ, variables):
        process.wait_until(takes_a_file, 180)
        yield


def upload(folder, url):
    for path in filter(lambda path: path.is_file(), folder.iterdir()):
        from_url(url).put(path.name, path)
    return url
