"""Real torch process groups that know nothing of torch's default group."""

from __future__ import annotations

import secrets
import socket
import weakref

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import ProcessGroup

from stateless_pg._comm import connect_gloo, cuda, live_groups
from stateless_pg._core.deadline import Deadline, Timeout, for_torch, to_seconds
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import name_ranks
from stateless_pg._group import Bootstrap, GroupBootstrap, PeerMonitor, StatelessProcessGroup
from stateless_pg._store.torch_store import Store
from stateless_pg.integrations.torch_distributed._engine import Engine
from stateless_pg.integrations.torch_distributed._process_group import NAME, ProcessGroupStateless

_CALL = "to_process_group"
_TORCH_DEFAULT_SECONDS = {"gloo": 1800.0, "nccl": 600.0, NAME: 1800.0}
_GLOO_THREADS = 2


class _Origin:
    """What a torch group was made from. Its store lives only as long as that group does."""

    def __init__(self, group: StatelessProcessGroup, store: Store, name: str | None) -> None:
        self.group = group
        self.store = store
        self.name = name
        self.owned = False


# A ProcessGroup takes no attributes, so what it must keep alive is kept beside it.
_origins: weakref.WeakKeyDictionary[ProcessGroup, _Origin] = weakref.WeakKeyDictionary()


def stateless_init_torch_distributed_process_group(
    host: str,
    port: int | str,
    rank: int,
    world_size: int,
    backend: str,
    group_name: str | None = None,
    return_store: bool = False,
    listen_socket: socket.socket | None = None,
    timeout: Timeout | None = None,
) -> ProcessGroup | tuple[ProcessGroup, Store]:
    """`StatelessProcessGroup.create` and then `to_process_group`.

    `timeout` bounds the meeting and torch's collectives. It is torch's own by default: 30 minutes,
    or 10 for NCCL. With `return_store`, the result is the group and its store.
    """
    backend = _check(backend, group_name)
    deadline = Deadline(_TORCH_DEFAULT_SECONDS[backend] if timeout is None else to_seconds(timeout))
    group = StatelessProcessGroup.create(
        host, port, rank, world_size, listen_socket=listen_socket, timeout=deadline.seconds
    )
    try:
        made = _make(group, backend, group_name, deadline)
    except BaseException:
        group.close()
        raise
    _origins[made].owned = True
    return (made, _origins[made].store) if return_store else made


def to_process_group(
    g: StatelessProcessGroup,
    backend: str,
    *,
    group_name: str | None = None,
    timeout: Timeout | None = None,
) -> ProcessGroup:
    """A new torch group, "stateless", "gloo" or "nccl", of `g`'s ranks. All of them call it.

    `timeout`, by default `g`'s, bounds this call and torch's collectives. A `group_name` is
    registered with torch, whose functional collectives look groups up by name.
    """
    if not isinstance(g, StatelessProcessGroup):
        raise TypeError(f"g must be a StatelessProcessGroup, not {g!r}")
    bootstrap = GroupBootstrap(g, _CALL)
    with bootstrap.refusing():
        backend = _check(backend, group_name)
        deadline = Deadline(bootstrap.timeout if timeout is None else to_seconds(timeout))
    return _make(g, backend, group_name, deadline)


def stateless_destroy_torch_distributed_process_group(pg: ProcessGroup) -> None:
    """Shut down a group that this module made. Calling it again does nothing."""
    if not isinstance(pg, ProcessGroup):
        raise TypeError(f"pg must be a torch ProcessGroup, not {pg!r}")
    if (origin := _origins.pop(pg, None)) is None:
        return
    del live_groups.made_here[pg]
    try:
        pg.shutdown()
    finally:
        if origin.name is not None:
            c10d._unregister_process_group(origin.name)  # type: ignore[arg-type]
        if origin.owned:
            origin.group.close()


def _check(backend: object, name: object) -> str:
    if not isinstance(backend, str) or not isinstance(name, str | None):
        raise TypeError(f"backend and group_name must be strings, not {backend!r} and {name!r}")
    if backend.lower() not in _TORCH_DEFAULT_SECONDS:
        raise ValueError(f"backend must be {NAME!r}, 'gloo' or 'nccl', not {backend!r}")
    if name is not None and any(origin.name == name for origin in _origins.values()):
        raise ValueError(f"a group named {name!r} exists in this process; destroy it first")
    return backend.lower()


def _make(
    group: StatelessProcessGroup, backend: str, name: str | None, deadline: Deadline
) -> ProcessGroup:
    bootstrap = GroupBootstrap(group, f"{_CALL}({backend})")
    with bootstrap.frame(_CALL):
        prefix = _agree(backend, bootstrap, deadline)
        store = c10d.PrefixStore(f"torch/{prefix}", bootstrap.store())
        made = (
            ProcessGroupStateless(Engine(group, deadline.seconds, None, owns_group=False), store)
            if backend == NAME
            else _torchs_own(backend, bootstrap, store, deadline)
        )
    made._set_group_name(name or prefix)  # type: ignore[arg-type]
    if name is not None:
        c10d._register_process_group(name, made)  # type: ignore[arg-type]
    _origins[made] = _Origin(group, store, name)
    live_groups.made_here[made] = bootstrap.monitor.label
    return made


def _torchs_own(
    backend: str, bootstrap: Bootstrap, store: Store, deadline: Deadline
) -> ProcessGroup:
    made = ProcessGroup(store, bootstrap.monitor.rank, bootstrap.monitor.world_size)
    if backend == "gloo":
        kind, devices = ProcessGroup.BackendType.GLOO, ["cpu", "cuda"]
        engine: c10d.Backend = connect_gloo(bootstrap, deadline, _GLOO_THREADS)
    else:
        kind, devices = ProcessGroup.BackendType.NCCL, ["cuda"]
        engine = _nccl(bootstrap.monitor, store, deadline.seconds)
        bootstrap.all_gather_obj(None, deadline)  # the host must stay until all have the store
    made._set_default_backend(kind)
    for device in devices:
        made._register_backend(torch.device(device), kind, engine)
    return made


def _agree(backend: str, bootstrap: Bootstrap, deadline: Deadline) -> str:
    """Returns a prefix for keys that no earlier torch group has used."""
    able = backend != "nccl" or (hasattr(c10d, "ProcessGroupNCCL") and cuda.visible_gpus() > 0)
    offers = bootstrap.all_gather_obj([secrets.token_hex(8), able], deadline)
    if unable := [rank for rank, (_, able) in enumerate(offers) if not able]:
        text = f"on {name_ranks(unable)}, torch has no NCCL or sees no GPU; use backend 'gloo'"
        raise Failure(Cause("nccl", text, unable))
    return str(offers[0][0])


def _nccl(monitor: PeerMonitor, store: Store, seconds: float) -> c10d.Backend:
    """torch starts NCCL at the first collective, on the device of that call's tensor."""
    options = c10d.ProcessGroupNCCL.Options()
    options._timeout = for_torch(seconds)  # noqa: SLF001
    return c10d.ProcessGroupNCCL(store, monitor.rank, monitor.world_size, options)
