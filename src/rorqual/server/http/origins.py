"""Parses the values of `Host` and `Origin` headers, and those of `--allowed-origins`."""

import ipaddress
import re
from typing import NamedTuple

from rorqual.errors import ConfigError

DEFAULT_PORTS = {"http": 80, "https": 443}

_AUTHORITY_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::(?P<port>[0-9]{0,5}))?")
# Extensions and desktop applications have schemes of their own, as in chrome-extension://ID, app://. and file://.
_CUSTOM_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]*")


class Authority(NamedTuple):
    """The host is in lower case, and an IPv6 address is in its shortest form, without brackets."""

    host: str
    port: int | None


def parse_authority(text: str) -> Authority | None:
    """Parses `HOST` or `HOST:PORT`, and returns None for anything else."""
    found = _AUTHORITY_PATTERN.fullmatch(text.lower())
    if found is None:
        return None
    try:
        host = found["name"] or str(ipaddress.IPv6Address(found["ipv6"]))
    except ValueError:
        return None
    return Authority(host, int(found["port"]) if found["port"] else None)


def parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns None for a name. An IPv4 address in IPv6's notation counts as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return address.ipv4_mapped or address
    return address


def is_loopback(host: str) -> bool:
    address = parse_ip_address(host)
    return address is not None and address.is_loopback


def normalize_origin(text: str) -> str:
    """Spells a value of `--allowed-origins` as a browser sends it, since CORS compares origins as text."""
    if text in ("*", "null"):
        return text
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    rest = rest.removesuffix("/")
    if scheme in DEFAULT_PORTS:
        if authority := parse_authority(_to_punycode(rest)):
            host = f"[{authority.host}]" if ":" in authority.host else authority.host
            port = "" if authority.port in (None, DEFAULT_PORTS[scheme]) else f":{authority.port}"
            return f"{scheme}://{host}{port}"
    elif "://" in text and _CUSTOM_ORIGIN_PATTERN.fullmatch(f"{scheme}://{rest}"):
        return f"{scheme}://{rest}"
    raise ConfigError(f"--allowed-origins {text} is not an origin: give SCHEME://HOST[:PORT] with no path, or only *")


def _to_punycode(authority: str) -> str:
    if authority.isascii():
        return authority
    host, colon, port = authority.partition(":")
    try:
        return host.encode("idna").decode() + colon + port
    except UnicodeError:
        return authority
