import pytest

from stateless_pg._group.client import member
from stateless_pg._group.server.coordinator import queues


@pytest.fixture
def little_room(monkeypatch):
    """In the processes that the test forks, a send waits once 1 MiB is unread."""
    for module in (member, queues):
        monkeypatch.setattr(module, "MOST_UNREAD_BYTES", 1 << 20)
