"""The coordinator's rules, as a state machine: messages in, effects out, no sockets or clock."""

from stateless_pg._group.server.coordinator.coordinator import MAX_GROUPS, Coordinator
from stateless_pg._group.server.coordinator.state import Effects, Peer
from stateless_pg._group.server.coordinator.storage import Storage

__all__ = ["MAX_GROUPS", "Coordinator", "Effects", "Peer", "Storage"]
