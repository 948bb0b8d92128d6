"""The swap of gRPC's reader, against the installed grpcio and the loop that Serve runs."""

import asyncio
import subprocess
import sys

import grpc
import uvloop

from deployments.internals.grpc import read_wakeups_together
from tests.servers import ROOT


async def swapped():
    return read_wakeups_together()


async def echo(request, _):
    return request


async def burst():
    server = grpc.aio.server()
    methods = {"echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    elsewhere, here = await asyncio.to_thread(uvloop.run, swapped()), await swapped()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        sent = [b"%d" % count for count in range(500)]
        echoed = await asyncio.gather(*map(channel.unary_unary("/test/echo"), sent))
    await server.stop(None)
    print(f"{elsewhere=} {here=} whole={echoed == sent}")


def test_only_grpcs_own_loop_swaps_the_reader_and_no_event_is_lost():
    # gRPC's poller is global, and its threads make a later fork unsafe.
    command = [sys.executable, "-m", "tests.unit.deployments.internals.test_grpc"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    assert printed.strip() == "elsewhere=False here=True whole=True"


if __name__ == "__main__":
    uvloop.run(burst())
