"""Gloo's sockets, which torch gives us no handle on. They are known by where the ranks listen.

Only this module reads Gloo's own formats. If they change, what it does is left undone.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator

#: An IP address and a port.
Listener = tuple[str, int]

_SIZE = struct.Struct("=Q")
_IP_IN_SOCKADDR = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


def announced_in(value: bytes) -> Listener | None:
    """A rank publishes its host name and then a sockaddr, each after its size."""
    with contextlib.suppress(struct.error, KeyError, ValueError):
        sockaddr = value[2 * _SIZE.size + _SIZE.unpack_from(value)[0] :]
        family, port = struct.unpack_from("=H", sockaddr)[0], int.from_bytes(sockaddr[2:4], "big")
        return socket.inet_ntop(family, sockaddr[_IP_IN_SOCKADDR[family]]), port
    return None


@contextlib.contextmanager
def standing_in_for_peers(own: Listener | None, world_size: int) -> Iterator[None]:
    """Gloo cannot be told to stop waiting for a peer to connect, so connect in the peer's name."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            for rank in range(world_size):
                if own:
                    caller = cleanup.enter_context(socket.create_connection(own, timeout=0.1))
                    caller.sendall(_SIZE.pack(rank))
        yield
