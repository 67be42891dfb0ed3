"""Connects the workers to rank 0 when torchrun has started the ranks, possibly on several machines.

Rank 0 listens on a TCP port, and puts the port and a random secret in torchrun's store. Each worker connects and sends
the secret and its rank. The port is open only until every worker has done so.
"""

import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any

from rorqual.errors import ConfigError, EngineError
from rorqual.parallel.rendezvous import Rendezvous

# torchrun starts the ranks together, so this only has to cover their imports.
_CONNECT_TIMEOUT_S = 300
_HANDSHAKE_TIMEOUT_S = 5
_RANK_DIGITS = 8

# Keys of torchrun's store.
_NUM_ENGINES_KEY = "engines"
_PORT_AND_SECRET_KEY = "leader"


def accept_workers(store: Any, rendezvous: Rendezvous) -> Iterator[tuple[int, socket.socket]]:
    """Runs on rank 0, and yields the rank and socket of each worker as it connects."""
    if store.add(_NUM_ENGINES_KEY, 1) > 1:
        raise ConfigError("under torchrun, the ranks serve one engine and end with it")

    secret = secrets.token_hex(16)
    missing_ranks = set(range(1, rendezvous.world_size))
    host = "127.0.0.1" if rendezvous.is_single_node else ""
    with socket.create_server((host, 0)) as listener:
        port = listener.getsockname()[1]
        store.set(_PORT_AND_SECRET_KEY, f"{port} {secret}")
        listener.settimeout(_CONNECT_TIMEOUT_S)
        while missing_ranks:
            try:
                channel, _ = listener.accept()
            except TimeoutError:
                raise EngineError(f"rank {min(missing_ranks)} did not connect within {_CONNECT_TIMEOUT_S} s") from None
            rank = _read_handshake(channel, secret)
            if rank is None or rank not in missing_ranks:
                channel.close()
                continue
            missing_ranks.remove(rank)
            yield rank, channel


def connect_to_rank_zero(store: Any, rendezvous: Rendezvous) -> socket.socket:
    """Runs on a worker, and returns its socket to rank 0."""
    port, secret = store.get(_PORT_AND_SECRET_KEY).decode().split()
    host = "127.0.0.1" if rendezvous.is_single_node else os.environ["MASTER_ADDR"]
    channel = socket.create_connection((host, int(port)))
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.sendall(f"{secret} {rendezvous.rank:0{_RANK_DIGITS}}".encode())
    return channel


def _read_handshake(channel: socket.socket, secret: str) -> int | None:
    """Returns the peer's rank and makes its socket ready for use, or returns None if the handshake is invalid."""
    handshake_bytes = len(secret) + len(" ") + _RANK_DIGITS
    channel.settimeout(_HANDSHAKE_TIMEOUT_S)
    try:
        received_secret, rank = channel.recv(handshake_bytes, socket.MSG_WAITALL).split()
        if not secrets.compare_digest(received_secret, secret.encode()):
            return None
        channel.settimeout(None)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return int(rank)
    except (OSError, ValueError):
        return None
