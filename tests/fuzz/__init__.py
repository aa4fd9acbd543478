"""Fuzzing of our own parsers. Each of these modules has a `TARGET`."""

TARGETS = ("codec", "server", "member", "object_store", "manifests", "monitoring")
