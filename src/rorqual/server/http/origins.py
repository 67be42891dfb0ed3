"""Parses the values of the `Host` and `Origin` headers, and of `--allowed-origins`."""

import ipaddress
import re
from typing import NamedTuple

from rorqual.errors import ConfigError

DEFAULT_PORTS = {"http": 80, "https": 443}

_AUTHORITY_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::(?P<port>[0-9]{0,5}))?")
# Browser extensions and desktop applications have their own schemes, as in chrome-extension://ID, app://. and file://.
_CUSTOM_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]*")


class Authority(NamedTuple):
    """The host and port of a URL. The host is in lower case, and an IPv6 address is compressed and has no brackets."""

    host: str
    port: int | None


def parse_authority(text: str) -> Authority | None:
    """Parses `HOST` or `HOST:PORT`, and returns None for anything else."""
    match = _AUTHORITY_PATTERN.fullmatch(text.lower())
    if match is None:
        return None
    try:
        host = match["name"] or str(ipaddress.IPv6Address(match["ipv6"]))
    except ValueError:
        return None
    port = int(match["port"]) if match["port"] else None
    return Authority(host, port)


def parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parses an IP address, and returns None for a host name. An IPv4-mapped IPv6 address is returned as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return address.ipv4_mapped or address
    return address


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback IP address. Names such as localhost are not resolved."""
    address = parse_ip_address(host)
    return address is not None and address.is_loopback


def normalize_origin(origin: str) -> str:
    """Rewrites a value of `--allowed-origins` the way a browser sends it, since CORS compares origins as text."""
    if origin in ("*", "null"):
        return origin
    scheme, separator, authority_text = origin.partition("://")
    scheme = scheme.lower()
    authority_text = authority_text.removesuffix("/")

    if scheme in DEFAULT_PORTS:
        if authority := parse_authority(_to_punycode(authority_text)):
            host = f"[{authority.host}]" if ":" in authority.host else authority.host
            port = "" if authority.port in (None, DEFAULT_PORTS[scheme]) else f":{authority.port}"
            return f"{scheme}://{host}{port}"
    elif separator and _CUSTOM_ORIGIN_PATTERN.fullmatch(f"{scheme}://{authority_text}"):
        return f"{scheme}://{authority_text}"
    raise ConfigError(f"--allowed-origins {origin} is not an origin: give SCHEME://HOST[:PORT] with no path, or only *")


def _to_punycode(authority: str) -> str:
    """Converts an internationalized host name to ASCII. An invalid name is returned as is, and then fails to parse."""
    if authority.isascii():
        return authority
    host, colon, port = authority.partition(":")
    try:
        return host.encode("idna").decode() + colon + port
    except UnicodeError:
        return authority
