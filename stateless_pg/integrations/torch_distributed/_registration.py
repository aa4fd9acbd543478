"""How `init_process_group` and `new_group` come to a group of ours."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import distributed
from torch.distributed import ProcessGroup

from stateless_pg._core.deadline import to_seconds
from stateless_pg._group import StatelessProcessGroup, extend_linger
from stateless_pg.integrations.torch_distributed import _addresses
from stateless_pg.integrations.torch_distributed._engine import Engine
from stateless_pg.integrations.torch_distributed._process_group import (
    DEVICES,
    NAME,
    ProcessGroupStateless,
)


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """For the `pg_options` of `init_process_group` and `new_group`."""

    #: "shm" or "gloo". By default it is the default group's, or else whichever reaches all ranks.
    cpu_backend: str | None = None
    #: A group of the same ranks to run on, in place of a new one. It stays the caller's to close.
    group: StatelessProcessGroup | None = None
    #: Where rank 0 listens, if it starts a server.
    bind_host: str | None = None


def register() -> None:
    distributed.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)


def group_of(pg: ProcessGroup | None = None) -> StatelessProcessGroup:
    """The group behind a torch group of the backend "stateless", by default torch's own default."""
    found = distributed.group.WORLD if pg is None else pg
    if not isinstance(found, ProcessGroupStateless):
        what = f"the default group is {found!r}" if pg is None else f"pg is {pg!r}"
        raise ValueError(f"group_of needs a torch group of the backend {NAME!r}, but {what}")
    return found.engine.group


def _create(given: Any, options: object) -> ProcessGroupStateless:
    options = BackendOptions() if options is None else options
    if not isinstance(options, BackendOptions):
        raise TypeError(f"pg_options of the backend {NAME!r} must be a BackendOptions: {options!r}")
    seconds, default = to_seconds(given.timeout), distributed.group.WORLD
    world = default.engine if isinstance(default, ProcessGroupStateless) else None
    place, group = (given.group_rank, given.group_size), options.group
    if group is not None:
        if not isinstance(group, StatelessProcessGroup) or (group.rank, group.world_size) != place:
            raise ValueError(f"torch's group has rank {place[0]} of {place[1]} here, not {group!r}")
    elif world:  # one server for the whole job
        group = world.group.subgroup(given.global_ranks_in_group, timeout=seconds)
    else:
        group = StatelessProcessGroup(
            *place, given.store, timeout=seconds, bind_host=options.bind_host
        )
    cpu_backend = options.cpu_backend or (world.cpu_backend if world else None)
    engine = Engine(group, seconds, cpu_backend, owns_group=options.group is None)
    try:
        if group.rank == 0 and not (world or options.group):
            _addresses.publish(given.store, group.address)
            # Gloo has no server, so programs let rank 0 end while the others still make calls.
            extend_linger(group.address, seconds)
        if world and world.bound_device:
            engine.bind(world.bound_device)
    except BaseException:
        engine.shut_down()
        raise
    return ProcessGroupStateless(engine, given.store)
