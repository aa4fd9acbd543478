"""A job's servers listen on ports that the system chose, so they are listed in torch's store."""

from __future__ import annotations

import contextlib
import socket

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os.address import format_address, parse_address
from stateless_pg._store.torch_store import Store, TCPStore, open_client, without_prefixes

_KEY = "stateless_pg/servers"
#: Where a group that is forming over a store has its name and then its address.
_FORMING = "/stateless_pg/address"
_EVERY_INTERFACE = "0.0.0.0"


def publish(store: Store, address: str) -> None:
    if isinstance(store := without_prefixes(store), TCPStore):
        with contextlib.suppress(RuntimeError):  # the store's host may have finished already
            store.append(_KEY, f"{address} ")  # type: ignore[attr-defined]


def servers_of(address: str, seconds: float) -> list[str]:
    """Those of the job whose `TCPStore` is at `address`. Some may have ended."""
    (host, port), deadline = parse_address(address), Deadline(seconds)

    def check() -> None:
        if deadline.passed():
            raise Failure(Cause("timeout", f"no TCPStore answered there in {seconds:g} s"))

    with Call("status", f"torch's store at {address}"):
        try:
            socket.create_connection((host, port), seconds).close()  # torch would keep trying
            found = _listed(open_client(host, port, seconds, check))
        except Failure:
            raise
        except (OSError, RuntimeError) as error:
            raise Failure(Cause("rendezvous", str(error).partition("\n")[0])) from None
    places = map(parse_address, dict.fromkeys(found))
    return [format_address(host if ip == _EVERY_INTERFACE else ip, port) for ip, port in places]


def _listed(store: Store) -> list[str]:
    found = store.get(_KEY).decode().split() if store.check([_KEY]) else []
    for key in getattr(store, "list_keys", list)():  # from torch 2.10
        if key.endswith(_FORMING):
            found += store.get(key).decode().split()[1:2]
    return found
