"""Groups of Ray actors by name, and this package's communicator under Ray's own interfaces."""

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "ray":
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs Ray; in the package's clone, run: pip install '.[ray]'", name="ray"
    ) from None

from stateless_pg.integrations.ray._actor_group import ActorGroup
from stateless_pg.integrations.ray._collective import register_backend
from stateless_pg.integrations.ray._compiled_graph import CompiledGraphCommunicator
from stateless_pg.integrations.ray._groups_in_actor import get_communicator
from stateless_pg.integrations.ray._rendezvous import (
    create_nccl_communicator_in_ray,
    create_process_group_in_ray,
)

__all__ = [
    "ActorGroup",
    "CompiledGraphCommunicator",
    "create_nccl_communicator_in_ray",
    "create_process_group_in_ray",
    "get_communicator",
    "register_backend",
]
