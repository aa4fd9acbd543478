"""`StatelessProcessGroup`: objects, barriers and membership."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from socket import socket as Socket
from typing import Any, Literal, NoReturn, TypeVar, overload

from stateless_pg._core import arguments
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg._core.failure import Failure, abort_reason
from stateless_pg._group import rendezvous
from stateless_pg._group.client import join
from stateless_pg._group.client.join import Joined
from stateless_pg._group.client.member import Member, collective, describe_group
from stateless_pg._group.client.objects import Objects
from stateless_pg._group.client.resumable import ResumableLifeline
from stateless_pg._group.client.store import GroupStore
from stateless_pg._group.launchers import Launch, read_launch
from stateless_pg._group.protocol import auth
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import ANY, GROW, NOBODY, SPLIT_FORMED, STILL_USABLE
from stateless_pg._group.server import server
from stateless_pg._group.vllm_compat import StoreTensors
from stateless_pg._os import sockets
from stateless_pg._os.address import format_address, parse_address, parse_host, parse_port
from stateless_pg._store.torch_store import Store
from stateless_pg._work import Work

_G = TypeVar("_G", bound="StatelessProcessGroup")


class StatelessProcessGroup(StoreTensors):
    """A group of processes or threads that shares no state with any other group.

    Make one with `create`, `join` or `from_env`. The constructor is for ranks that already share
    a torch `Store`: rank 0 starts a server, and the store only carries its address.

    Timeouts are seconds or a `timedelta`. `math.inf` waits for ever, but still notices deaths.
    With `async_op=True`, an object call or `barrier` returns a `Work` at once.
    `data_expiration_seconds` and `socket` are accepted, as vLLM's callers pass them, and unused.
    """

    socket: Socket | None = None

    def __init__(
        self,
        rank: int,
        world_size: int,
        store: Store,
        data_expiration_seconds: float = 3600,
        socket: Socket | None = None,
        *,
        timeout: Timeout = 300,
        bind_host: str | None = None,
        token: str | bytes | None = None,
        allow_pickle: bool = False,
    ) -> None:
        size = arguments.world_size(world_size)
        rank = arguments.rank(rank, size)
        if not isinstance(store, Store):
            raise TypeError(f"store must be a torch.distributed.Store, not {store!r}")
        options = bind_host, token, allow_pickle
        self._over_store(store, Launch(rank, size), to_seconds(timeout), *options)
        self._given_store: Store | None = store

    def _over_store(
        self,
        store: Store,
        launch: Launch,
        seconds: float,
        bind_host: str | None,
        token: str | bytes | None,
        allow_pickle: bool,
    ) -> None:
        host = None if bind_host is None else parse_host(bind_host)
        secret, deadline = auth.find_token(token), Deadline(seconds)
        with Call("joining", "a group over a store"):
            joined, address = rendezvous.through_store(store, launch, host, secret, deadline)
        self._take_place(joined, address, secret, seconds, allow_pickle)
        # Nobody may come back to the store for another group until rank 0 has cleared the address.
        self._meet_or_close("joining", deadline, self)

    @classmethod
    def create(
        cls: type[_G],
        host: str,
        port: int | str,
        rank: int,
        world_size: int,
        data_expiration_seconds: float = 3600,
        store_timeout: Timeout = 300,
        listen_socket: Socket | None = None,
        *,
        timeout: Timeout | None = None,
        bind_host: str | None = None,
        token: str | bytes | None = None,
        allow_pickle: bool = False,
    ) -> _G:
        """Form a group whose rank 0 listens on `host:port`, and return once all have joined.

        `timeout` (or `store_timeout`) bounds joining and is the default for later calls. Rank 0
        binds `bind_host` in place of `host`, or takes over `listen_socket`, a bound TCP socket.
        `data_expiration_seconds` is accepted and unused: a value goes when it has been read.
        """
        seconds = to_seconds(store_timeout if timeout is None else timeout)
        size = arguments.world_size(world_size)
        launch = Launch(arguments.rank(rank, size), size, parse_host(host), parse_port(port))
        return cls._create(launch, seconds, listen_socket, bind_host, token, allow_pickle)

    @classmethod
    def _create(
        cls: type[_G],
        launch: Launch,
        seconds: float,
        listen_socket: Socket | None,
        bind_host: str | None,
        token: str | bytes | None,
        allow_pickle: bool,
    ) -> _G:
        host, port = launch.host, launch.port
        bind = None if bind_host is None else parse_host(bind_host)
        secret, deadline = auth.find_token(token), Deadline(seconds)
        given = listen_socket if launch.rank == 0 else None
        if given is not None:
            sockets.check_listen_socket(given)
        elif port == 0 and launch.world_size > 1:
            raise ValueError(
                "create() cannot tell the other ranks a port that the system chose; pass "
                "listen_socket, or start a RendezvousServer on port 0 and join() it"
            )
        request = join.join_request("", launch.world_size, launch.rank, deadline, launch.job)
        with Call("create", describe_group("", format_address(host, port))):
            if launch.rank:
                joined = rendezvous.by_address(host, port, request, secret, deadline)
            else:
                ref = (
                    rendezvous.start_server(launch, bind, secret, deadline)
                    if given is None
                    else server.start_on(given, secret)
                )
                joined = rendezvous.as_host(ref, request, deadline)
        address = format_address(host, port or joined.endpoint.port)
        return cls._of(joined, address, secret, seconds, allow_pickle)

    @classmethod
    def join(
        cls: type[_G],
        address: str,
        name: str = "",
        world_size: int | None = None,
        rank: int | None = None,
        *,
        timeout: Timeout = 300,
        token: str | bytes | None = None,
        allow_pickle: bool = False,
    ) -> _G:
        """Join the group `name` on the server at `address`, which may not have started yet.

        With no `rank`, the server assigns one. If a group of that name has formed already, this
        waits for the next. With no `world_size`, it waits for the group to admit it by `grow`.
        """
        host, port = parse_address(address)
        address = format_address(host, port)
        name = name if world_size is None and name == "" else arguments.group_name(name)
        secret, deadline = auth.find_token(token), Deadline(to_seconds(timeout))
        if world_size is not None:
            size = arguments.world_size(world_size)
            rank = None if rank is None else arguments.rank(rank, size)
            request = join.join_request(name, size, rank, deadline, {})
        elif rank is None:
            request = ["enlist", name]
        else:
            raise ValueError("a rank needs a world_size; a newcomer gets its rank from grow()")
        with Call("join", describe_group(name, address)):
            joined = rendezvous.by_address(host, port, request, secret, deadline)
        return cls._of(joined, address, secret, deadline.seconds, allow_pickle)

    @classmethod
    def from_env(
        cls: type[_G],
        *,
        timeout: Timeout = 300,
        bind_host: str | None = None,
        token: str | bytes | None = None,
        allow_pickle: bool = False,
    ) -> _G:
        """All that torchrun, Slurm or an MPI started; with no launcher, a world of one."""
        launch, seconds = read_launch(os.environ), to_seconds(timeout)
        options = bind_host, token, allow_pickle
        if launch.agent_prefix is None:
            return cls._create(launch, seconds, None, *options)
        with Call("from_env", f"torchrun's store at {format_address(launch.host, launch.port)}"):
            store = rendezvous.agent_store(launch.host, launch.port, launch.agent_prefix, seconds)
        group = cls.__new__(cls)
        cls._over_store(group, store, launch, seconds, *options)
        return group

    @classmethod
    def _of(
        cls: type[_G],
        joined: Joined,
        address: str,
        token: bytes | None,
        seconds: float,
        pickles: bool,
    ) -> _G:
        return cls._take_place(cls.__new__(cls), joined, address, token, seconds, pickles)

    def _take_place(
        self: _G, joined: Joined, address: str, token: bytes | None, seconds: float, pickles: bool
    ) -> _G:
        self._member = Member(
            self, joined, token, address, seconds, partial(server.wait_idle_at, joined.endpoint)
        )
        self._address = address
        self._timeout = seconds
        self._allow_pickle = bool(pickles)
        self._objects = Objects(self._member, self._allow_pickle)
        self._local_rank: int = joined.membership["local_rank"]
        self._parent_ranks: list[int | None] | None = joined.membership["parent_ranks"]
        self._name: str = joined.membership["lineage"]
        self._given_store = None
        self._own_store = GroupStore(self._member, seconds)
        return self

    @property
    def rank(self) -> int:
        return self._member.rank

    @property
    def world_size(self) -> int:
        return self._member.world_size

    @property
    def local_rank(self) -> int:
        """This member's position among the members on its host."""
        return self._local_rank

    @property
    def address(self) -> str:
        """The server's 'host:port'."""
        return self._address

    @property
    def name(self) -> str:
        """What a newcomer gives to `join`. It is empty for a group that `create` made."""
        return self._name

    @property
    def parent_ranks(self) -> list[int | None] | None:
        """Each member's rank in the group that this came from, and None for a newcomer."""
        return self._parent_ranks and list(self._parent_ranks)

    @property
    def store(self) -> Store:
        """A torch `Store` that the members share, for keys of the caller's own."""
        line = self._member.lifeline
        closed = line.cause if line.cause and line.cause.kind == "closed" else None
        if cause := closed or (None if self._given_store else line.lost):
            self._call("store").failed(Failure(cause))
        return self._given_store or self._own_store

    @store.setter
    def store(self, store: None) -> None:
        """Callers of vLLM's group tear it down so. It only lets go of one that was given."""
        if store is not None:
            raise ValueError("a group's store cannot be replaced; make a new group over that store")
        self._given_store = None

    @collective
    def broadcast_obj(
        self, obj: Any, src: int, *, timeout: Timeout | None = None, async_op: bool = False
    ) -> Any:
        """Return `src`'s `obj` on every rank. The other ranks' `obj` is ignored."""
        return self._broadcast("broadcast_obj", obj, src, timeout, async_op)

    @overload
    def all_gather_obj(
        self, obj: Any, *, timeout: Timeout | None = None, async_op: Literal[False] = False
    ) -> list[Any]: ...
    @overload
    def all_gather_obj(
        self, obj: Any, *, timeout: Timeout | None = None, async_op: Literal[True]
    ) -> Work: ...
    @collective
    def all_gather_obj(
        self, obj: Any, *, timeout: Timeout | None = None, async_op: bool = False
    ) -> Any:
        """Return every rank's `obj`, in rank order."""
        deadline = self._deadline(timeout)
        try:
            self._member.check()
            return self._gather_everywhere("all_gather_obj", obj, deadline, async_op)
        except BaseException as error:
            self._call("all_gather_obj").failed(error)
            raise

    @overload
    def gather_obj(
        self,
        obj: Any,
        dst: int,
        *,
        timeout: Timeout | None = None,
        async_op: Literal[False] = False,
    ) -> list[Any] | None: ...
    @overload
    def gather_obj(
        self, obj: Any, dst: int, *, timeout: Timeout | None = None, async_op: Literal[True]
    ) -> Work: ...
    @collective
    def gather_obj(
        self, obj: Any, dst: int, *, timeout: Timeout | None = None, async_op: bool = False
    ) -> Any:
        """Return every rank's `obj` on `dst`, in rank order, and None on the others."""
        objects, size = self._objects, self.world_size
        dst = arguments.rank(dst, size, "dst")
        call, deadline = f"gather_obj(dst={dst})", self._deadline(timeout)
        owner = self if async_op else None
        with self._call(call):
            if dst != self.rank:
                messages = {ANY: objects.encode(obj)}
                return objects.collective(call, deadline, owner, _nothing, messages)
            result = partial(objects.decode_all, obj)
            others = [rank for rank in range(size) if rank != dst]
            return objects.collective(call, deadline, owner, result, {}, others)

    @collective
    def scatter_obj(
        self,
        objs: Sequence[Any] | None,
        src: int,
        *,
        timeout: Timeout | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return item `rank` of `src`'s `objs`. The other ranks' `objs` is ignored."""
        src = arguments.rank(src, self.world_size, "src")
        call, deadline = f"scatter_obj(src={src})", self._deadline(timeout)
        objects, owner = self._objects, self if async_op else None
        with self._call(call):
            if src != self.rank:
                result = objects.decode_one
                return objects.collective(call, deadline, owner, result, {}, [src], self.rank)
            if not isinstance(objs, Sequence) or isinstance(objs, str | bytes):
                raise TypeError(f"objs must be a list on rank {src}, not a {type(objs).__name__}")
            if len(objs) != self.world_size:
                raise ValueError(f"objs has {len(objs)} items for {self.world_size} ranks")
            messages = {r: objects.encode(obj) for r, obj in enumerate(objs) if r != src}
            own = objs[src]
            return objects.collective(call, deadline, owner, lambda _: own, messages)

    @overload
    def barrier(
        self, timeout: Timeout | None = None, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def barrier(self, timeout: Timeout | None = None, *, async_op: Literal[True]) -> Work: ...
    @collective
    def barrier(self, timeout: Timeout | None = None, *, async_op: bool = False) -> Any:
        """Return once every rank has called it."""
        deadline = self._deadline(timeout)
        if not async_op:
            return self._meet("barrier", deadline)
        with self._call("barrier"):
            return self._objects.collective("barrier", deadline, self, _nothing, {})

    @overload
    def send_obj(
        self,
        obj: Any,
        dst: int,
        *,
        timeout: Timeout | None = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send_obj(
        self, obj: Any, dst: int, *, timeout: Timeout | None = None, async_op: Literal[True]
    ) -> Work: ...
    def send_obj(
        self, obj: Any, dst: int, *, timeout: Timeout | None = None, async_op: bool = False
    ) -> Work | None:
        """Leave `obj` on the server for `dst`. It waits only while 256 MiB are unread there."""
        dst, deadline = arguments.rank(dst, self.world_size, "dst"), self._deadline(timeout)
        call = f"send_obj(dst={dst})"
        with self._call(call):
            return self._objects.send(call, deadline, self if async_op else None, obj, dst)

    def recv_obj(
        self, src: int | None, *, timeout: Timeout | None = None, async_op: bool = False
    ) -> Any:
        """Return the next object from `src`. If it times out or refuses it, nothing is lost.

        With None, return `(src, obj)` for the oldest message from any rank. That raises
        `PeerLostError` once for each rank that dies, and always when no other rank remains.
        """
        return self._receive("recv_obj", src, timeout, _same, async_op)

    def subgroup(self: _G, ranks: Iterable[int], *, timeout: Timeout | None = None) -> _G:
        """A group of `ranks`, numbered in that order. Only they call it."""
        members = arguments.subgroup_ranks(ranks, self.world_size, self.rank)
        with self._call("subgroup"):
            return self._derive("subgroup", self._deadline(timeout), members)

    @collective
    def split(
        self: _G, color: int | str | None, key: int = 0, *, timeout: Timeout | None = None
    ) -> _G | None:
        """A group for each `color`, ordered by `key` and then rank. All call it; None opts out."""
        choice, deadline = arguments.choice(color, key), self._deadline(timeout)
        ranks = arguments.same_color(self._all_gather("split", choice, deadline.seconds), self.rank)
        with self._call("split"):
            try:
                part = self._derive("subgroup", deadline, ranks) if ranks else None
            except Failure as failure:
                raise Failure(self._member.lifeline.fail(failure.cause, patience=0)) from None
        # Otherwise a rank could return, and end the server, before another colour had formed.
        self._meet_or_close(SPLIT_FORMED, deadline, part)
        return part

    def shrink(self: _G, *, timeout: Timeout | None = None) -> _G:
        """After a failure, a new group of the ranks that call this in time, in their old order.

        Its `parent_ranks` are their old ranks. It waits for every rank that is still connected,
        until the first caller's timeout runs out.
        """
        self._member.told.note()
        with Call("shrink", self._member.label):
            return self._derive("shrink", self._deadline(timeout))

    @collective
    def grow(self: _G, count: int | None = None, *, timeout: Timeout | None = None) -> _G:
        """A new group of these members, with their ranks, and newcomers. All members call it.

        It waits for `count` newcomers, or admits whoever is waiting, and with none returns this
        group. A newcomer calls `join` with no world size. This group stays usable.
        """
        count = None if count is None else arguments.newcomers(count, self.world_size)
        member, deadline = self._member, self._deadline(timeout)
        call = f"{GROW}{'' if count is None else count})"
        self._meet(call, deadline, by_server=True)
        if not (member.found_newcomers if count is None else count):
            return self
        with self._call(call):
            try:
                return self._derive("grow", deadline.overtime(), member.lifeline.rounds, count)
            except Failure as failure:
                cause = failure.cause
                if cause != NOBODY and not cause.text.endswith(STILL_USABLE):
                    # Other members may have another outcome, so none can go on as if all agreed.
                    raise Failure(member.lifeline.fail(cause)) from None
                self._overhear(["not_grown", member.lifeline.rounds, cause.to_wire()])
                if cause != NOBODY:
                    raise
                return self

    def abort(self, reason: str = "no reason given") -> None:
        """Break the group: every member's pending and later calls raise `AbortedError`."""
        self._member.abort(str(reason))

    def close(self) -> None:
        """Leave the group and end its communicators. Calling it again does nothing.

        It first waits for asynchronous sends and collectives, and raises an error of theirs that
        nobody has waited for.
        """
        communicators = list(self._member.lifeline.dependents)
        self._member.close()
        self._given_store = None
        with Call("close", self._member.label):
            for communicator in communicators:
                communicator.check_outputs()
            if error := self._member.lanes.last_report():
                raise error

    def __enter__(self: _G) -> _G:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if reason := abort_reason(error):
            self.abort(reason)
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a group cannot be pickled or copied; each process joins for itself")

    def __repr__(self) -> str:
        return (
            f"<StatelessProcessGroup rank {self.rank} of {self.world_size}, {self._member.label}>"
        )

    def _call(self, name: str) -> Call:
        return Call(name, self._member.label, self._member)

    def _deadline(self, timeout: Timeout | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else to_seconds(timeout))

    def _broadcast(
        self, name: str, obj: Any, src: int, timeout: Timeout | None, async_op: bool = False
    ) -> Any:
        member, objects, owner = self._member, self._objects, self if async_op else None
        if type(src) is not int or not 0 <= src < member.world_size:
            src = arguments.rank(src, member.world_size, "src")
        call, deadline = f"{name}(src={src})", self._deadline(timeout)
        try:
            if src != member.rank:
                return objects.collective(call, deadline, owner, objects.decode_one, {}, [src])
            member.check()
            messages = {ANY: objects.encode(obj)}
            return objects.collective(call, deadline, owner, lambda _: obj, messages)
        except BaseException as error:
            self._call(call).failed(error)
            raise

    def _receive(
        self,
        name: str,
        src: int | None,
        timeout: Timeout | None,
        use: Callable[[Any], Any],
        async_op: bool = False,
    ) -> Any:
        src = None if src is None else arguments.rank(src, self.world_size, "src")
        call, deadline = f"{name}(src={src})", self._deadline(timeout)
        with self._call(call):
            owner = self if async_op else None
            return self._objects.receive(call, deadline, owner, ANY if src is None else src, use)

    def _meet(self, call: str, deadline: Deadline, by_server: bool = False) -> None:
        try:
            self._member.collective(call, deadline, {}, (), ANY, 0, by_server)
        except BaseException as error:
            self._call(call).failed(error)
            raise

    def _meet_or_close(
        self, call: str, deadline: Deadline, new: StatelessProcessGroup | None
    ) -> None:
        """The caller never gets `new` if this fails, though the traceback would keep it open."""
        try:
            self._meet(call, deadline, by_server=True)
        except BaseException:
            if new is not None:
                new.close()
            raise

    def _all_gather(self, call: str, obj: Any, timeout: Timeout | None) -> list[Any]:
        deadline = self._deadline(timeout)
        with self._call(call):
            objects: list[Any] = self._gather_everywhere(call, obj, deadline)
            return objects

    def _gather_everywhere(
        self, call: str, obj: Any, deadline: Deadline, async_op: bool = False
    ) -> Any:
        objects, size, owner = self._objects, self._member.world_size, self if async_op else None
        result, messages = partial(objects.decode_all, obj), {ANY: objects.encode(obj)}
        return objects.collective(call, deadline, owner, result, messages, range(size))

    def _derive(self: _G, kind: str, deadline: Deadline, *fields: Any) -> _G:
        member = self._member
        request: Message = [kind, member.id, member.rank, *fields]
        joined = rendezvous.from_parent(member, request, deadline)
        joined.lifeline.told = member.told
        self._overhear(["derived", joined.membership])
        return self._of(joined, self._address, member.token, self._timeout, self._allow_pickle)

    def _overhear(self, notice: Message) -> None:
        if isinstance(line := self._member.lifeline, ResumableLifeline):
            line.overhear(notice)


def _nothing(received: object) -> None:
    return None


def _same(obj: Any) -> Any:
    return obj
