"""The ways into a group. Each returns a place in one, and the address to show for it."""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client import join
from stateless_pg._group.client.join import Joined
from stateless_pg._group.client.member import Member
from stateless_pg._group.launchers import Launch
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.server import server
from stateless_pg._os import lifetime, listening
from stateless_pg._os.address import Endpoint, format_address, parse_address, resolve
from stateless_pg._store.torch_store import PrefixStore, Store, open_client, stalled, tcp_host_of

ADDRESS_KEY = "stateless_pg/address"
#: Published in place of a host, it says to go wherever the reader reaches the store.
_BESIDE_THE_STORE = "0.0.0.0"


def by_address(
    host: str, port: int, request: Message, token: bytes | None, deadline: Deadline
) -> Joined:
    known: list[Endpoint] = []

    def locate() -> tuple[Sequence[Endpoint], Message]:
        # Looked up on every attempt: a restarted host may come back at another address.
        try:
            known[:] = resolve(host, port, deadline)
        except ConnectionError:
            if not known:
                raise
        return known, request

    return join.enter(locate, token, deadline, hosts=(0,) if request[:2] == ["join", ""] else ())


def start_server(
    launch: Launch, bind_host: str | None, token: bytes | None, deadline: Deadline
) -> server.ServerRef:
    """Rank 0's, at the address that the other ranks were given."""
    if bind_host or launch.world_size == 1 or launch.one_host:
        endpoints = listening.look_up(bind_host or launch.host, launch.port, deadline)
    else:
        endpoints = listening.for_peers(launch.host, launch.port, deadline)
    try:
        return server.start(endpoints, token)
    except listening.PortTaken:
        join.announce_rival(endpoints, "", token, deadline.seconds)
        raise


def as_host(ref: server.ServerRef, request: Message, deadline: Deadline) -> Joined:
    """Join through this process's own server, and release the reference to it."""
    running = ref.server

    def locate() -> tuple[Sequence[Endpoint], Message]:
        if running.error:
            raise Failure(Cause("rendezvous", f"the server could not start: {running.error}"))
        return [running.endpoint], request

    try:
        joined = join.enter(locate, running.token, deadline, hosts=(0,))
    except BaseException as error:
        ref.release()
        cause = error.cause if isinstance(error, Failure) else None
        timeout = cause if cause and cause.kind == "timeout" else None
        if timeout and not running.store.started:
            raise stalled(deadline, "the store did not start", [0]) from None
        running.wait_idle()
        # Many systems resolve their own name to a loopback address.
        if timeout and running.endpoint.is_loopback:
            advice = f"; if some are on other hosts, pass bind_host, as {running.endpoint} is local"
            raise Failure(timeout._replace(text=timeout.text + advice)) from None
        raise
    ref.release()
    return joined


def through_store(
    store: Store,
    launch: Launch,
    bind_host: str | None,
    token: bytes | None,
    deadline: Deadline,
) -> tuple[Joined, str]:
    """Rank 0 starts a server and publishes its address in the caller's store."""

    def request(name: str) -> Message:
        return join.join_request(name, launch.world_size, launch.rank, deadline, launch.job)

    if launch.rank == 0:
        with _as_rendezvous_failure():
            host = bind_host or _own_endpoint(store, deadline).numeric_host()
        endpoints = listening.look_up(host, 0, deadline)
        if launch.one_host is False and not bind_host and endpoints[0].is_loopback:
            raise listening.only_local(launch.host, endpoints[0])
        ref = server.start(endpoints, token)
        endpoint = ref.server.endpoint
        try:
            with _as_rendezvous_failure():
                shown = _wildcard_as(store, deadline) if endpoint.is_wildcard else host
                address, name = format_address(shown, endpoint.port), secrets.token_hex(4)
                _refuse_rival(store, token, deadline)
                store.set(ADDRESS_KEY, f"{name} {address} {lifetime.network()}")
        except BaseException:
            ref.release()
            raise
        try:
            return as_host(ref, request(name), deadline), address
        finally:
            # Emptied rather than deleted: a reader then never finds it gone, and waits in `get`.
            with contextlib.suppress(RuntimeError):
                store.set(ADDRESS_KEY, "")
                store.check([ADDRESS_KEY])  # `set` is one-way, and a round trip shows it has landed
    found = ""

    def locate() -> tuple[Sequence[Endpoint], Message]:
        nonlocal found
        with _as_rendezvous_failure():
            published = _published(store)
        if not published:
            raise ConnectionError("rank 0 has not published an address in the store")
        name, host, port, network = published
        found, endpoints = format_address(host, port), resolve(host, port, deadline)
        if network not in ("", lifetime.network()) and endpoints[0].is_loopback:
            text = (
                f"rank 0 listens on {found}, which is local to its own host, as its name resolves "
                "to that there; give rank 0 its IP address as bind_host"
            )
            raise Failure(Cause("rendezvous", text, (0,)))
        return endpoints, request(name)

    return join.enter(locate, token, deadline, hosts=(0,)), found


def from_parent(parent: Member, request: Message, deadline: Deadline) -> Joined:
    line = parent.lifeline

    def require_open() -> None:
        closed = line.cause if line.cause and line.cause.kind == "closed" else None
        if cause := closed or line.lost:
            raise Failure(cause)

    def locate() -> tuple[Sequence[Endpoint], Message]:
        line.poll()
        require_open()
        if not line.is_reachable:
            raise ConnectionError("the server was lost, and the group has yet to resume")
        return [parent.endpoint], request

    require_open()  # before any lock: see _os/threads.py
    try:
        patient = bool(line.resume_within)
        return join.enter(locate, parent.token, deadline, line.hosts, patient=patient, parent=line)
    except Failure:
        if line.cause and line.cause.kind == "closed":  # by another thread
            raise Failure(line.cause) from None
        raise


def agent_store(host: str, port: int, prefix: str, seconds: float) -> Store:
    deadline = Deadline(seconds)

    def check() -> None:
        if deadline.out_of_grace():
            raise stalled(deadline, "the store is down, frozen or slow to open")

    return PrefixStore(f"stateless_pg/{prefix}", open_client(host, port, seconds, check))


def _published(store: Store) -> tuple[str, str, int, str] | None:
    """The name, host and port of the group that is forming, and if it matters, rank 0's network."""
    value = store.get(ADDRESS_KEY) if store.check([ADDRESS_KEY]) else b""
    if not value:
        return None
    name, _, rest = value.decode().partition(" ")
    address, _, network = rest.partition(" ")
    host, port = parse_address(address)
    if host == _BESIDE_THE_STORE and (where := tcp_host_of(store)):
        return name, where[0], port, ""
    return name, host, port, network


def _refuse_rival(store: Store, token: bytes | None, deadline: Deadline) -> None:
    """An address that is there already was left by a crash, or else is another rank 0's."""
    with contextlib.suppress(ValueError, ConnectionError):
        if published := _published(store):
            name, host, port, _ = published
            if join.announce_rival(resolve(host, port, deadline), name, token, deadline.seconds):
                text = (
                    "rank 0 was claimed twice: another group is forming over this store, at "
                    f"{format_address(host, port)}; give each a PrefixStore of its own"
                )
                raise Failure(Cause("rendezvous", text, (0,)))


def _own_endpoint(store: Store, deadline: Deadline) -> Endpoint:
    """This host's address on the way to the store's, which is where its peers can reach it."""
    host, port = tcp_host_of(store) or (socket.gethostname(), 9)
    endpoints = listening.look_up(host, port, deadline)
    endpoint = next((each for each in endpoints if each.family == socket.AF_INET), endpoints[0])
    return endpoint if endpoint.is_wildcard else endpoint.source()


def _wildcard_as(store: Store, deadline: Deadline) -> str:
    """The host to publish for a server on every interface. Names often resolve only at home."""
    if tcp_host_of(store) is None:
        return socket.gethostname()
    own = _own_endpoint(store, deadline)
    return _BESIDE_THE_STORE if own.is_wildcard or own.is_loopback else own.numeric_host()


@contextlib.contextmanager
def _as_rendezvous_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        text = f"cannot meet through the store: {str(error).partition(chr(10))[0]}"
        raise Failure(Cause("rendezvous", text)) from error
