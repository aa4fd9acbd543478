"""The rendezvous server: a TCPStore, and a coordinator with the sockets that feed it."""
