"""torch's TCPStore: running one, and a client for it whose waits can end."""
