"""A job's servers listen on ports that the system chose, so they are listed in torch's store."""

from __future__ import annotations

import contextlib

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os.address import parse_address
from stateless_pg._store.torch_store import PrefixStore, Store, open_client, tcp_host_of

_KEY = "stateless_pg/servers"


def publish(store: Store, address: str) -> None:
    if tcp_host_of(store):
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        with contextlib.suppress(RuntimeError):  # the store's host may have finished already
            if address not in _listed(store):
                store.append(_KEY, f"{address} ")


def servers_of(address: str, seconds: float) -> list[str]:
    """Those of the job whose `TCPStore` is at `address`. Some may have ended."""
    deadline = Deadline(seconds)

    def check() -> None:
        if deadline.passed():
            raise Failure(Cause("timeout", f"it did not answer in {seconds:g} s"))

    with Call("status", f"torch's store at {address}"):
        return _listed(open_client(*parse_address(address), seconds, check))


def _listed(store: Store) -> list[str]:
    return list(dict.fromkeys(store.get(_KEY).decode().split())) if store.check([_KEY]) else []
