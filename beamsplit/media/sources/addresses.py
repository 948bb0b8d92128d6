"""Guards against SSRF: the fetcher runs beside Ray's control ports, and must not reach them."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from aiohttp import ThreadedResolver
from aiohttp.abc import ResolveResult

from beamsplit.errors import InvalidRequest, quote

GLOBAL_UNICAST = ip_network("2000::/3")
NAT64 = ip_network("64:ff9b::/96")
# Python counts these as global: protocol assignments, 6to4 relays and Azure's host agent.
NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        return address in GLOBAL_UNICAST and address.is_global
    special = address.is_multicast or any(address in network for network in NOT_PUBLIC)
    return address.is_global and not special


class Guard(ThreadedResolver):
    """A resolver that returns only permitted addresses, which defeats DNS rebinding."""

    def __init__(self, allow: Iterable[str]) -> None:
        super().__init__()
        self._hosts = set()
        self._networks = []
        for entry in allow:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                self._hosts.add(_canonicalise(entry))

    def check_literal(self, host: str) -> None:
        """Checks a host that is written as an address, which aiohttp dials without its resolver."""
        if (":" in host or host.replace(".", "").isdigit()) and not self._permits(host):
            raise _make_refusal(host)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        if _canonicalise(host) in self._hosts:
            return results
        if permitted := [result for result in results if self._permits(result["host"])]:
            return permitted
        raise _make_refusal(host)

    def _permits(self, text: str) -> bool:
        try:
            address = ip_address(text)
        except ValueError:
            return False
        return is_public(address) or any(address in network for network in self._networks)


def _canonicalise(host: str) -> str:
    return host.lower().rstrip(".")


def _make_refusal(host: str) -> InvalidRequest:
    return InvalidRequest(
        f"{quote(host)} is not a public address; the operator can list it in media.fetch.allow"
    )
