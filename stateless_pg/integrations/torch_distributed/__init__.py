"""The torch.distributed backend "stateless", and torch groups that need no default group.

Importing this package registers the backend's name with torch.
"""

from stateless_pg.integrations.torch_distributed import _registration
from stateless_pg.integrations.torch_distributed._registration import BackendOptions, group_of
from stateless_pg.integrations.torch_distributed._standalone import (
    stateless_destroy_torch_distributed_process_group,
    stateless_init_torch_distributed_process_group,
    to_process_group,
)

__all__ = [
    "BackendOptions",
    "group_of",
    "stateless_destroy_torch_distributed_process_group",
    "stateless_init_torch_distributed_process_group",
    "to_process_group",
]

_registration.register()
