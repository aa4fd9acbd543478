"""Objects, barriers and membership. Upper layers use only these names."""

from .bootstrap import Bootstrap, GroupBootstrap, form_over, join_running_server
from .client.member import Member, members_with_token
from .client.monitor import PeerMonitor
from .client.status import server_status
from .launchers import read_launch
from .process_group import StatelessProcessGroup
from .protocol.auth import find_token
from .protocol.messages import COLLECTIVES
from .server.public import RendezvousServer, server_of
from .server.server import extend_linger, start_on
